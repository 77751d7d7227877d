"""The bus in memory, on the event loop's clock. With a seed, it misbehaves as a real one can."""

import asyncio
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from callboard.bus.base import (
    Bus,
    ConflictError,
    Delivery,
    Depth,
    Latest,
    Outgoing,
    Record,
    Removal,
)
from callboard.bus.concurrency import Supervisor, as_chore, wait_until_set
from callboard.bus.watchers import Watchers

EPOCH = 1_800_000_000.0
LEASE_SECONDS = 6.0
EARLY_SECONDS = 0.001
"""How long before a commit is stored its early messages arrive."""


@dataclass(frozen=True)
class Faults:
    """The probability of each fault, per operation that it can affect."""

    delay: float = 0
    duplicate: float = 0
    reorder: float = 0
    lost_ack: float = 0
    lost_signal: float = 0
    early_redelivery: float = 0
    crash: float = 0
    pause: float = 0


@dataclass(eq=False)
class _Queued:
    sequence: int
    topic: str
    data: bytes
    due: float = 0
    count: int = 0


class Broker(Watchers):
    """The simulated server. It outlives the simulated processes."""

    def __init__(self, seed: int = 0, faults: Faults | None = None) -> None:
        super().__init__()
        self.epoch = EPOCH
        """The date at which the loop's clock shows zero."""
        self.random = random.Random(seed)
        self.faults = faults or Faults()
        self.inboxes: dict[tuple[str, str], dict[int, _Queued]] = defaultdict(dict)
        self.logs: dict[str, list[Record]] = defaultdict(list)
        self.statuses: dict[str, tuple[int, Latest]] = {}
        self.blobs: dict[tuple[str, str], bytes] = {}
        self.signals: dict[str, tuple[float, bytes]] = {}
        self.positions = itertools.count(1)
        self.delivers_early = False
        """Whether, as on SQLite, a receiver in the sender's process gets a message first, and a
        commit can hold several turns."""
        self.shared_commits = 0
        self.early_fates: Counter[str] = Counter()

    def strikes(self, chance: float) -> bool:
        return chance > 0 and self.random.random() < chance


class SimulatedBus(Bus):
    """One process's connection. With `on_crash` set, faults can kill or pause that process."""

    def __init__(self, broker: Broker, on_crash: Callable[[], object] | None = None) -> None:
        self.broker = broker
        self.dead = False
        self.clock_error_seconds = 0.0
        """Change it to make this process's wall clock jump."""
        self.commits_several = broker.delivers_early
        self._on_crash = on_crash
        self._loop = asyncio.get_running_loop()
        self._paused_until = 0.0
        self._held: dict[Delivery, _Queued] = {}
        self._idle: dict[tuple[str, str], list[Delivery]] = {}
        """For each lane whose receiver is waiting, where to put an early delivery."""
        self._unstored: dict[Delivery, asyncio.Event] = {}
        """For each early delivery, an event that is set once it is stored or withdrawn."""
        self._tasks = Supervisor()
        with as_chore():
            self._tasks.spawn(self._renew())

    def now(self) -> float:
        return self.monotonic() + self.clock_error_seconds

    def monotonic(self) -> float:
        return self.broker.epoch + self._loop.time()

    def kill(self) -> None:
        """Simulate a crash: no later operation of this process reaches the broker."""
        if not self.dead:
            self.dead = True
            self._tasks.cancel()
            if self._on_crash:
                self._on_crash()

    def pause(self, seconds: float) -> None:
        self._paused_until = self.monotonic() + seconds

    async def breathe(self) -> None:
        """A point at which the process can be slow, stop for a while, or die."""
        broker, faults = self.broker, self.broker.faults
        if self._on_crash and not self.dead:
            if broker.strikes(faults.crash):
                self.kill()
            elif broker.strikes(faults.pause):
                self.pause(broker.random.uniform(1, 4 * LEASE_SECONDS))
        if not self.dead:
            await asyncio.sleep(broker.random.random() / 20 if broker.strikes(faults.delay) else 0)
        while not self.dead and self.monotonic() < self._paused_until:
            await asyncio.sleep(self._paused_until - self.monotonic() + 0.001)
        if self.dead:
            raise asyncio.CancelledError

    async def close(self) -> None:
        self._tasks.cancel()
        if not self.dead:
            for delivery in list(self._held):
                await self.postpone(delivery, 0)

    async def send(self, message: Outgoing) -> None:
        broker, lane = self.broker, (message.actor, message.lane)
        await self.breathe()
        for copy in range(1 + broker.strikes(broker.faults.duplicate)):
            queued = _Queued(next(broker.positions), message.topic, message.data)
            if copy or broker.strikes(broker.faults.reorder):
                queued.due = self.monotonic() + broker.random.random() * (10 if copy else 0.5)
            broker.inboxes[lane][queued.sequence] = queued
        broker.wake(lane)
        await self.breathe()

    async def receive(self, actor: str, lane: str, limit: int) -> list[Delivery]:
        inbox = self.broker.inboxes[actor, lane]
        async with self.broker.follow((actor, lane)) as changed:
            while True:
                await self.breathe()
                changed.clear()
                now = self.monotonic()
                if ready := [queued for queued in inbox.values() if queued.due <= now][:limit]:
                    return [self._lease(actor, lane, queued) for queued in ready]
                soonest = min((queued.due for queued in inbox.values()), default=None)
                early = self._idle[actor, lane] = list[Delivery]()
                try:
                    await wait_until_set(changed, soonest and soonest - now + 0.001)
                finally:
                    self._idle.pop((actor, lane), None)
                if early:
                    return early

    def _lease(self, actor: str, lane: str, queued: _Queued) -> Delivery:
        queued.count += 1
        early = self.broker.strikes(self.broker.faults.early_redelivery)
        queued.due = self.monotonic() + (self.broker.random.random() if early else LEASE_SECONDS)
        delivery = Delivery(actor, lane, queued.sequence, queued.count, queued.data)
        self._held[delivery] = queued
        return delivery

    async def ack(self, delivery: Delivery) -> None:
        await self.breathe()
        self.drop(delivery)
        if not self.broker.strikes(self.broker.faults.lost_ack):
            self.broker.inboxes[delivery.actor, delivery.lane].pop(delivery.sequence, None)

    async def postpone(self, delivery: Delivery, seconds: float) -> None:
        await self.breathe()
        if queued := self._held.pop(delivery, None):
            queued.due = self.monotonic() + seconds
            self.broker.wake((delivery.actor, delivery.lane))

    def drop(self, delivery: Delivery) -> None:
        self._held.pop(delivery, None)

    def leased(self) -> list[Delivery]:
        return list(self._held)

    async def renew(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            queued = self.broker.inboxes[delivery.actor, delivery.lane].get(delivery.sequence)
            if queued and queued.count == delivery.count:
                queued.due = self.monotonic() + LEASE_SECONDS

    async def reopen(self) -> Bus:
        return SimulatedBus(self.broker)

    async def peek(self, actor: str, lane: str, limit: int) -> list[bytes]:
        return [queued.data for queued in self.broker.inboxes[actor, lane].values()][:limit]

    async def queued(self, actor: str, lane: str, limit: int = 2**62) -> list[Record]:
        inbox = self.broker.inboxes[actor, lane]
        return [Record(at, queued.data) for at, queued in inbox.items()][:limit]

    async def has_earlier(self, delivery: Delivery, lane: str, topic: str) -> bool:
        inbox = self.broker.inboxes[delivery.actor, lane].values()
        return any(each.topic == topic and each.sequence < delivery.sequence for each in inbox)

    async def depth(self, actor: str, lane: str) -> Depth:
        inbox = self.broker.inboxes[actor, lane]
        ready = sum(queued.due <= self.monotonic() for queued in inbox.values())
        return Depth(ready, len(inbox) - ready)

    async def append(self, subject: str, after: int | None, data: bytes) -> int:
        return await self._append(subject, after, data)

    async def _append(self, subject: str, after: int | None, *records: bytes) -> int:
        await self.breathe()
        log = self.broker.logs[subject]
        if after is not None and after != (log[-1].position if log else 0):
            raise ConflictError(subject)
        log += [Record(next(self.broker.positions), data) for data in records]
        position = log[-1].position
        self.broker.wake(subject)
        await self.breathe()
        return position

    async def commit(
        self,
        subject: str,
        after: int,
        data: bytes,
        messages: Sequence[Outgoing] = (),
        status: Latest | None = None,
        ack: Delivery | None = None,
        cause: Delivery | None = None,
        more: Sequence[tuple[bytes, Delivery]] = (),
    ) -> int:
        if not self.broker.delivers_early:
            return await super().commit(subject, after, data, messages, status, ack, cause)
        async with self._delivering_early(messages) as others:
            for each in filter(None, (cause, *(delivery for _, delivery in more))):
                if each in self._unstored:
                    await self._unstored[each].wait()
                if each.is_withdrawn:
                    raise ConflictError(subject)
            position = await self._append(subject, after, data, *(record for record, _ in more))
        self.broker.shared_commits += bool(more)
        await self.announce(others, status, ack)
        for _, delivery in more:
            await self.ack(delivery)
        return position

    @asynccontextmanager
    async def _delivering_early(
        self, messages: Sequence[Outgoing]
    ) -> AsyncIterator[list[Outgoing]]:
        """Deliver what can go early, and yield the rest. Store it only if the block succeeds."""
        broker, ended = self.broker, asyncio.Event()
        early: dict[Delivery, _Queued] = {}
        others = []
        for message in messages:
            if message.may_be_early and (lane := (message.actor, message.lane)) in self._idle:
                queued = _Queued(next(broker.positions), message.topic, message.data)
                self._idle.pop(lane).append(delivery := self._lease(*lane, queued))
                early[delivery], self._unstored[delivery] = queued, ended
                broker.wake(lane)
            else:
                others.append(message)
        is_stored = False
        try:
            await asyncio.sleep(EARLY_SECONDS if early else 0)
            yield others
            is_stored = True
        finally:
            ended.set()
            for delivery, queued in early.items():
                del self._unstored[delivery]
                broker.early_fates["stored" if is_stored else "withdrawn"] += 1
                if is_stored:
                    broker.inboxes[delivery.actor, delivery.lane][queued.sequence] = queued
                    broker.wake((delivery.actor, delivery.lane))
                else:
                    delivery.is_withdrawn = True
                    self.drop(delivery)

    async def read(self, subject: str, after: int = 0, limit: int = 2**62) -> list[Record]:
        await self.breathe()
        records = [r for r in self.broker.logs.get(subject, ()) if r.position > after]
        await self.breathe()
        return records[:limit]

    async def topics_with_log(self, prefix: str, suffix: str) -> list[str]:
        await self.breathe()
        parts = [subject.rsplit(".", 2) for subject, log in self.broker.logs.items() if log]
        return [each[1] for each in parts if each[::2] == [prefix, suffix]]

    async def read_last(self, subject: str) -> Record | None:
        return next(reversed(await self.read(subject)), None)

    def follow(self, subject: str) -> AbstractAsyncContextManager[asyncio.Event]:
        return self.broker.follow(subject)

    async def put_status(self, status: Latest) -> None:
        await self.breathe()
        stored = self.broker.statuses.get(status.topic)
        if stored is None or stored[1].version < status.version:
            self.broker.statuses[status.topic] = (next(self.broker.positions), status)
            self.broker.wake(f"status.{status.topic}")
        await self.breathe()

    async def get_status(self, topic: str) -> bytes | None:
        await self.breathe()
        stored = self.broker.statuses.get(topic)
        return stored[1].data if stored else None

    async def list_status(
        self, labels: Sequence[str], limit: int, before: int | None = None, after: int = 0
    ) -> list[Record]:
        return [
            Record(position, status.data)
            for position, status in sorted(self.broker.statuses.values(), reverse=True)
            if status.label in labels and position > after and (before is None or position < before)
        ][:limit]

    async def statuses_after(self, labels: Sequence[str], after: int, limit: int) -> list[Record]:
        return (await self.list_status(labels, 2**62, after=after))[::-1][:limit]

    async def status_at(self, position: int) -> bytes | None:
        return next((s.data for at, s in self.broker.statuses.values() if at == position), None)

    async def put_blob(self, topic: str, name: str, data: bytes) -> None:
        await self.breathe()
        self.broker.blobs[topic, name] = data

    async def get_blob(self, topic: str, name: str) -> bytes | None:
        await self.breathe()
        return self.broker.blobs.get((topic, name))

    async def erase(self, topic: str, subjects: Sequence[str]) -> None:
        for key in [key for key in self.broker.blobs if key[0] == topic]:
            del self.broker.blobs[key]
        for subject in subjects:
            self.broker.logs.pop(subject, None)

    async def shred(self, removal: Removal) -> None:
        """One thing at a time, so that a crash can leave it half done, as on NATS."""
        broker, prefixes = self.broker, tuple(f"{prefix}." for prefix in removal.signals)
        inboxes, blobs = broker.inboxes.items(), broker.blobs
        held: list[tuple[dict[Any, Any], object]] = [
            *((box, at) for to, at in removal.messages for key, box in inboxes if key[0] == to),
            *((broker.signals, key) for key in broker.signals if key.startswith(prefixes)),
            *((blobs, key) for key in blobs if key[0] in removal.topics or key in removal.blobs),
        ]
        for table, key in held:
            await self.breathe()
            table.pop(key, None)
        whole = [(log, r.position) for log in removal.logs for r in broker.logs.get(log, ())]
        for subject, position in (*removal.records, *whole):
            await self.breathe()
            if left := [r for r in broker.logs.pop(subject, ()) if r.position != position]:
                broker.logs[subject] = left
        for topic in removal.statuses:
            await self.breathe()
            broker.statuses.pop(topic, None)

    async def scrub(self) -> None:
        await self.breathe()

    async def check_shredding(self) -> None:
        """Every connection may."""

    async def signal(self, subject: str, data: bytes, ttl_seconds: float) -> None:
        broker = self.broker
        await self.breathe()
        broker.signals[subject] = (self.monotonic() + ttl_seconds, data)
        for on_signal in broker.listeners(subject):
            if not broker.strikes(broker.faults.lost_signal):
                on_signal(data)

    @asynccontextmanager
    async def listen(self, prefix: str, on_signal: Callable[[bytes], None]) -> AsyncIterator[None]:
        for subject, (expires, data) in self.broker.signals.items():
            if subject.startswith(f"{prefix}.") and expires > self.monotonic():
                on_signal(data)
        with self.broker.listen(prefix, on_signal):
            yield

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            if self.monotonic() >= self._paused_until:
                await self.renew(self.leased())
