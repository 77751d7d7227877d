"""Lists tasks and open questions. Tasks that no router has opened come before the rest."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from math import inf
from typing import NamedTuple, get_args

from callboard._tasks.access import Access
from callboard._tasks.requests import RequestLog, implied_status, still_open, submissions
from callboard._tasks.submissions import checked_id, checked_tenant, full_name
from callboard.actors.index.reader import Index, Positioned
from callboard.actors.index.rows import Query
from callboard.actors.runtime.signed_bus import ALL, SignedBus
from callboard.contracts.durations import seconds_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, TASK, AgentMessage
from callboard.contracts.routing import instance_of
from callboard.contracts.status import Question, Status, TaskState
from callboard.contracts.values import key_of

NAP_SECONDS = 60.0
"""The longest sleep that is worth waiting out when carrying on with all tasks."""
MOST_UNOPENED = 1000
MOST_EXAMINED = 2000
"""The limit for one page. Where the index is behind, a page is then short, and not a long wait."""


class TaskFilter(NamedTuple):
    """Which tasks to list, in the caller's own names. None stands for any."""

    state: TaskState | None = None
    flow: str | None = None
    session: str | None = None
    tenant: str | None = None
    since: float | str | None = None
    """How long ago a task may have last changed."""
    code: str | None = None
    """The code of a task's error."""
    updated_from: float | None = None
    updated_to: float | None = None
    """With `updated_from`, a range for a task's last change, in seconds since 1970."""


class Asked(NamedTuple):
    question: Question
    status: Status


class Listing:
    def __init__(self, signed: SignedBus, requests: RequestLog, access: Access) -> None:
        self._signed, self._requests, self._access = signed, requests, access

    async def latest(self, wanted: TaskFilter, limit: int) -> list[Status]:
        """Return up to `limit` tasks, however many statuses must be read to find them."""
        self._access.require_if_remote("see_all")
        query, found = self._query(wanted), dict[str, Status]()
        unopened = self._unopened(query, limit if query == Query(query.state) else ALL, 0)
        for source in (unopened, Index(self._signed).find(query)):
            async with aclosing(source):
                async for _, status in source:
                    if status and len(found) < limit and self._access.sees(status):
                        found[status.task] = self._access.shown(status)
                    if len(found) >= limit:
                        return list(found.values())
        return list(found.values())

    async def page(
        self, wanted: TaskFilter, limit: int, before: int | None
    ) -> tuple[list[Status], int | None]:
        """Return a page in bounded time, and the `before` of the next page if there may be one.

        A positive cursor is a position among the statuses. A negative one counts unopened tasks.
        """
        query, found = self._query(wanted), dict[str, Status]()
        cursor, examined, is_past_unopened = before, 0, before is not None and before >= 0
        sources = [] if is_past_unopened else [self._unopened(query, MOST_UNOPENED, -(before or 0))]
        sources.append(Index(self._signed).find(query, before if is_past_unopened else None))
        for source in sources:
            async with aclosing(source):
                async for position, status in source:
                    if (status and len(found) == limit) or examined == MOST_EXAMINED:
                        return list(found.values()), cursor
                    if status and self._access.sees(status):
                        found[status.task] = self._access.shown(status)
                    cursor, examined = position, examined + 1
        return list(found.values()), None

    async def questions(self, limit: int = ALL) -> list[Question]:
        """Return the open questions of up to `limit` tasks, oldest first."""
        found, _ = await self.undecided(await self.asked(limit=limit), ALL)
        return found

    async def asked(self, task: str | None = None, limit: int = ALL) -> list[Asked]:
        """Return the questions in one task's status or in up to `limit`, oldest first.

        A decision that no router has applied may have closed some: `undecided` leaves those out.
        """
        self._access.require_if_remote("see_all")
        if task is None:
            labels = [f"{state}+" for state in get_args(TaskState)]
            statuses = [status async for status in self._seen(labels, limit)]
        else:
            own = await self._signed.status(self._access.full_name(checked_id(task, "A task's id")))
            statuses = [own] if own and self._access.sees(own) else []
        found = [
            Asked(question, status)
            for status in statuses
            for question in self._access.shown(status).questions
            if not question.signal
        ]
        return sorted(found, key=lambda each: each.question.asked_at)

    async def undecided(self, asked: Sequence[Asked], most: int) -> tuple[list[Question], int]:
        """Return the first `most` that are still open, and how many were examined to find them."""
        found: list[Question] = []
        pending: dict[str, list[AgentMessage]] = {}
        for examined, (question, status) in enumerate(asked):
            if len(found) == most:
                return found, examined
            if status.task not in pending:
                pending[status.task] = await self._requests.pending(status.task, status)
            found += still_open([question], pending[status.task])
        return found, len(asked)

    async def unfinished(self) -> list[str]:
        """Return the ids of the tasks that actors could make progress on, now or after a nap."""
        queued = await self._requests.queued(ALL)
        ids = {m.task: None for m in queued if instance_of(ROUTER, m.step) == TASK}
        now = self._signed.bus.now()
        async for status in Index(self._signed).active(now + NAP_SECONDS):
            if status.result.status == "running" or status.has_work(now):
                ids[status.task] = None
        return list(ids)

    def _query(self, wanted: TaskFilter) -> Query:
        access, (state, flow, session, tenant, since, code, first, last) = self._access, wanted
        if state not in (None, *get_args(TaskState)):
            states = ", ".join(get_args(TaskState))
            raise CallboardError(
                "bad_request", f"The status is one of {states}, not {state!r:.70}."
            )
        tenant = access.chosen_tenant(None if tenant is None else checked_tenant(tenant))
        if session is not None:
            session = full_name(session, tenant, access.tenant, "A session's name")
        flow = None if flow is None else checked_id(flow, "A flow's name")
        submitter = access.identity if access.remote and not access.may("see_all") else None
        if code is not None:
            checked_id(code, "An error's code")
        first, last = first or 0, inf if last is None else last
        if first > last:
            raise CallboardError(
                "bad_request", "The range of time ends before it starts. Swap its ends."
            )
        earliest = max(time_since(since, self._signed.bus.now()), first)
        return Query(state, flow, tenant, submitter, session, earliest, last, code)

    async def _seen(self, labels: Sequence[str], limit: int) -> AsyncGenerator[Status]:
        most = limit if self._access.tenant is None else ALL
        async for status in self._signed.statuses(labels, most):
            if self._access.sees(status):
                yield status
                if not (limit := limit - 1):
                    return

    async def _unopened(self, query: Query, most: int, skip: int) -> Positioned:
        queued = await self._requests.queued(most) if query.state in (None, "running") else []
        for count, submission in list(enumerate(reversed(submissions(queued)), 1))[skip:]:
            status = implied_status(submission)
            if query.matches(status) and not await self._signed.bus.get_status(key_of(status.task)):
                yield -count, status


def time_since(age: float | str | None, now: float, option: str = "since") -> float:
    """Return the time that is this long ago, or with no age the earliest there is."""
    try:
        return 0 if age is None else max(now - seconds_of(age), 0)
    except ValueError as error:
        raise CallboardError("bad_request", f"`{option}`: {error}.") from None
