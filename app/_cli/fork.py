"""`fork`."""

from typing import Annotated

from cyclopts import Parameter
from msgspec import UNSET

from callboard._cli import report
from callboard._cli.elsewhere import result_from_elsewhere
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.request import parse_json
from callboard._tasks.service import TaskService
from callboard.contracts.status import Result


def fork(
    of: str,
    /,
    *,
    from_: Annotated[str, Parameter(name="--from")],
    value: str | None = None,
    id: str | None = None,
    wait: Annotated[bool, Parameter(show_default=False)] = False,
    shared: Shared = DEFAULTS,
) -> int:
    """Submit a task that keeps what came before a step, and runs the rest with today's team.

    It needs the `approve` role, and a person is asked before a `once` tool runs again.

    Parameters
    ----------
    of
        The earlier task.
    from_
        The step to run again: its name, or its id if the name ran more than once.
    value
        JSON to use as that step's output, instead of running it.
    id
        The new task's id.
    wait
        Wait until the new task ends or needs a person, and print its result.
    """
    output = UNSET if value is None else parse_json(value, "--value")

    async def submit(tasks: TaskService) -> Result:
        task = await tasks.fork(of, id, from_, output)
        return await result_from_elsewhere(tasks, task, shared, wait=wait)

    result = shared.call(submit)
    return report.conclude(result, shared) if wait else report.accepted(result, shared)
