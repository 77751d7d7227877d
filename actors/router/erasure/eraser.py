"""Erases finished tasks, so that none of their data is left. It needs the router's key.

An erasure has no journal of its own. Each step can be repeated, by any number of processes:

1. Note the task's tombstone in the log of erasures. From here on, the next purge or any router
   finishes the work.
2. Put the tombstone in place of the status. Clients see `purged`, and actors drop late duplicates.
3. Shred the messages about the task that still wait, and take it out of its session.
4. Shred its record, its streamed text, and what points to its `stale` results.
5. Delete its dead letters, and what tools kept for it, through agents that have another disk.
6. Scrub the store, date the tombstone, and take it out of the log.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from callboard.actors import tool_data
from callboard.actors.definition import Definition
from callboard.actors.router.erasure import copies, tombstones
from callboard.actors.router.erasure.agents import AgentCheck
from callboard.actors.router.erasure.sessions import SessionEraser
from callboard.actors.router.own_messages import own_message
from callboard.actors.runtime import kept_results
from callboard.actors.runtime.records import read_record
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import Removal
from callboard.bus.concurrency import all_of
from callboard.contracts import routing
from callboard.contracts.entries import SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, SYSTEM_ACTORS, TASK, AgentMessage, Forget
from callboard.contracts.status import Purged, Status
from callboard.contracts.values import digest, key_of
from callboard.contracts.versions import TooNewError

T = TypeVar("T")
AT_ONCE = 16
BATCH = 512
"""Each batch reads the inboxes and the dead letters once."""
log = logging.getLogger("callboard.runtime")


class Eraser:
    def __init__(self, signed: SignedBus, team: Definition) -> None:
        self._signed, self._bus, self._team = signed, signed.bus, team
        self.actors = [*SYSTEM_ACTORS, *team.spec.agents]
        self._stalled: set[str] = set()
        """The tasks' agents that have left the team, or may not have taken their work."""
        self._removed: set[tuple[str, str | None]] = set()
        """Each task that needs only the last step, with the session that it was taken out of."""

    async def erase(
        self, chosen: Sequence[Status], *, dry_run: bool = False, idle_before: float = 0
    ) -> Purged:
        """Take steps 1 to 5 for these tasks, which must be finished. Then call `finish`.

        A session that has been idle since `idle_before` goes whole.
        """
        count = size = kept = 0
        for batch in _chunks(chosen, BATCH):
            measure = partial(self._size, AgentCheck(self._signed, self._team))
            sizes = [
                n for some in _chunks(batch, AT_ONCE) for n in await all_of(*map(measure, some))
            ]
            known = [status for status, n in zip(batch, sizes, strict=True) if n is not None]
            count += sum(not status.purged for status in known)
            size, kept = size + sum(filter(None, sizes)), kept + len(batch) - len(known)
            if dry_run:
                continue
            stones = list(map(tombstones.tombstone_of, known))
            for some in _chunks(stones, AT_ONCE):
                tasks = [stone.task for stone in some]
                await tombstones.making_room(self._signed, tasks, partial(self._begin, some))
            # A tombstone's session is named only in the log, and needs the record to find its
            # blobs. So `finish`, which reads the log, removes those.
            placed = (each for each in known if each.session is not None or not each.purged)
            stones = list(map(tombstones.tombstone_of, placed))
            await self._remove(stones, idle_before)
            self._removed.update((stone.task, stone.session) for stone in stones)
        return Purged(count, size, kept)

    async def finish(self) -> None:
        """Take the last step, and any that an interrupted erasure has left."""
        subject = routing.erasures_subject()
        records = await self._bus.read(subject)
        noted = [await self._signed.open_status(data) for _, data in records]
        # A repeated purge notes a task again, from a tombstone that no longer names its session.
        stones = {(stone.task, stone.session): stone for stone in noted if stone.purged}
        for batch in _chunks([stones[key] for key in stones if key not in self._removed], BATCH):
            for some in _chunks(batch, AT_ONCE):
                tasks = [stone.task for stone in some]
                for stone in some:
                    self._note_stalled(stone, await read_record(self._signed, stone.task))
                await tombstones.making_room(self._signed, tasks, partial(self._bury_all, some))
            await self._remove(batch, 0)
        await self._bus.scrub()
        for some in _chunks(list(stones.values()), AT_ONCE):
            await all_of(*map(self._date, some))
        if records:
            await self._bus.shred(Removal(records=[(subject, at) for at, _ in records]))
        self._removed.clear()

    async def erase_session(self, session: str, tenant: str | None) -> None:
        """Erase what is left of a session, such as the exchanges that `--older-than` kept."""
        eraser = SessionEraser(self._signed, session, tenant)
        waiting = await copies.waiting_in(self._bus, ROUTER, ["resume"])
        await eraser.erase(None, (), [m.sealed for m in waiting if m.summary.task == eraser.task])

    async def forget(self, whose: Forget) -> None:
        """Delete what tools keep: here, unless this is one actor's folder, and through agents."""
        is_export = self._signed.keys.is_export
        if asks := is_export or self._bus.spans_machines:
            for agent in tool_data.agents_keeping(self._team, whose):
                await self._signed.send(self._message(agent, whose))
        try:
            if not is_export:
                await tool_data.forget(self._team, whose)
        except CallboardError as error:
            if not asks:
                raise
            log.warning("This is left to the agents. %s", error.message)

    async def _size(self, agents: AgentCheck, status: Status) -> int | None:
        """Return None for a task that must stay, as one of a later release does."""
        if obstacle := await agents.obstacle(status):
            log.warning("Task %r is not erased yet: it %s.", status.task, obstacle)
            return None
        try:
            record = await read_record(self._signed, status.task, whole=True)
        except TooNewError:
            return None  # Its journals may not all be found.
        self._note_stalled(status, record)
        return 0 if status.purged else tombstones.size_of(record)

    def _note_stalled(self, status: Status, record: SealedRecord) -> None:
        for actor, _ in record.journals:
            if actor != ROUTER and (status.open_assignments or actor not in self.actors):
                self._stalled.add(actor)

    async def _begin(self, stones: Sequence[Status]) -> None:
        subject = routing.erasures_subject()
        await all_of(*(self._bus.append(subject, None, self._sealed(each)) for each in stones))
        await self._bury_all(stones)

    async def _bury_all(self, stones: Sequence[Status]) -> None:
        await all_of(*map(self._bury, stones))

    async def _bury(self, stone: Status) -> None:
        task, bus, unnamed = stone.task, self._bus, replace(stone, session=None)
        subject, sealed = routing.tombstone_subject(task), self._sealed(unnamed)
        earlier = await bus.read(subject)
        # `purge --older-than` names the session.
        if not earlier or any(b'"session":' in data for _, data in earlier):
            await bus.append(subject, None, sealed)
            if earlier:
                await bus.shred(Removal(records=[(subject, at) for at, _ in earlier]))
        latest = self._signed.latest(unnamed, tombstones.ERASING_VERSION, {})
        if await self._must_shred_status(task):
            await bus.shred(Removal(statuses=[key_of(task)]))
        await bus.put_status(latest)

    async def _must_shred_status(self, task: str) -> bool:
        """This opens no status, since one whose blobs are gone cannot be read."""
        sealed = await self._bus.get_status(key_of(task))
        if sealed is None:
            return False
        try:
            self._signed.signed_by(ROUTER, "status", sealed)
        except CallboardError:
            return True  # It may be a tombstone, whose version the new one would not exceed.
        return self._bus.keeps_replaced_statuses and not tombstones.is_tombstone(sealed)

    async def _remove(self, stones: Sequence[Status], idle_before: float) -> None:
        bus, tasks = self._bus, {stone.task for stone in stones}
        waiting = await copies.left_waiting(bus, self.actors, self._stalled)
        theirs = [(m.actor, m.position) for m in waiting if m.summary.is_about(tasks)]
        await bus.shred(Removal(messages=theirs))
        waiting = [m for m in waiting if not m.summary.is_about(tasks)]
        sessions = defaultdict(list)
        for stone in stones:
            if stone.session is not None:
                sessions[stone.session, stone.tenant].append(stone.task)
        for (session, tenant), own in sessions.items():
            eraser, blobs = SessionEraser(self._signed, session, tenant), set[str]()
            for task in own:
                blobs.update((await read_record(self._signed, task)).blobs)
            others = [m.sealed for m in waiting if m.summary.task == eraser.task]
            await eraser.erase(own, blobs, others, idle_before)
        for some in _chunks(sorted(tasks), AT_ONCE):
            await all_of(*map(self._shred_record, some))
        await self.forget(Forget(tuple(sorted(tasks))))
        actors = sorted({*self.actors, *self._stalled})
        await copies.shred_dead_letters(bus, actors, lambda each: copies.mentions(each, tasks))

    async def _shred_record(self, task: str) -> None:
        record = await read_record(self._signed, task)
        await kept_results.forget(self._signed, task, kept_results.agents_in(record))
        *logs, own = tombstones.logs_of(record)
        await self._bus.shred(Removal(signals=[f"text.{key_of(task)}"], logs=logs))
        await self._bus.shred(Removal(topics=[key_of(task)], logs=[own]))

    async def _date(self, stone: Status) -> None:
        dated = replace(stone, session=None, erased_at=self._bus.now())
        await self._bus.put_status(self._signed.latest(dated, tombstones.ERASED_VERSION, {}))

    def _sealed(self, stone: Status) -> bytes:
        return self._signed.seal(ROUTER, "status", stone, {})

    def _message(self, agent: str, whose: Forget) -> AgentMessage:
        task, now = routing.ERASURE_TASK, self._bus.now()
        return own_message(task, TASK, whose, now, to=agent, id=digest(agent, whose, now))


def _chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
