"""A handle on one task."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec

from callboard._desk import Desk, still_open
from callboard._events import Event, follow_events
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, AgentMessage, Cancel, Submit
from callboard.contracts.routing import dead_letters_subject
from callboard.contracts.signals import DeadLetter
from callboard.contracts.status import ENDED, Result, Status, request_digest
from callboard.contracts.values import key_of
from callboard.contracts.versions import FIRST_VERSION

RECHECK_SECONDS = 1.0


class Task:
    """Holds nothing but the id, so it can be made again in any process."""

    def __init__(self, desk: Desk, id: str, submitted: AgentMessage | None = None) -> None:
        self.id = id
        self._desk = desk
        self._submitted = submitted
        self._implied = implied_status(submitted) if submitted else None

    def __repr__(self) -> str:
        return f"Task({self.id!r})"

    async def status(self) -> Result:
        """The task as it stands. Raises `unknown_task` if there is none."""
        status = await self._status()
        if status and (status.result.status != "waiting" or await self._is_settled(status)):
            return status.result
        if status:
            left = still_open(status.result.waiting_for, await self._desk.pending(self.id, status))
            return msgspec.structs.replace(status.result, status="running", waiting_for=left)
        return (await self._known()).result

    async def result(self) -> Result:
        """Returns when the task ends, or can go no further without a person.

        A failed task is returned, not raised. Cancelling this leaves the task alone.
        """
        desk, dead_letters_read = self._desk, 0
        async with desk.following(f"status.{key_of(self.id)}") as changed:
            if self._submitted is None:
                await desk.pending(self.id, await self._status(), resend=True)
            while True:
                changed.clear()
                desk.check(self.id)
                status = await self._status()
                if status and (result := await self._outcome(status)):
                    return result
                if status is None:
                    await self._known()
                if status and not status.behind:
                    await changed.wait()
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(RECHECK_SECONDS):
                        await changed.wait()
                        continue
                if status is None:
                    dead_letters_read = await self._raise_if_turned_away(dead_letters_read)

    async def events(self, after: int = 0) -> AsyncIterator[Event]:
        """Everything since the event numbered `after`, live, until the task ends."""
        await self.status()
        async for event in follow_events(self._desk, self.id, after):
            yield event

    async def cancel(self, reason: str = "") -> None:
        """Stops every step and delegate. Does nothing to a task that has ended."""
        desk, status = self._desk, await self._status()
        if status and status.result.status in ENDED:
            return
        status = status or await self._known()
        own = status.submitter == desk.identity and desk.may("submit")
        desk.require("submit" if own else "approve")
        message = desk.message(self.id, Cancel(reason), status.result.trace_id)
        await desk.request(message, lambda _: True, status=status)

    async def _status(self) -> Status | None:
        status = await self._desk.post.status(self.id)
        if status and status.purged:
            raise purged(self.id)
        # Another client may have won a race for this id, which only the status can show.
        if status and self._implied and status.request_digest != self._implied.request_digest:
            raise id_conflict(self.id)
        return status

    async def _known(self) -> Status:
        """For a task that had no status just now."""
        if status := self._implied or await self._standing():
            return status
        raise unknown_task(self.id)

    async def _find_submission(self, *, search: bool) -> AgentMessage | None:
        requests = await self._desk.pending(self.id, None)
        # A client in another language may have published it without logging the request.
        for message in requests or (await self._desk.queued(1000) if search else []):
            if message.task == self.id and isinstance(message.body, Submit):
                return message
        return None

    async def _standing(self, *, search: bool = True) -> Status | None:
        """Its status; before a router has opened it, the one that its request implies.

        `search` looks through the router's inbox too, for a request that was not logged.
        """
        desk = self._desk
        if status := await desk.post.status(self.id):
            return status
        if message := await self._find_submission(search=search):
            return implied_status(message)
        # It may have left the inbox meanwhile.
        return await desk.post.status(self.id) if search else None

    async def _outcome(self, status: Status) -> Result | None:
        result = status.result
        if result.status in ENDED or (
            result.status == "waiting" and await self._is_settled(status)
        ):
            return result
        ahead = await self._desk.post.status(status.behind) if status.behind else None
        if ahead and ahead.result.status == "waiting" and await self._is_settled(ahead):
            # Its session is held up, so it too can go no further without that person.
            return msgspec.structs.replace(
                result, status="waiting", waiting_for=ahead.result.waiting_for
            )
        return None

    async def _is_settled(self, status: Status) -> bool:
        """Whether a waiting task will stay so: no decision is on its way, and no timeout is due."""
        if status.due is not None and status.due <= self._desk.bus.now():
            return False
        return not await self._desk.pending(status.task, status)

    async def _raise_if_turned_away(self, after: int) -> int:
        submitted = self._submitted or await self._find_submission(search=True)
        if submitted is None:
            return after
        records = await self._desk.bus.read(dead_letters_subject(ROUTER), after)
        for _, data in records:
            letter = msgspec.json.decode(data, type=DeadLetter)
            if f'"id":"{submitted.id}"' in letter.message and letter.code != "malformed":
                raise CallboardError(
                    "turned_away",
                    f"The router refused task {self.id!r}: {letter.reason} "
                    "It and this client must use the same roster: see CALLBOARD_HOME.",
                )
        return records[-1].position if records else after


def implied_status(submission: AgentMessage) -> Status:
    request = submission.body
    assert isinstance(request, Submit)
    return Status(
        version=FIRST_VERSION,
        task=submission.task,
        result=Result(id=submission.task, status="running", trace_id=submission.trace_id),
        flow=request.flow,
        submitter=submission.sender,
        request_digest=request_digest(request),
        opened_at=submission.time,
        updated_at=submission.time,
        session=request.session,
    )


def unknown_task(id: str) -> CallboardError:
    return CallboardError("unknown_task", f"There is no task {id!r}. `callboard tasks` lists them.")


def id_conflict(id: str) -> CallboardError:
    return CallboardError(
        "id_conflict",
        f"Task {id!r} already exists with another input, flow or session. "
        "Use a new id, or the same input to carry on with it.",
    )


def purged(id: str) -> CallboardError:
    return CallboardError(
        "purged", f"Task {id!r} has finished and been purged. Its id cannot be used again."
    )
