"""Lists tasks and open questions. Tasks that no router has opened come before the rest."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import get_args

import msgspec

from callboard._tasks.access import Access
from callboard._tasks.requests import RequestLog, implied_status, still_open, submissions
from callboard.actors.runtime.signed_bus import ALL, STATUS_PAGE, SignedBus
from callboard.bus.base import is_flagged
from callboard.contracts.messages import ROUTER, TASK
from callboard.contracts.routing import instance_of
from callboard.contracts.status import PURGED, PURGING, Question, Status, TaskState, labels_of
from callboard.contracts.values import key_of

MOST_UNOPENED = 1000
MOST_EXAMINED = 2000
"""The limit for one page. A rare filter then gives a short page and a cursor, not a long wait."""
Positioned = AsyncGenerator[tuple[int, Status | None]]


class _StateOnly(msgspec.Struct):
    """Decodes only the state from a sealed status."""

    class Payload(msgspec.Struct):
        class Result(msgspec.Struct):
            status: str

        result: Result

    payload: Payload


class Listing:
    def __init__(self, signed: SignedBus, requests: RequestLog, access: Access) -> None:
        self._signed, self._requests, self._access = signed, requests, access

    async def latest(self, state: TaskState | None, limit: int) -> list[Status]:
        """Return up to `limit` tasks, however many statuses must be read to find them."""
        self._access.require_if_remote("see_all")
        found = [status async for _, status in self._unopened(state, limit, 0) if status]
        found = list(filter(self._access.sees, found))
        found += [status async for status in self._seen(labels_of(state), limit)]
        return list({status.task: self._access.shown(status) for status in found}.values())[:limit]

    async def page(
        self, state: TaskState | None, flow: str | None, limit: int, before: int | None
    ) -> tuple[list[Status], int | None]:
        """Return a page in bounded time, and the `before` of the next page if there may be one.

        A positive cursor is a position among the statuses. A negative one counts unopened tasks.
        """
        found: dict[str, Status] = {}
        cursor, examined, is_past_unopened = before, 0, before is not None and before >= 0
        sources = [] if is_past_unopened else [self._unopened(state, MOST_UNOPENED, -(before or 0))]
        start, first_page = before if is_past_unopened else None, min(limit + 1, STATUS_PAGE)
        sources.append(self.examine(labels_of(state), MOST_EXAMINED + 1, start, first_page))
        for source in sources:
            async with aclosing(source):
                async for position, status in source:
                    if (status and len(found) == limit) or examined == MOST_EXAMINED:
                        return list(found.values()), cursor
                    if status and self._access.sees(status) and flow in (None, status.flow):
                        found[status.task] = self._access.shown(status)
                    cursor, examined = position, examined + 1
        return list(found.values()), None

    async def questions(self, limit: int = 1000) -> list[Question]:
        """Return the open questions of up to `limit` tasks, oldest first."""
        self._access.require_if_remote("see_all")
        found: list[Question] = []
        async for status in self._seen([f"{s}+" for s in get_args(TaskState)], limit):
            pending = await self._requests.pending(status.task, status)
            found += still_open(self._access.shown(status).questions, pending)
        return sorted(found, key=lambda question: question.asked_at)

    async def unfinished(self) -> list[str]:
        """Return the ids of the tasks that actors could make progress on."""
        queued = await self._requests.queued(100_000)
        ids = {m.task: None for m in queued if instance_of(ROUTER, m.step) == TASK}
        async for status in self.unfinished_statuses():
            if status.result.status == "running" or status.is_due(self._signed.bus.now()):
                ids[status.task] = None
        return list(ids)

    async def unfinished_statuses(self) -> AsyncGenerator[Status]:
        """Yield the status of every task that is running or waiting, however old."""
        async for status in self._signed.statuses(["running", "running+", "waiting+"]):
            yield status

    async def examine(
        self,
        labels: Sequence[str],
        most: int,
        before: int | None = None,
        first_page: int = STATUS_PAGE,
    ) -> Positioned:
        """Yield up to `most` positions, each with its status if that has one of the labels.

        Only SQLite indexes every label. NATS would scan its whole store for a rare one, so it is
        asked for all labels, and the statuses that are skipped count towards `most`.
        """
        indexed = self._signed.bus.indexes_every_label or all(map(is_flagged, labels))
        sought = labels if indexed else [*labels_of(), PURGED, PURGING]
        async for at, sealed in self._signed.sealed_statuses(sought, most, before, first_page):
            status = (
                await self._signed.open_status(sealed) if _may_have_label(sealed, labels) else None
            )
            yield at, status if status and status.label in labels else None

    async def _seen(self, labels: Sequence[str], limit: int) -> AsyncGenerator[Status]:
        most = limit if self._access.tenant is None else ALL
        async for status in self._signed.statuses(labels, most):
            if self._access.sees(status):
                yield status
                if not (limit := limit - 1):
                    return

    async def _unopened(self, state: TaskState | None, most: int, skip: int) -> Positioned:
        queued = await self._requests.queued(most) if state in (None, "running") else []
        for count, submission in list(enumerate(reversed(submissions(queued)), 1))[skip:]:
            if not await self._signed.bus.get_status(key_of(submission.task)):
                yield -count, implied_status(submission)


def _may_have_label(sealed: bytes, labels: Sequence[str]) -> bool:
    """Check the state first, to avoid verifying and decoding a status that will be skipped."""
    with suppress(msgspec.DecodeError):
        state = msgspec.json.decode(sealed, type=_StateOnly).payload.result.status
        return any(label.startswith(state) for label in labels)
    return True
