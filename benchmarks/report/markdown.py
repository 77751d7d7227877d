"""How systems, numbers and tables are written."""

from collections.abc import Iterable, Sequence

NOT_MEASURED = "Not measured."
NAMES = {
    "sdk": "openai SDK alone",
    "callboard": "callboard, SQLite",
    "callboard:nats": "callboard, NATS with its default sync",
    "callboard:nats_always": "callboard, NATS with `sync_interval: always`",
    "callboard:nats_cluster": "callboard, three NATS replicas, default sync",
    "callboard:nats_cluster_always": "callboard, three NATS replicas, `always`",
    "langgraph": "LangGraph, SQLite",
    "dbos": "DBOS, SQLite",
    "temporal": "Temporal dev server",
    "openai_agents": "OpenAI Agents SDK",
    "pydantic_ai": "Pydantic AI",
}


def cell(value: object) -> str:
    """A measurement gets three significant digits, or all those before the point."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        decimals = 0 if abs(value) >= 100 or not value else 1 if abs(value) >= 10 else 2
        return f"{value:,.{decimals}f}"
    return str(value)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = list(rows)
    if not body:
        return NOT_MEASURED
    rules = ["---" if isinstance(value, str | bool) else "--:" for value in body[0]]
    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [header, rules, *body])
