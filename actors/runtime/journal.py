"""A journal in memory: the actor's state, and which delivery owns each open effect."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct

from callboard.actors.runtime.batching import Batcher
from callboard.actors.runtime.closed_journals import CLOSED, remove_closed
from callboard.actors.runtime.lease import Lease, Trigger
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.runtime.turn import Behaviour, Input
from callboard.bus.base import BusError, Record
from callboard.contracts.entries import Entry, Owner
from callboard.contracts.errors import CallboardError
from callboard.contracts.large import copy_of_state
from callboard.contracts.messages import BREAKERS, QUOTA, AgentMessage, Head
from callboard.contracts.routing import journal_subject
from callboard.contracts.values import key_of, sha256
from callboard.contracts.versions import TooNewError

EMPTY = Head(0, "")
CACHED_JOURNALS = 2048
QUICKLY_READ_ENTRIES = 64
READS_WHILE_CLOSED = 20
TRUSTED_SECONDS = 600


class JournalError(CallboardError):
    """The journal is damaged, and cannot be trusted."""


class Claim(Struct, gc=False):
    """A message that the journal has recorded, and the delivery that owns it."""

    owner: Owner
    trace_id: str
    since: int
    """The log's position before the first commit that was written for it."""


class Journal:
    def __init__(
        self, signed: SignedBus, behaviour: Behaviour[Any], actor: str, task: str, instance: str
    ) -> None:
        self.behaviour = behaviour
        self.actor, self.task, self.instance = actor, task, instance
        self.subject = journal_subject(actor, task, instance)
        self.lock = asyncio.Lock()
        self.waiting: dict[Lease, Trigger] = {}
        """The messages that wait for the lock, in order."""
        self.users, self._used = 0, 0.0
        self.batcher = Batcher(self.lock) if behaviour.takes_batches else None
        self._signed = signed
        self.reset()

    def reset(self) -> None:
        """Forget this copy, so that the next turn reads what is stored."""
        self.state = self.behaviour.initial()
        self.head = EMPTY
        self.position = 0
        self.claims: dict[str, Claim] = {}
        self.open_effects: dict[str, str] = {}
        """For each open effect, the id of the message that owns it."""
        self.crashes = 0
        self.replay_from = 0
        """The position before the last checkpoint but one."""
        self._checkpoint_at = 0
        self._stored_state: Any = None
        """A copy of the stored state, kept after a conflict so that the next needs no replay."""

    @property
    def contested(self) -> bool:
        return self._stored_state is not None

    def note_use(self) -> None:
        """Forget a copy that is so old that its tasks may have been erased and their ids reused."""
        now = self._signed.bus.now()
        if self.behaviour.is_erasable and not self.users and now - self._used > TRUSTED_SECONDS:
            self.reset()
        self.users, self._used = self.users + 1, now

    def is_probably_stale(self, input: Input) -> bool:
        """Whether the stored journal is likely to have entries that this copy lacks."""
        opening = self.behaviour.opening_messages
        is_first = isinstance(input, AgentMessage) and isinstance(input.body, opening)
        return self.contested or not (self.head.seq or is_first)

    async def is_behind(self) -> bool:
        """Whether an append would conflict."""
        last = await self._signed.bus.read_last(self.subject)
        return self.position != (last.position if last else 0)

    def effects_of(self, message: str) -> tuple[str, ...]:
        return tuple(effect for effect, owner in self.open_effects.items() if owner == message)

    def advance(self, entry: Entry, head: Head, position: int) -> None:
        """Account for a stored entry whose events have already been applied to `state`."""
        owner = entry.owner
        if self._is_checkpoint(entry):
            self.replay_from, self._checkpoint_at = self._checkpoint_at, self.position
            self.claims = {id: c for id, c in self.claims.items() if c.since >= self.replay_from}
        if entry.restates:
            self.claims.clear()
        if entry.heard:
            self.claims[owner.message] = Claim(owner, entry.heard.trace_id, self.position)
        if entry.takeover:
            self.claims[owner.message].owner = owner
            self.crashes += 1
        elif entry.closes:
            self.crashes = 0
        for effect in entry.closes:
            del self.open_effects[effect]
        for effect in entry.opens:
            self.open_effects[effect] = owner.message
        if self.contested:
            for event in entry.events:
                self.behaviour.evolve(self._stored_state, event, entry.time)
        self.head, self.position = head, position

    async def catch_up(self) -> bool:
        """Apply the entries that others have appended, and return whether there were any."""
        was_read = bool(self.head.seq)
        try:
            if self.behaviour.has_checkpoints and not self.head.seq:
                await self._skip_to_checkpoint()
            records = await self._signed.bus.read(self.subject, self.position)
            await self._apply(records)
        except JournalError:
            if self.behaviour.has_checkpoints and was_read and not self.behaviour.is_erasable:
                self.reset()  # The entries that followed this copy may have been trimmed.
                return await self.catch_up()
            if not (self.behaviour.is_erasable or await self._is_closed()):
                raise
            while not await self._start_over():
                pass
            return True
        return bool(records)

    async def _is_closed(self) -> bool:
        """The marker is not signed, so in a journal that no purge closes it is only damage."""
        if self.instance not in (BREAKERS, QUOTA):
            return False
        last = await self._signed.bus.read_last(self.subject)
        return last is not None and last.data == CLOSED

    async def _start_over(self) -> bool:
        """Replay from the last entry that restates the journal, since an erasure has cut it.

        Return False if it has been cut again, which can take the blobs of what was just read.
        """
        for _ in range(READS_WHILE_CLOSED):
            records = await self._signed.bus.read(self.subject)
            if not records or records[-1].data != CLOSED:
                break
            await asyncio.sleep(0.1)
        else:
            await self._finish_removal(records[-1].position)
            return False
        start = 0
        for index, (_, sealed) in enumerate(records):
            with suppress(JournalError):
                start = index if (await self._open(sealed)).restates else start
        self.reset()
        try:
            await self._apply(records[start:])
        except JournalError:
            if await self._signed.bus.read_last(self.subject) == records[-1]:
                raise
            return False
        return True

    async def _finish_removal(self, closed_at: int) -> None:
        try:
            await remove_closed(self._signed.bus, key_of(self.task), self.subject, closed_at)
        except BusError as error:
            if error.code != "bus_forbidden":
                raise
            why = f"A purge of {self.subject} has stopped half way, and the router may not erase."
            raise JournalError("bad_journal", f"{why} Purge again.") from None

    async def _apply(self, records: list[Record]) -> None:
        for position, sealed in records:
            entry = await self._open(sealed)
            is_start = self.position and not self.head.seq and self._is_checkpoint(entry)
            if is_start or (entry.restates and entry.seq > self.head.seq):
                self.head = Head(entry.seq - 1, entry.previous)
            expected = (self.task, self.instance, self.head.seq + 1, self.head.hash)
            if (entry.task, entry.instance, entry.seq, entry.previous) != expected:
                raise self._damaged(f"entry {self.head.seq + 1} is missing or out of place.")
            for event in entry.events:
                self.behaviour.evolve(self.state, event, entry.time)
            self.advance(entry, Head(entry.seq, sha256(sealed)), position)

    async def _skip_to_checkpoint(self) -> None:
        last = await self._signed.bus.read_last(self.subject)
        self.position = (await self._open(last.data)).replay_from if last else 0
        self._checkpoint_at = self.position

    def _is_checkpoint(self, entry: Entry) -> bool:
        return bool(entry.events) and self.behaviour.is_checkpoint(entry.events[0])

    async def rewind(self) -> None:
        """Discard the state of a turn that was not stored, and catch up."""
        if self.contested:
            self.state = copy_of_state(self._stored_state)
            if await self.catch_up():
                return
        self.reset()
        await self.catch_up()
        self._stored_state = copy_of_state(self.state)

    async def entries_of(self, message: str) -> list[tuple[Entry, Head]]:
        records = await self._signed.bus.read(self.subject, self.claims[message].since)
        entries = [(await self._open(sealed), sealed) for _, sealed in records]
        return [
            (e, Head(e.seq, sha256(sealed))) for e, sealed in entries if e.owner.message == message
        ]

    async def _open(self, sealed: bytes) -> Entry:
        try:
            return await self._signed.open_entry(sealed, self.actor)
        except (BusError, TooNewError):
            raise
        except CallboardError as error:
            raise self._damaged(error.message) from None

    def _damaged(self, fault: str) -> JournalError:
        return JournalError(
            "bad_journal",
            f"Cannot use {self.subject}: {fault} `callboard verify` names any damaged entry. "
            "The task is left as it is.",
        )


class JournalCache:
    """The most recently used journals. One that is in use is never evicted."""

    def __init__(self, open_journal: Callable[[str, str], Journal]) -> None:
        self._open = open_journal
        self._journals: OrderedDict[tuple[str, str], Journal] = OrderedDict()

    def acquire(self, task: str, instance: str) -> Journal:
        """Return the journal. Until it is released, every caller gets the same object."""
        journal = self._journals.pop((task, instance), None) or self._open(task, instance)
        self._journals[task, instance] = journal
        journal.note_use()
        return journal

    def release(self, journal: Journal) -> None:
        journal.users -= 1
        if not journal.users and not _worth_keeping(journal):
            del self._journals[journal.task, journal.instance]
        if len(self._journals) > CACHED_JOURNALS:
            key, oldest = self._journals.popitem(last=False)
            if oldest.users:
                self._journals[key] = oldest


def _worth_keeping(journal: Journal) -> bool:
    """Drop ended journals, and short waiting ones, which would crowd out running tasks."""
    rules, state, entries = journal.behaviour, journal.state, journal.head.seq
    if not entries or rules.is_over(state):
        return False
    return entries > QUICKLY_READ_ENTRIES or not rules.is_waiting(state)
