"""Takes erased tasks out of their session, while routers go on using it.

Signed entries cannot be edited. So one more is appended, which restates the session without those
tasks' exchanges, and the entries before it are deleted. A session with nothing left goes whole.
"""

import re
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from callboard.actors.router.erasure import copies
from callboard.actors.router.session.behaviour import Session
from callboard.actors.router.session.state import SessionState
from callboard.actors.router.session.turns import advance, repeat_messages
from callboard.actors.runtime.breakers import BreakerClient
from callboard.actors.runtime.closed_journals import CLOSED, remove_closed
from callboard.actors.runtime.journal import Journal, JournalError
from callboard.actors.runtime.outbox import Outbox
from callboard.actors.runtime.priority import LaneChooser
from callboard.actors.runtime.records import blobs_named_in
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.runtime.turn import Turn
from callboard.bus.base import BusError, ConflictError, Removal
from callboard.contracts import routing
from callboard.contracts.conversation import Summary
from callboard.contracts.entries import Entry, Owner
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.session import SessionLeft, SessionRestated
from callboard.contracts.messages import ROUTER, SESSION
from callboard.contracts.packing import encode
from callboard.contracts.session_messages import Leave
from callboard.contracts.status import ENDED, LATEST_COPY_SECONDS
from callboard.contracts.values import digest, key_of

_FILE = re.compile(rb"file:([0-9a-f]{32})-")
_NO_DELIVERY = Owner(f"{ROUTER}/erasure", "", 0, 0, "")


def restate(turn: Turn[SessionState], tasks: Collection[str], *, is_all: bool) -> None:
    """Record the session without these tasks, which have ended but may not have said so yet."""
    state, now = turn.state, turn.now
    for task in sorted(set(tasks) - state.left.keys()):
        turn.record(SessionLeft(Leave(task, 0)))
    awaited = {request.after for request in state.members.values()}
    erased = state.erased | dict.fromkeys(sorted(tasks), now)
    expired = {task for task, time in erased.items() if now - time > LATEST_COPY_SECONDS}
    expired -= awaited | {*state.skipped.values()}
    kept = [pair for pair in zip(state.authors, state.history, strict=True) if pair[0] not in tasks]
    turn.record(
        replace(
            state.snapshot(SessionRestated),
            left=tuple(task for task in state.left if task not in expired),
            skipped={task: ahead for task, ahead in state.skipped.items() if task not in expired},
            history=tuple(exchange for _, exchange in kept),
            authors=tuple(author for author, _ in kept),
            has_forgotten=True,
            summary=_summary_without(state, set(tasks), is_all=is_all),
            erased={task: time for task, time in erased.items() if task not in expired},
        )
    )
    repeat_messages(turn)
    advance(turn)


def _summary_without(state: SessionState, tasks: set[str], *, is_all: bool) -> Summary | None:
    """Keep the summary only if it cannot tell of these tasks. One that is under way is void."""
    if not (summary := state.summary):
        return None
    if not is_all and tasks <= set(state.authors[::-1][: summary.pending]):
        return replace(summary, pending=summary.pending - len(tasks), serial=summary.serial + 1)
    return Summary(pending=len(set(state.authors) - tasks), serial=summary.serial + 1)


async def expects_task(signed: SignedBus, session: str, tenant: str | None) -> bool:
    """Whether the session's latest submission has yet to end, though it may not have joined.

    It names the task before it, for which a session that had begun anew would wait in vain.
    """
    last = await signed.bus.read_last(routing.session_log_subject(session, tenant))
    if last is None:
        return False
    task = last.data.decode(errors="replace")
    sealed = await signed.bus.get_status(key_of(task))
    if sealed is None:
        if any(each.task == task for each in await copies.unopened(signed.bus)):
            return True
        sealed = await signed.bus.get_status(key_of(task))  # It may have just been opened.
    status = await signed.open_unless_damaged(sealed) if sealed else None
    return status is not None and status.result.status not in ENDED


class SessionEraser:
    def __init__(self, signed: SignedBus, session: str, tenant: str | None) -> None:
        self._signed, self._bus = signed, signed.bus
        self._name = session, tenant
        self.task = routing.session_task(session, tenant)
        self._order = routing.session_log_subject(session, tenant)
        self._subject = routing.journal_subject(ROUTER, self.task, SESSION)

    async def erase(
        self,
        tasks: Collection[str] | None,
        blobs: Collection[str] = (),
        waiting: Collection[bytes] = (),
        idle_before: float = 0,
    ) -> None:
        """Remove these tasks, or with None every task that has left.

        `blobs` are the tasks' own, which the session may have copied. `waiting` are the messages
        that it has yet to take. If it has been idle since `idle_before`, it goes whole.
        """
        while True:
            with suppress(ConflictError):
                return await self._try(tasks, blobs, waiting, idle_before)

    async def _try(
        self,
        tasks: Collection[str] | None,
        blobs: Collection[str],
        waiting: Collection[bytes],
        idle_before: float,
    ) -> None:
        last = await self._bus.read_last(self._subject)
        if last and last.data == CLOSED:
            await self._remove(last.position)
            return
        journal = Journal(self._signed, Session(), ROUTER, self.task, SESSION)
        try:
            await journal.catch_up()
        except JournalError:
            if await self._bus.read_last(self._subject) != last:
                raise ConflictError(self._subject) from None  # Another purge has closed it.
            raise
        state: SessionState = journal.state
        is_all, tasks = tasks is None, set(state.left if tasks is None else tasks)
        present = state.members.keys()
        others = state.left.keys() - tasks - state.erased.keys()
        is_spent = present <= tasks and (not others or state.idle_since < idle_before)
        if is_spent and not waiting and not await expects_task(self._signed, *self._name):
            closed_at = await self._bus.append(self._subject, journal.position, CLOSED)
            await self._remove(closed_at)
            return
        position, entry = await self._append_restatement(journal, tasks, is_all=is_all)
        earlier = [each for each in await self._bus.read(self._subject) if each.position < position]
        names = set(blobs)
        for _, sealed in earlier:
            names |= await self._blobs_of_entry(sealed)
        names -= _blobs_in(entry + encode([state.history, state.summary]) + b"".join(waiting))
        await self._bus.shred(
            Removal(
                blobs=[(key_of(self.task), name) for name in sorted(names)],
                records=[(self._subject, each.position) for each in earlier],
            )
        )

    async def _append_restatement(
        self, journal: Journal, tasks: Collection[str], *, is_all: bool
    ) -> tuple[int, bytes]:
        head, now, roles = journal.head, self._bus.now(), self._signed.keys.roster.roles
        # A session calls no service, so it needs no news of breakers.
        evolve, breakers = journal.behaviour.evolve, BreakerClient(self._bus, lambda: None)
        turn = Turn(journal.state, evolve, self.task, SESSION, head.seq + 1, now, roles, breakers)
        restate(turn, tasks, is_all=is_all)
        entry = Entry(
            task=self.task,
            actor=ROUTER,
            instance=SESSION,
            seq=turn.seq,
            previous=head.hash,
            time=now,
            owner=_NO_DELIVERY,
            events=tuple(event for event in turn.events if not isinstance(event, SessionLeft)),
            said=tuple(turn.said),
            restates=True,
        )
        outbox = Outbox(self._signed, LaneChooser(breakers, self._bus.monotonic), journal)
        sealed, head = outbox.add_turn(turn, entry, digest(self.task))
        outbox.add_status(head, now)
        await outbox.copy_blobs()
        await outbox.put_blobs()
        position = await self._bus.commit(
            self._subject, journal.position, sealed, outbox.messages, outbox.status
        )
        return position, sealed

    async def _blobs_of_entry(self, sealed: bytes) -> set[str]:
        """An entry can name a file from inside a blob, which an earlier purge may have taken."""
        try:
            return _blobs_in(sealed + encode(await self._signed.open_entry(sealed, ROUTER)))
        except BusError:
            raise
        except CallboardError:
            return _blobs_in(sealed)

    async def _remove(self, closed_at: int) -> None:
        await remove_closed(self._bus, key_of(self.task), self._subject, closed_at, [self._order])


def _blobs_in(data: bytes) -> set[str]:
    return blobs_named_in(data) | {name.decode() for name in _FILE.findall(data)}
