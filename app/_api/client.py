"""`Client` and `Task`: the public, typed wrappers around `TaskService` and `TaskHandle`."""

import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from msgspec import UNSET

from callboard._api.declare import Budget, Keys
from callboard._operations.erasure import erase
from callboard._operations.usage import Grouping, UsageTotal, usage_by
from callboard._tasks import retries
from callboard._tasks.events import Event
from callboard._tasks.handle import TaskHandle
from callboard._tasks.listing import TaskFilter
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission
from callboard.contracts.files import File
from callboard.contracts.large import unshared
from callboard.contracts.messages import Priority
from callboard.contracts.status import Purged, Question, Result, TaskState

log = logging.getLogger("callboard.team")


class Task:
    """A handle on one task. It holds only the id, so it can be made again in any process."""

    def __init__(self, handle: TaskHandle) -> None:
        self.id, self._handle = handle.id, handle

    def __repr__(self) -> str:
        return f"Task({self.id!r})"

    async def status(self) -> Result:
        """Return the task as it stands. Raises `unknown_task` if there is none."""
        return await self._handle.status()

    async def result(self) -> Result:
        """Wait until the task ends, or can go no further without a person.

        A failed task is returned, not raised. Cancelling this wait leaves the task alone.
        """
        return await self._handle.result()

    async def file(self, ref: str) -> File:
        """Fetch a file by the `ref` that stands for it in the task's input or result."""
        return await self._handle.file(ref)

    async def events(self, after: int = 0) -> AsyncIterator[Event]:
        """Yield every event since the one numbered `after`, live, until the task ends."""
        async for event in self._handle.events(after):
            event.data.update({name: unshared(value) for name, value in event.data.items()})
            yield event

    async def cancel(self, reason: str = "") -> None:
        """Stop every step and delegate. A task that has ended stays as it is."""
        await self._handle.cancel(reason)


class Client:
    """Submits tasks, lists them and decides their questions. Made by `Team.connect` and `start`."""

    def __init__(self, service: TaskService) -> None:
        self._service = service

    async def submit(
        self,
        input: Any,
        *,
        id: str | None = None,
        flow: str = "main",
        session: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        history: Sequence[tuple[Any, Any]] = (),
        deadline: float | str | None = None,
        traceparent: str | None = None,
        tenant: str | None = None,
        priority: Priority | None = None,
        budget: Budget | Keys | None = None,
    ) -> Task:
        """Submit a task, and return once it is stored. A known id returns the existing task.

        `history` is earlier inputs and outputs, for agents that have `history`. Without a
        `traceparent`, the task joins the current OpenTelemetry span's trace, if there is one.
        With a `tenant`, the id and session become `TENANT/ID`. `budget` can only lower the team's.
        """
        submission = Submission(
            input,
            id,
            flow,
            session,
            metadata,
            history,
            deadline,
            traceparent,
            tenant,
            priority,
            budget,
        )
        return Task(await self._service.submit(submission))

    def task(self, id: str) -> Task:
        return Task(self._service.task(id))

    async def tasks(
        self,
        status: TaskState | None = None,
        limit: int = 100,
        *,
        flow: str | None = None,
        session: str | None = None,
        tenant: str | None = None,
        since: float | str | None = None,
    ) -> list[Result]:
        """List tasks: any that no router has opened yet, then the most recently changed.

        `since` is how long ago a task may have last changed, in seconds or as in "12h".
        """
        wanted = TaskFilter(status, flow, session, tenant, since)
        return [each.result for each in await self._service.listing.latest(wanted, limit)]

    async def usage(
        self, by: Grouping | None = None, since: float | str | None = None
    ) -> list[UsageTotal]:
        """Sum what tasks have used, purged ones too: for each key of `by`, or else all together."""
        return await usage_by(self._service, by, since)

    async def retry(self, id: str) -> Task:
        """Fork a failed task as `ID~retryN`, keeping the steps that it finished.

        If a retry of it is under way or has completed, return that one.
        """
        return Task(await retries.retry(self._service, id))

    async def approvals(self, limit: int = 1000) -> list[Question]:
        """List open questions, oldest first: those that block tasks, and advisory reviews."""
        return await self._service.listing.questions(limit)

    async def approve(
        self, id: str, value: Any = UNSET, *, retry: bool = False, reason: str = ""
    ) -> Task:
        """Approve a question, named by its own id or by that of a task with only one.

        The first decision stands. `value` is the edited input or arguments, the answer, or the
        result of a call whose outcome is unknown. For such a call, `retry` runs it again.
        """
        if retry and value is not UNSET:
            log.warning("A value has no effect with `retry`, which runs the call as it was.")
        return Task(await self._service.decide(id, "retry" if retry else "approve", value, reason))

    async def reject(self, id: str, reason: str = "") -> Task:
        return Task(await self._service.decide(id, "reject", reason=reason))

    async def cancel(self, id: str, reason: str = "") -> Task:
        await (task := self.task(id)).cancel(reason)
        return task

    async def purge(
        self,
        *ids: str,
        session: str | None = None,
        tenant: str | None = None,
        dry_run: bool = False,
    ) -> Purged:
        """Erase these tasks, or a session's, or a tenant's, and return once their data is gone.

        If a named task is unfinished, this raises `unfinished` and erases nothing. A session's or
        tenant's unfinished tasks are left, and counted in `kept`.
        """
        return await erase(self._service, ids, session, tenant, dry_run=dry_run)
