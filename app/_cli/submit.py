"""`submit`."""

from typing import Annotated

from cyclopts import Parameter

from callboard import _words as words
from callboard._cli import report, terminal
from callboard._cli.batch import NO_BATCH, BatchOptions, run_batch
from callboard._cli.elsewhere import result_from_elsewhere
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.request import NO_OPTIONS, TaskOptions
from callboard._tasks.service import TaskService
from callboard.contracts.status import Result


def submit(
    text: str | None = None,
    /,
    *,
    task: TaskOptions = NO_OPTIONS,
    batch: BatchOptions = NO_BATCH,
    wait: Annotated[bool, Parameter(show_default=False)] = False,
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
        return await result_from_elsewhere(tasks, handle, shared, wait=wait)

    result = shared.call(publish, lambda: advice)
    return report.conclude(result, shared) if wait else report.accepted(result, shared)
