"""`tasks`."""

from typing import Annotated

from cyclopts import Parameter, validators

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.options import DEFAULTS, Shared
from callboard.contracts.status import Result, TaskState


def tasks(
    *,
    status: TaskState | None = None,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=10**9))] = 100,
    shared: Shared = DEFAULTS,
) -> None:
    """List the tasks, the most recently changed first.

    Parameters
    ----------
    status
        Only tasks in this state.
    limit
        At most this many.
    """
    statuses = shared.call(lambda tasks: tasks.listing.latest(status, limit + 1))
    found = [each.result for each in statuses]
    if shared.json:
        terminal.out_json(found[:limit])
    elif found:
        _table(found[:limit])
    else:
        terminal.say(f"There are no {status} tasks." if status else "There are no tasks yet.")
    if len(found) > limit:
        terminal.say((f"There are more than these {limit:,}. Raise --limit to see them.", "dim"))


def _table(results: list[Result]) -> None:
    rows = [("ID", "STATUS", "TOKENS", "COST", "RESULT"), *map(_row, results)]
    widths = [min(max(len(row[column]) for row in rows), 40) for column in range(4)]
    console = terminal.out_console()
    for number, (id, state, tokens, cost, gist) in enumerate(rows):
        line = terminal.text(
            f"{id:<{widths[0]}}  ",
            (f"{state:<{widths[1]}}  ", terminal.STYLES.get(state, "")),
            f"{tokens:>{widths[2]}}  {cost:>{widths[3]}}  {gist}",
        )
        line.rstrip()
        line.truncate(max(console.width, len(id) + 12), overflow="ellipsis")
        console.print(line, style="" if number else "bold", soft_wrap=True)


def _row(result: Result) -> tuple[str, ...]:
    used = result.usage
    tokens = f"{used.input_tokens + used.output_tokens:,}"
    cost = "?" if used.usd is None else words.money(used.usd)
    return words.name(result.id), result.status, tokens, cost, _gist(result)


def _gist(result: Result) -> str:
    if result.error:
        return words.brief(words.failure(result.error))
    if result.waiting_for:
        return words.brief(result.waiting_for[0].question)
    if result.status != "completed":
        return ""
    return "(degraded) " * bool(result.degraded) + words.brief(result.output)
