"""Reads, awaits and cancels one task on behalf of one identity."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from callboard._hosting.connection import Connection
from callboard._tasks.access import Access
from callboard._tasks.events import Batch, Event, follow_events
from callboard._tasks.requests import (
    RequestLog,
    implied_status,
    is_pending,
    still_open,
    submissions,
)
from callboard.actors.runtime.presence import live_replicas
from callboard.actors.runtime.records import read_record
from callboard.bus.concurrency import as_chore
from callboard.contracts.entries import SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.files import File, Files, blob_of, file_in_blob, files_in
from callboard.contracts.messages import ROUTER, TASK, AgentMessage, Cancel, SendSignal, Submit
from callboard.contracts.packing import checked_blob
from callboard.contracts.routing import dead_letters_subject
from callboard.contracts.signals import DeadLetter
from callboard.contracts.status import ENDED, Result, Status
from callboard.contracts.values import key_of, plain
from callboard.contracts.waits import signal_fault

RECHECK_SECONDS = 1.0
TAKE_UP_SECONDS = 1.0
QUEUED_EXAMINED = 1000
Delivery = Literal["applied", "stored", "ended"]
"""What became of a signal: the router has it, it waits for a router, or the task had ended."""


class TaskHandle:
    """If the identity may not see the task, all but `lookup` and `opening` raise `unknown_task`."""

    def __init__(
        self,
        connection: Connection,
        requests: RequestLog,
        access: Access,
        full_id: str,
        submission: AgentMessage | None = None,
    ) -> None:
        self.full_id = full_id
        self.id = access.own_name(full_id)
        """The identity's name for the task. That of a bound identity lacks the tenant."""
        self.submission = submission
        """The submission message, if this handle was returned by the call that created the task."""
        self.longest_sleep: float | None = None
        """If set, `result` also returns once the task will sleep for more than these seconds."""
        self._connection, self._signed = connection, connection.signed
        self._requests, self._access = requests, access
        self._implied = implied_status(submission) if submission else None

    async def lookup(self, *, search: bool = True) -> Status | None:
        """Return the stored status, or the one that a submission implies, without checking rights.

        `search` also looks in the router's inbox, for a submission that was not logged.
        """
        if status := await self._signed.status(self.full_id):
            return status
        if message := await self._find_submission(search=search):
            return implied_status(message)
        # The router may have opened the task while its inbox was being searched.
        return await self._signed.status(self.full_id) if search else None

    async def full_status(self) -> Status:
        """Return the status record, with the team's names. Raises if it is unknown or purged."""
        status = await self._stored_status() or self._implied or self._checked(await self.lookup())
        if status is None:
            raise unknown_task(self.id)
        return status

    async def status(self) -> Result:
        status = await self.full_status()
        if status.result.status != "waiting" or await self._stays_waiting(status):
            return self._access.shown_result(status.full_result)
        pending = await self._requests.pending(self.full_id, status)
        left = still_open(status.full_result.waiting_for, pending)
        return self._access.shown_result(replace(status.result, status="running", waiting_for=left))

    async def file(self, ref: str) -> File:
        """Return one of the task's files, by the `ref` in its JSON."""
        await self.full_status()
        blob = (
            await self._signed.bus.get_blob(key_of(self.full_id), name)
            if (name := blob_of(ref))
            else None
        )
        if not (file := file_in_blob(checked_blob(name, blob)) if blob else None):
            message = f"Task {self.id!r} has no file {ref[:80]!r}. Give the `ref` of a `$file`."
            raise CallboardError("unknown_file", message)
        return file

    async def result(
        self, on_change: Callable[[Result], None] = lambda _: None, *, or_asleep: bool = False
    ) -> Result:
        """Wait until the task ends, or can go no further without a person or a signal."""
        async with aclosing(self._stored_statuses()) as statuses:
            while True:
                if stored := await anext(statuses):
                    on_change(stored.full_result)
                if stored and self._is_checking(stored):
                    continue
                if result := await self._outcome(stored or await self.full_status()):
                    return self._access.shown_result(result)
                if or_asleep and stored and stored.is_asleep and await self._is_left_alone(stored):
                    return self._access.shown_result(stored.full_result)

    def _is_checking(self, status: Status) -> bool:
        """Actors that run here stop with their caller, which must first let them look."""
        host, due = self._connection.host, status.checks_at
        if host is None or due is None or due > self._connection.bus.now():
            return False
        return any(each.agent in host.actors for each in status.result.waiting_for)

    async def standing(self) -> Status:
        """Return the status, in this identity's names. It is `waiting` only where `result` is."""
        return await self._standing(await self.full_status())

    async def standings(self) -> AsyncGenerator[Status]:
        """Yield the `standing` now, and whenever it may have changed."""
        async with aclosing(self._stored_statuses()) as statuses:
            async for stored in statuses:
                yield await self._standing(stored or await self.full_status())

    async def _standing(self, status: Status) -> Status:
        if not (result := await self._outcome(status)):
            asked = status.full_result.waiting_for
            pending = await self._requests.pending(self.full_id, status) if asked else []
            left = still_open(asked, pending)
            result = replace(status.result, status="running", waiting_for=left)
        return self._access.shown(replace(status, result=result, signals=[]))

    async def _stored_statuses(self) -> AsyncGenerator[Status | None]:
        dead_letters_read = 0
        async with self._following_status() as changed:
            if self.submission is None:
                await self._requests.pending(self.full_id, await self._stored_status(), resend=True)
            while True:
                changed.clear()
                self._connection.check(self.full_id)
                yield (stored := await self._stored_status())
                # Poll in two cases that change no status of this task: a refused submission, and a
                # session's earlier task starting to wait.
                timeout = None if stored and not stored.behind else RECHECK_SECONDS
                try:
                    with as_chore():
                        async with asyncio.timeout(timeout):
                            await changed.wait()
                except TimeoutError:
                    if stored is None:
                        dead_letters_read = await self._raise_if_turned_away(dead_letters_read)

    async def router_state(self) -> Literal["attending", "slow", "absent"]:
        """Say whether a router has applied the task's requests, allowing it a moment to do so."""
        if not await self._has_router():
            return "absent"
        # A heartbeat is not enough: it outlives a crash, and `run` works only on its own task.
        with suppress(TimeoutError):
            async with asyncio.timeout(TAKE_UP_SECONDS), self._following_status() as changed:
                while await self._requests.pending(
                    self.full_id, await self._signed.status(self.full_id)
                ):
                    await changed.wait()
                    changed.clear()
                return "attending"
        return "slow"

    async def events(self, after: int = 0) -> AsyncGenerator[Event]:
        async with aclosing(self.event_batches(after)) as batches:
            async for batch in batches:
                for event in await batch():
                    yield event

    async def event_batches(
        self, after: int = 0, until: asyncio.Future[Any] | None = None
    ) -> AsyncGenerator[Batch]:
        """Like `events`, for a listener that must hold no large value while it waits."""

        async def shown(batch: Batch) -> list[Event]:
            return [_with_own_names(event, self._access) for event in await batch()]

        await self.full_status()
        is_checked = self._access.tenant is None
        following = follow_events(self._connection, self.full_id, after, until)
        async with aclosing(following) as batches:
            async for batch in batches:
                if not is_checked:
                    is_checked = await self.opening() is not None
                yield partial(shown, batch)

    async def record(self) -> SealedRecord:
        """Return the task's record, unverified. It is empty until a router opens the task."""
        if self._access.is_confined:
            await self.full_status()
        record = await read_record(self._signed, self.full_id)
        if record.is_empty:
            await self.full_status()
        elif self._access.tenant is not None:
            await self.opening()
        return record

    async def cancel(self, reason: str = "") -> None:
        await self._request(Cancel(plain(reason, "The reason")), Files())

    async def has_pending_cancel(self, status: Status) -> bool:
        """Whether a cancel is stored that no router had applied when it wrote this status."""
        if status.result.status in ENDED:
            return False
        pending = await self._requests.pending(self.full_id, status)
        return any(isinstance(message.body, Cancel) for message in pending)

    async def signal(self, name: str, value: object = None, key: str | None = None) -> Delivery:
        """Send a signal. If a router is running, allow it a moment, and raise its refusal."""
        if fault := signal_fault(name, key):
            raise CallboardError("bad_request", fault)
        stored = (files := Files()).take_from(value, "The value")
        held, key = tuple(files_in(stored, files.marks)), key and plain(key, "The key")
        if not (sent := await self._request(SendSignal(name, stored, key, held), files)):
            return "ended"
        return "applied" if await self.is_taken_up(sent) else "stored"

    async def is_taken_up(self, request: AgentMessage) -> bool:
        """If a router is running, allow it a moment to apply the request, and raise its refusal."""
        return await self._has_router() and await self._is_applied(request)

    async def status_once_signalled(self, delivery: Delivery) -> Result:
        """Like `status`, without reading the signals that wait for a router: there may be many."""
        if delivery != "stored":
            return await self.status()
        result = (await self.full_status()).full_result
        state = result.status if result.status in ENDED else "running"
        return self._access.shown_result(replace(result, status=state))

    async def _has_router(self) -> bool:
        beats = await self._signed.current_signals(f"beat.{ROUTER}")
        return bool(live_replicas(beats, ROUTER, self._connection.bus.now()))

    async def _is_applied(self, request: AgentMessage) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(TAKE_UP_SECONDS), self._following_status() as changed:
                while not (status := await self._stored_status()) or is_pending(request, status):
                    await changed.wait()
                    changed.clear()
                if refusal := status.receipts[request.id]:
                    raise CallboardError(refusal.code, refusal.message)
                return True
        return False

    async def _request(self, body: Cancel | SendSignal, files: Files) -> AgentMessage | None:
        """Return the message that was sent. A task that has ended is sent none."""
        (access := self._access).require_if_remote("cancel")
        status = await self.full_status()
        ended = status.result.status in ENDED
        if access.remote or not ended:
            access.require(access.right_to_steer(status))
        if ended:
            return None
        await self._signed.put_blobs(self.full_id, files.blobs)
        message = self._requests.message(self.full_id, body, status.result.trace_id)
        await self._requests.send(message, status)
        return message

    async def opening(self) -> TaskOpened | None:
        """Return the request and plan, if the task is open. Of rights, only the tenant is checked.

        A task with no tenant may have taken this id while the tenant's was still on its way.
        """
        opened = await self._signed.first_event(self.full_id, TASK, TaskOpened)
        if opened and not self._access.covers(opened.request.tenant):
            raise unknown_task(self.id)
        return opened

    async def request(self) -> Submit:
        """Return what was submitted, whether or not a router has opened the task."""
        await self.full_status()
        if opened := await self.opening():
            return opened.request
        message = await self._find_submission(search=True)
        if message and isinstance(message.body, Submit) and self._checked(implied_status(message)):
            return message.body
        raise unknown_task(self.id)

    def _following_status(self) -> AbstractAsyncContextManager[asyncio.Event]:
        return self._connection.following(f"status.{key_of(self.full_id)}")

    async def _stored_status(self) -> Status | None:
        return self._checked(await self._signed.status(self.full_id))

    def _checked(self, status: Status | None) -> Status | None:
        if status is None:
            return None
        # Another client may have won a race for this id, which only the status can show.
        lost = self._implied and not status.is_for(self._implied.request_digest)
        if not (self._implied or self._access.sees(status)):
            raise unknown_task(self.id)
        if status.purged and self._access.covers(status.tenant):
            raise purged(self.id)
        if status.purged or lost:
            raise id_conflict(self.id)
        return status

    async def _find_submission(self, *, search: bool) -> AgentMessage | None:
        logged = await self._requests.earliest(self.full_id)
        # A client in another language may have published it without logging the request.
        found = logged or (await self._requests.queued(QUEUED_EXAMINED) if search else [])
        return next(
            (message for message in submissions(found) if message.task == self.full_id), None
        )

    async def _outcome(self, status: Status) -> Result | None:
        if status.result.status in ENDED or await self._stays_waiting(status):
            return status.full_result
        if await self._stays_asleep(status):
            return status.full_result
        ahead = None if status.goes_ahead else await self._connection.task_ahead_of(status)
        if ahead and await self._stays_asleep(ahead) and await self._is_left_alone(status):
            return status.full_result
        if ahead and await self._stays_waiting(ahead):
            # The task ahead in the session waits for a person, so this one does too.
            waits = ahead.full_result.waiting_for
            return replace(status.result, status="waiting", waiting_for=waits)
        return None

    async def _stays_asleep(self, status: Status) -> bool:
        if self.longest_sleep is None:
            return False
        until = self._connection.bus.now() + self.longest_sleep
        return status.sleeps_past(until) and await self._is_left_alone(status)

    async def _is_left_alone(self, status: Status) -> bool:
        """Whether nothing is due, and no request is on its way."""
        is_due = status.is_due(self._connection.bus.now())
        return not is_due and not await self._requests.pending(status.task, status)

    async def _stays_waiting(self, status: Status) -> bool:
        """Whether the task waits for a person, with no decision on its way and no timeout due."""
        return status.result.status == "waiting" and await self._is_left_alone(status)

    async def _raise_if_turned_away(self, after: int) -> int:
        """Raise if the submission is among the router's dead letters.

        Return the position reached.
        """
        submission = self.submission or await self._find_submission(search=True)
        if submission is None:
            return after
        records = await self._connection.bus.read(dead_letters_subject(ROUTER), after)
        for _, data in records:
            letter = msgspec.json.decode(data, type=DeadLetter)
            if f'"id":"{submission.id}"' in letter.message and letter.code != "malformed":
                raise CallboardError(
                    "turned_away",
                    f"The router refused task {self.id!r}: {letter.reason} "
                    "It and this client must use the same roster: see CALLBOARD_HOME.",
                )
        return records[-1].position if records else after


def _with_own_names(event: Event, access: Access) -> Event:
    if event.type == "task.queued" and event.data["behind"]:
        event.data["behind"] = access.own_name(event.data["behind"])
    elif event.type == "question.asked":
        event.data["question"]["task"] = access.own_name(event.data["question"]["task"])
    return event


def unknown_task(id: str) -> CallboardError:
    return CallboardError("unknown_task", f"There is no task {id!r}. `callboard tasks` lists them.")


def id_conflict(id: str) -> CallboardError:
    return CallboardError(
        "id_conflict",
        f"Task {id!r} already exists with another input, flow or session. "
        "Use a new id, or the same input to carry on with it.",
    )


def purged(id: str) -> CallboardError:
    return CallboardError("purged", f"Task {id!r} has finished and been purged. Use a new id.")
