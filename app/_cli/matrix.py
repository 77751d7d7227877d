"""A team's permissions, for a terminal."""

from collections.abc import Iterator

from callboard import _words as words
from callboard._cli import terminal
from callboard._teamfile.rights import AgentRights, Permissions, ToolRights

_EFFECT_STYLES = {"read": "green", "idempotent": "yellow", "once": "red"}
_LEGEND = "yes: its own tool. ask: with approval. via: through a delegate. -: out of reach."


def show(rights: Permissions) -> None:
    if rights.tools:
        for agents in _bands(rights):
            _show_grid(rights, agents)
        terminal.out((_LEGEND, "dim"))
        terminal.out()
    for name, tool in rights.tools.items():
        terminal.out((name, "bold"), f" ({tool.kind})")
        _show_facts(_tool_facts(tool))
    for name, agent in rights.agents.items():
        if facts := list(_agent_facts(agent)):
            terminal.out((name, "bold"), " (agent)")
            _show_facts(iter(facts))


def _bands(rights: Permissions) -> list[list[str]]:
    """As many agents side by side as fit, so that no row is broken."""
    room = min(terminal.out_console().width, 160) - _first_width(rights) - len("idempotent  ")
    bands: list[list[str]] = [[]]
    for name in rights.agents:
        if bands[-1] and sum(map(_width, [*bands[-1], name])) > room:
            bands.append([])
        bands[-1].append(name)
    return bands


def _first_width(rights: Permissions) -> int:
    return max(map(len, ["tool", *rights.tools])) + 2


def _width(agent: str) -> int:
    return max(len(agent), 3) + 2


def _show_grid(rights: Permissions, agents: list[str]) -> None:
    widths = [_first_width(rights), len("idempotent  "), *map(_width, agents[:-1]), 0]

    def row(*cells: tuple[str, str]) -> None:
        padded = zip(cells, widths, strict=True)
        terminal.out(*((text.ljust(width), style) for (text, style), width in padded))

    row(*((title, "bold") for title in ("tool", "effect", *agents)))
    for name, tool in rights.tools.items():
        cells = (_cell(rights.agents[agent], name, tool) for agent in agents)
        row((name, ""), (tool.effect, _EFFECT_STYLES[tool.effect]), *cells)
    terminal.out()


def _cell(agent: AgentRights, name: str, tool: ToolRights) -> tuple[str, str]:
    if name in agent.tools:
        return ("ask", "yellow") if tool.approval else ("yes", "bold")
    return ("via", "cyan") if name in agent.through_delegates else ("-", "dim")


def _tool_facts(tool: ToolRights) -> Iterator[tuple[str, str]]:
    for key, values in tool.resources.items():
        yield (
            key,
            "every tool that it lists" if (key, values) == ("allow", ["*"]) else _list(values),
        )
    if approval := tool.approval:
        when = f", when {approval.when}" if approval.when else ""
        yield "approval", ", then ".join(approval.by) + when
    elif tool.effect != "read":
        yield "approval", "none"


def _agent_facts(agent: AgentRights) -> Iterator[tuple[str, str]]:
    for key in ("delegates", "fallback", "approves"):
        if names := getattr(agent, key):
            yield key, _list(names)
    for tool, way in agent.through_delegates.items():
        yield "reaches", f"{tool}, through {' > '.join(way)}"


def _list(values: list[str]) -> str:
    return ", ".join(values)


def _show_facts(facts: Iterator[tuple[str, str]]) -> None:
    for key, value in facts:
        terminal.out((f"  {key:<12}", "dim"), words.name(value))
