"""`show`."""

import time
from typing import Annotated

from cyclopts import Parameter

from callboard import _words as words
from callboard._cli import report, terminal
from callboard._cli.elsewhere import result_from_elsewhere
from callboard._cli.exits import exit_code
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.tree import draw
from callboard._tasks.service import TaskService
from callboard.contracts.status import Result
from callboard.observability.record import open_record
from callboard.observability.timeline import Node, timeline


def show(
    id: str,
    *,
    wait: Annotated[bool, Parameter(show_default=False)] = False,
    shared: Shared = DEFAULTS,
) -> int:
    """Show a task's result and timeline.

    Parameters
    ----------
    id
        The task's id.
    wait
        First wait until the task ends or needs a person.
    """

    async def look(tasks: TaskService) -> tuple[Result, Node | None]:
        result = await result_from_elsewhere(tasks, task := tasks.task(id), shared, wait=wait)
        record = None if shared.json else open_record(await task.record())
        return result, timeline(record) if record and record.router else None

    result, root = shared.call(look)
    if shared.json:
        terminal.out_json(result)
    else:
        _print(result, root, shared)
    return exit_code(result.status)


def _print(result: Result, root: Node | None, shared: Shared) -> None:
    out = terminal.out
    report.headline(result, out)
    if root:
        began = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(root.start))
        report.field(out, "Started", f"{began}, by {root.details.get('submitter')}")
        report.field(out, "Input", words.brief(root.input, 300))
    report.field(out, "Trace", result.trace_id)
    report.particulars(result, shared, out)
    if root:
        if not result.waiting_for:
            out()
        for line in draw(root, time.time(), terminal.out_console().width):
            out(*line)
    if result.status == "completed":
        out()
        out(report.shortened(result.output))
