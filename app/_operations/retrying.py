"""Retries many failed tasks. One that cannot be retried does not stop the others."""

from collections.abc import Callable

from callboard._tasks.handle import TaskHandle
from callboard._tasks.retries import latest_retry
from callboard._tasks.service import TaskService
from callboard.bus.base import BusError
from callboard.bus.concurrency import in_order
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Result

AT_ONCE = 16


async def retry_each(
    tasks: TaskService, chosen: list[Result], on_refusal: Callable[[str, CallboardError], None]
) -> list[TaskHandle]:
    """Return the attempts, in order. If only one task was chosen, its refusal is raised."""

    async def attempt(index: int) -> TaskHandle | None:
        id = chosen[index].id
        try:
            return await latest_retry(tasks, tasks.task(id), again=True)
        except CallboardError as error:
            if isinstance(error, BusError) or error.code == "forbidden" or len(chosen) == 1:
                raise
            on_refusal(id, error)
            return None

    attempts: list[TaskHandle | None] = []
    # A session's tasks run in the order in which they are submitted.
    sessions = [(await tasks.task(each.id).full_status()).session for each in chosen]
    await in_order(len(chosen), 1 if any(sessions) else AT_ONCE, attempt, attempts.append)
    return [task for task in attempts if task]
