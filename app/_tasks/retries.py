"""Runs failed tasks again. The attempts at task `ID` are its forks `ID~retry1`, `ID~retry2`, ….

The next attempt's id follows from the last one's, so two callers who retry a task start one fork.
"""

import re
from collections.abc import Awaitable, Callable

from callboard._tasks.handle import TaskHandle
from callboard._tasks.listing import TaskFilter
from callboard._tasks.service import TaskService
from callboard.actors.runtime.signed_bus import ALL
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.messages import TASK
from callboard.contracts.status import Result

_ATTEMPT = re.compile(r"(.+)~retry([1-9][0-9]{0,8})", re.DOTALL)
Claim = Callable[[str], Awaitable[None]]


async def retry(tasks: TaskService, id: str, *, again: bool = True) -> TaskHandle:
    """Return a failed task's last attempt or, with `again`, a fork of it if it failed too."""
    tasks.access.require("fork")
    return await latest_retry(tasks, await failed_task(tasks, id), again=again)


async def failed_task(tasks: TaskService, id: str) -> TaskHandle:
    if (state := (await (task := tasks.task(id)).status()).status) != "failed":
        raise CallboardError(
            "not_failed",
            f"Task {id!r} is {state}, and only a failed task is retried. "
            "`callboard fork` runs any task again from a step.",
        )
    return task


async def latest_retry(
    tasks: TaskService, task: TaskHandle, claim: Claim | None = None, *, again: bool
) -> TaskHandle:
    """Follow a failed task to its last attempt. With `again`, retry that if it has failed too.

    `claim` is called with each attempt's full id before that task is read or submitted.
    """
    while task.submission is None and (await task.status()).status == "failed":
        later = await _next_attempt(tasks, task.full_id)
        if claim:
            await claim(later.full_id)
        if not (found := await later.lookup(search=False)):
            return await tasks.fork(task.id, later.id) if again else task
        if found.purged:
            raise CallboardError(
                "purged",
                f"Task {task.id!r} has been retried as {later.id!r}, which was purged with the "
                "record of its actions. If it is safe to run again, use `callboard fork`.",
            )
        task = later
    return task


async def unrepaired(
    tasks: TaskService, code: str | None, since: float | str | None
) -> list[Result]:
    """Return the failed tasks that have no later attempt, oldest first."""
    found, failed = [], TaskFilter("failed", since=since, code=code)
    for status in reversed(await tasks.listing.latest(failed, ALL)):
        later = await _next_attempt(tasks, status.task)
        if not await later.lookup(search=False):
            found.append(status.result)
    return found


async def _next_attempt(tasks: TaskService, full_id: str) -> TaskHandle:
    """A task that is no fork may have an attempt's id too. It starts a series of its own."""
    first, last = full_id, 0
    if (numbered := _ATTEMPT.fullmatch(full_id)) and not await _is_original(tasks, full_id):
        first, last = numbered[1], int(numbered[2])
    while await _is_original(tasks, id := f"{first}~retry{last + 1}"):
        last += 1
    return tasks.handle(id)


async def _is_original(tasks: TaskService, full_id: str) -> bool:
    opened = await tasks.connection.signed.first_event(full_id, TASK, TaskOpened)
    return opened is not None and opened.request.fork is None
