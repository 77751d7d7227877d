"""`Client` and `Task`: the public, typed wrappers around `TaskService` and `TaskHandle`."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

from msgspec import UNSET, to_builtins
from typing_extensions import TypeForm

from callboard._api.declare import Budget, Keys, T
from callboard._operations.erasure import erase
from callboard._operations.usage import Grouping, UsageTotal, usage_by
from callboard._tasks import retries
from callboard._tasks.events import Event
from callboard._tasks.handle import TaskHandle
from callboard._tasks.listing import TaskFilter, time_since
from callboard._tasks.outputs import shape_of, typed_result
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission
from callboard.contracts.conversation import IfBusy
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import File
from callboard.contracts.large import unshared
from callboard.contracts.messages import Priority
from callboard.contracts.status import Purged, Question, Result, TaskState
from callboard.contracts.values import suggestion

# Most programs use none of these operations, so each method imports its own.
if TYPE_CHECKING:
    from callboard._operations.prompts import Prompt
    from callboard._operations.schedules import Schedule
    from callboard._operations.verification import Verification
    from callboard.actors.watchdog.survey import Health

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

    @overload
    async def result(self, *, output: None = None) -> Result[Any]: ...
    @overload
    async def result(self, *, output: TypeForm[T]) -> Result[T]: ...
    async def result(self, *, output: Any = None) -> Result:
        """Wait until the task ends, or can go no further without a person.

        A failed task is returned, not raised. Cancelling this wait leaves the task alone.
        The output is JSON, or else of the type `output`.
        """
        task = self._handle
        return await (task.result() if output is None else typed_result(task, shape_of(output)))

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
    """Does to tasks whatever the command line can. Made by `Team.connect` and `Team.start`."""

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
        if_busy: IfBusy | None = None,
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
            if_busy,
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

    async def retry_failed(
        self, *, code: str | None = None, since: float | str | None = None, dry_run: bool = False
    ) -> list[Task]:
        """Retry every failed task that has no retry yet, oldest first, and return the new tasks.

        `code` and `since` choose by the error's code and age. `dry_run` only returns the failed
        tasks. One of several that cannot be retried is logged and left out.
        """
        from callboard._operations.retrying import retry_each

        def refused(id: str, error: CallboardError) -> None:
            log.warning("Task %r is not retried. %s", id, error.message)

        self._service.access.require("fork")
        chosen = await retries.unrepaired(self._service, code, since)
        if dry_run:
            return [self.task(each.id) for each in chosen]
        return list(map(Task, await retry_each(self._service, chosen, refused)))

    async def fork(self, of: str, from_: str, *, value: Any = UNSET, id: str | None = None) -> Task:
        """Submit a task that keeps what came before a step, and runs the rest with today's team.

        `from_` is the step's name, or its id if the name ran more than once. With `value`, that is
        the step's output, and it does not run. A person is asked before a `once` tool runs again.
        """
        return Task(await self._service.fork(of, id, from_, value))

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

    async def signal(
        self, id: str, name: str, value: Any = None, *, key: str | None = None
    ) -> Task:
        """Send a signal to a task's `wait`. One that comes early is kept.

        Of the signals with one name and `key`, only the first counts, so it is safe to send again.
        """
        if await (handle := self._service.task(id)).signal(name, value, key) == "ended":
            log.warning("Task %r has ended, so the signal %s has no effect.", id, name)
        return Task(handle)

    async def purge(
        self,
        *ids: str,
        session: str | None = None,
        tenant: str | None = None,
        older_than: float | str | None = None,
        dry_run: bool = False,
    ) -> Purged:
        """Erase these tasks, or a session's, or a tenant's, and return once their data is gone.

        If a named task is unfinished, this raises `unfinished` and erases nothing. A session's or
        tenant's unfinished tasks are left, and counted in `kept`. `older_than`, such as "30d",
        instead frees the space of every finished task that last changed that long ago.
        """
        if older_than is None:
            return await erase(self._service, ids, session, tenant, dry_run=dry_run)
        if ids or (session, tenant) != (None, None):
            message = "`older_than` goes by age alone. Leave out the ids, `session` and `tenant`."
            raise CallboardError("bad_request", message)
        from callboard._operations.retention import purge

        before = time_since(older_than, self._service.now(), "older_than")
        return await purge(self._service, before, dry_run=dry_run)

    @overload
    async def export(self, id: str, format: Literal["audit"] = ...) -> list[dict[str, Any]]: ...
    @overload
    async def export(self, id: str, format: Literal["record", "otlp"]) -> str: ...
    @overload
    async def export(self, id: str, *, file: str) -> File: ...
    async def export(self, id: str, format: str = "audit", *, file: str | None = None) -> Any:
        """Return a task's audit trail as rows, or its record as the text of a JSON file.

        "otlp" sends its trace again, and returns the trace's id. A damaged record raises
        `bad_record`, or starts its audit trail with rows of the kind "damage". `file` instead
        fetches one of the task's files, by its ref or by its name in the output.
        """
        from callboard._operations.exports import Export, Format, file_named

        if format not in get_args(Format):
            hint = suggestion(str(format), get_args(Format))
            raise CallboardError("bad_request", f"There is no format {format!r}. {hint}")
        if file is not None:
            if format != "audit":
                raise CallboardError("bad_request", "Give `file` or `format`, not both.")
            return await file_named(self._service.task(id), file, "result.output")
        found = await Export.of(self._service, id)
        if format == "audit":
            return to_builtins(found.audit_trail())
        return await asyncio.to_thread(found.send_trace if format == "otlp" else found.record_file)

    async def verify(self, id: str | os.PathLike[str] | None = None) -> "Verification":
        """Check the signatures and chains of one task, or of all. Faults are returned, not raised.

        A `Path` names an exported record, which is checked against the keys that it holds.
        """
        from callboard._operations import verification as v
        from callboard._simulation.record_file import read_record_file

        if id is None:
            return v.Verification.of(await v.verify_all(self._service))
        if isinstance(id, os.PathLike):
            record, roster = await asyncio.to_thread(read_record_file, Path(id))
            return v.Verification.of([v.verify_record(record, roster)])
        return v.Verification.of([(await v.verify_task(self._service, id))[1]])

    async def prompts(self, id: str) -> "list[Prompt]":
        """Return each model request of a task, oldest first, rebuilt from its record."""
        from callboard._operations.prompts import prompts_of_task

        return await prompts_of_task(self._service, id)

    async def schedules(self) -> "list[Schedule]":
        """Return the team's schedules, with their next and last runs."""
        from callboard._operations.schedules import schedules_of

        return await schedules_of(self._service)

    async def health(self) -> "Health":
        """Return the actors, queues and dead letters, and each problem with its cure."""
        from callboard._operations.health import health_of

        return await health_of(self._service)
