"""`show`."""

import time
from typing import Annotated

from cyclopts import Parameter

from callboard._cli import report, terminal, words
from callboard._cli.elsewhere import advise_if_unattended
from callboard._cli.exits import exit_code
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.stopping import run_until_stopped
from callboard._cli.tree import draw
from callboard.actors.runtime.records import read_record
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
    team = shared.load()

    async def look() -> tuple[Result, Node | None]:
        async with team.connect(shared.bus) as client:
            task = client.task(id)
            await advise_if_unattended(team, task, shared)
            result = await (task.result() if wait else task.status())
            if shared.json:
                return result, None
            record = open_record(await read_record(client._desk.post, id))
            return result, timeline(record) if record.router else None

    result, root = run_until_stopped(look())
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
