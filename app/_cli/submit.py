"""`submit` and `fork`: the task is run by actors in other processes."""

from typing import Annotated

from cyclopts import Parameter
from msgspec import UNSET

from callboard import _words as words
from callboard._cli import results, terminal
from callboard._cli.exits import OK
from callboard._cli.inputs import NO_BATCH, NO_OPTIONS, BatchOptions, TaskOptions, run_batch
from callboard._cli.options import DEFAULTS, Flag, Shared, parse_json
from callboard._tasks.service import TaskService
from callboard.contracts.status import Result


def submit(
    text: str | None = None,
    /,
    *,
    task: TaskOptions = NO_OPTIONS,
    batch: BatchOptions = NO_BATCH,
    wait: Flag = False,
    shared: Shared = DEFAULTS,
) -> int:
    """Publish a task for actors that run elsewhere, and print its id.

    Parameters
    ----------
    text
        The input, or - to read it from standard input.
    wait
        Wait until the task ends or needs a person, and print its result.
    """
    if batch.is_given(text, task):
        return run_batch(batch, task, shared, here=False, wait=wait)
    submission, advice = task.read(text), ""

    async def publish(tasks: TaskService) -> Result:
        nonlocal advice
        handle = await tasks.submit(submission)
        advice = f"The task stands. To wait: {shared.command('show', handle.id, '--wait')}"
        if wait:
            terminal.say((f"Task {words.name(handle.id)}", "bold"))
        return await results.fetch(tasks, handle, shared, wait=wait)

    return _print(shared.call(publish, lambda: advice), shared, waited=wait)


def fork(
    of: str,
    /,
    *,
    from_: Annotated[str, Parameter(name="--from")],
    value: str | None = None,
    id: str | None = None,
    wait: Flag = False,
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
        return await results.fetch(tasks, task, shared, wait=wait)

    return _print(shared.call(submit), shared, waited=wait)


def _print(result: Result, shared: Shared, *, waited: bool) -> int:
    """Print the result of a task that was waited for, and otherwise only its id."""
    if waited:
        return results.conclude(result, shared)
    if shared.json:
        terminal.out_json(result)
    else:
        terminal.out_exact(result.id)
    return OK
