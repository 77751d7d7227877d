"""The records of the tasks that people are watching, so that a refresh reads only what is new.

A refresh reads on in the router's journal, and in the journals of the assignments that may have
grown: those that have not ended, and those that the router has just heard from.

One copy serves every viewer, so it holds nothing that depends on who asks. Each use first checks
the stored status with the caller's rights, which also refuses a purged task.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from cachetools import TTLCache

from callboard._tasks.handle import TaskHandle, unknown_task
from callboard._tasks.service import TaskService
from callboard.actors.router.erasure.tombstones import is_tombstone
from callboard.actors.router.router import Router
from callboard.actors.runtime.records import blobs_named_in
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import BusError
from callboard.bus.concurrency import all_of, as_chore
from callboard.contracts.entries import Entry, SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.assignment import AssignmentEnded
from callboard.contracts.events.task import Dispatched, StepStarted
from callboard.contracts.routing import journal_subject
from callboard.contracts.status import Status
from callboard.contracts.values import key_of
from callboard.observability.nodes import Node
from callboard.observability.record import ROUTER_JOURNAL, JournalKey, TaskRecord, open_entries
from callboard.observability.timeline import Timeline

MAX_TASKS = 32
MAX_STORED_BYTES = 96 * 2**20
"""What the kept records take in the store. A larger record is kept too, but alone."""
IDLE_SECONDS = 600
SWEEP_SECONDS = 2.0
JOURNALS_AT_ONCE = 64


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A task at one moment. Later refreshes do not change it, and nor may its users."""

    record: TaskRecord
    """It has no blobs and no joins' journals. Its status is replayed, since the stored one lags."""
    status: Status
    root: Node
    starts: list[StepStarted]
    kept_signals: list[str]
    """The names of the signals that have come, and that no wait has taken."""
    agents_ended: bool
    """Whether every assignment has ended in its own journal, with all its calls."""


class WatchedTasks:
    def __init__(self, signed: SignedBus) -> None:
        self._signed = signed
        self._readers: TTLCache[str, _Reader] = TTLCache(
            MAX_STORED_BYTES, IDLE_SECONDS, getsizeof=_room_for
        )

    def __contains__(self, full_id: str) -> bool:
        return full_id in self._readers

    async def snapshot(self, tasks: TaskService, task: TaskHandle) -> Snapshot | None:
        """Return the task as it is now, or None until a router has opened it."""
        await task.full_status()
        reader = self._readers.setdefault(task.full_id, _Reader(self._signed, task.full_id))
        try:
            snapshot = await reader.refresh()
        finally:
            if self._readers.get(task.full_id) is reader:
                self._readers[task.full_id] = reader  # Its size and its time of use have changed.
            # A long read can overlap a purge, or the opening of another's task with this id.
            await task.full_status()
        if snapshot and not tasks.access.sees(snapshot.status):
            raise unknown_task(task.id)
        return snapshot

    async def sweep(self) -> None:
        """Keep dropping the records of idle and purged tasks, whichever process purged them."""
        while True:
            with as_chore():
                await asyncio.sleep(SWEEP_SECONDS)
            self._readers.expire()
            for task in list(self._readers):
                with suppress(BusError):
                    if await self._is_gone(task):
                        self._readers.pop(task, None)

    async def _is_gone(self, task: str) -> bool:
        sealed = await self._signed.bus.get_status(key_of(task))
        try:
            return sealed is None or is_tombstone(sealed)
        except (CallboardError, msgspec.DecodeError):
            return True


def _room_for(reader: "_Reader") -> int:
    return min(max(reader.stored_bytes, MAX_STORED_BYTES // MAX_TASKS), MAX_STORED_BYTES)


class _Reader:
    """Reads one task's journals, each from where it last stopped."""

    def __init__(self, signed: SignedBus, task: str) -> None:
        self._bus, self._team, self._task = signed.bus, signed.keys.team, task
        self._lock = asyncio.Lock()
        self._progress = _Progress(self._team, task)

    @property
    def stored_bytes(self) -> int:
        return self._progress.stored_bytes

    async def refresh(self) -> Snapshot | None:
        async with self._lock:
            progress = self._progress
            try:
                await self._read_on(progress, [ROUTER_JOURNAL])
                await self._read_on(progress, list(progress.unfinished))
                return await asyncio.to_thread(progress.snapshot)
            except BaseException:
                self._progress = _Progress(self._team, self._task)  # It may be half applied.
                raise

    async def _read_on(self, progress: "_Progress", keys: list[JournalKey]) -> None:
        new = SealedRecord(self._team, self._task)

        async def read(key: JournalKey) -> None:
            subject = journal_subject(key[0], self._task, key[1])
            if found := await self._bus.read(subject, progress.positions.get(key, 0)):
                progress.positions[key] = found[-1].position
                new.journals[key] = [data for _, data in found]

        for start in range(0, len(keys), JOURNALS_AT_ONCE):
            await all_of(*map(read, keys[start : start + JOURNALS_AT_ONCE]))
        for name in await asyncio.to_thread(_blobs_of, new):
            if (data := await self._bus.get_blob(key_of(self._task), name)) is not None:
                new.blobs[name] = data
        # Use a thread, since this event loop may be running the actors too.
        await asyncio.to_thread(progress.apply, new, keys)


def _blobs_of(new: SealedRecord) -> set[str]:
    return {name for log in new.journals.values() for data in log for name in blobs_named_in(data)}


class _Progress:
    """What has been made of the entries so far. It does no I/O."""

    def __init__(self, team: str, task: str) -> None:
        self.positions: dict[JournalKey, int] = {}
        self.unfinished: set[JournalKey] = set()
        self.stored_bytes = 0
        self._team, self._task = team, task
        self._journals: dict[JournalKey, list[Entry]] = {}
        self._router = Router({})
        self._state = self._router.initial()
        self._starts: list[StepStarted] = []
        self._timeline = Timeline(task)
        self._grown: set[JournalKey] = set()
        self._last: Snapshot | None = None

    def apply(self, new: SealedRecord, read: list[JournalKey]) -> None:
        self.stored_bytes += sum(map(len, new.blobs.values()))
        for key, stored in new.journals.items():
            self.stored_bytes += sum(map(len, stored))
            earlier = self._journals.get(key, [])
            entries = open_entries(new, key, len(earlier))
            self._journals[key] = earlier + entries
            self._grown.add(key)
            for entry in entries if key == ROUTER_JOURNAL else ():
                self._apply_routers(entry)
        self.unfinished -= {
            key for key in self.unfinished & {*read} if _has_ended(self._journals.get(key, []))
        }

    def _apply_routers(self, entry: Entry) -> None:
        for event in entry.events:
            self._router.evolve(self._state, event, entry.time)
            if isinstance(event, StepStarted):
                self._starts.append(event)
            elif isinstance(event, Dispatched):
                self.unfinished.add((event.agent, event.assignment))
        # An assignment that has ended can still report what became of a call.
        if entry.heard and (sender := (entry.heard.sender, entry.heard.step)) in self._journals:
            self.unfinished |= {sender} - {ROUTER_JOURNAL}

    def snapshot(self) -> Snapshot | None:
        if not self._grown:
            return self._last
        time = self._journals[ROUTER_JOURNAL][-1].time
        # A signal or a cancel can be applied before the submission.
        if not (status := self._router.status(self._state, self._task, time)):
            return None
        record = TaskRecord(self._team, self._task, status, dict(self._journals), {})
        root = self._timeline.update(record, [instance for _, instance in self._grown])
        self._grown.clear()
        signals = [each.signal.name for each in self._state.signals.values()]
        self._last = Snapshot(record, status, root, [*self._starts], signals, not self.unfinished)
        return self._last


def _has_ended(entries: list[Entry]) -> bool:
    """Whether these are all the entries of an assignment, as far as its agent can tell."""
    opened = {effect for entry in entries for effect in entry.opens}
    closed = {effect for entry in entries for effect in entry.closes}
    events = (event for entry in entries for event in entry.events)
    return opened <= closed and any(isinstance(event, AssignmentEnded) for event in events)
