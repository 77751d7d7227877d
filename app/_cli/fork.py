"""`fork`."""

from typing import Annotated

from cyclopts import Parameter
from msgspec import UNSET

from callboard._cli import report
from callboard._cli.elsewhere import advise_if_unattended
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.request import parse_json
from callboard._cli.stopping import run_until_stopped
from callboard._client import checked_id, new_id
from callboard._forks import fork_task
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
    team, output = shared.load(), UNSET if value is None else parse_json(value, "--value")
    new = checked_id(new_id() if id is None else id, "A task's id")

    async def submit() -> Result:
        async with team.connect(shared.bus) as client:
            task = await fork_task(client, of, new, from_, output)
            await advise_if_unattended(team, task, shared)
            return await (task.result() if wait else task.status())

    result = run_until_stopped(submit())
    return report.conclude(result, shared) if wait else report.accepted(result, shared)
