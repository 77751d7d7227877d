"""The Bus interface as JetStream requests."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from itertools import count
from typing import Self

from nats import errors
from nats.aio.msg import Msg

from callboard.bus.base import (
    Bus,
    BusError,
    ConflictError,
    Delivery,
    Depth,
    Latest,
    Outgoing,
    Record,
    Removal,
)
from callboard.bus.concurrency import Supervisor
from callboard.bus.nats.lanes import LEASE_SECONDS, Lane
from callboard.bus.nats.layout import Layout
from callboard.bus.nats.link import REQUEST_SECONDS, Link
from callboard.bus.nats.permissions import API_PREFIX
from callboard.bus.nats.streams import Statuses, Streams
from callboard.bus.watchers import Watchers

CHUNK_BYTES = 512 * 1024
RENEWALS_PER_POLL = 4
UNUSED_POSITION = 2**53


class NatsBus(Bus):
    spans_machines = True
    keeps_replaced_statuses = True

    def __init__(self, link: Link, team: str) -> None:
        self._link = link
        self.has_exported_permissions = link.api_prefix == API_PREFIX
        self._layout = Layout(team)
        self._lanes: dict[tuple[str, str], Lane] = {}
        self._held: set[Delivery] = set()
        self._watchers = Watchers()
        self._reading_blob = asyncio.Lock()
        self._streams = Streams(link, self._layout)
        self._statuses = Statuses(self._streams)
        self._tasks = Supervisor()
        self._tasks.spawn(self._maintain())

    @classmethod
    async def open(
        cls, address: str, team: str, name: str, *, patient: bool, env: Mapping[str, str]
    ) -> Self:
        link = Link(address, patient=patient, env=env)
        await link.connect(name)
        return cls(link, team)

    @property
    def full(self) -> BusError | None:
        return self._link.full

    async def close(self) -> None:
        await self._tasks.stop()
        for lane in self._lanes.values():
            await lane.stop()
        for delivery in list(self._held):
            await self.postpone(delivery, 0)
        await self._link.close()

    async def send(self, message: Outgoing) -> None:
        await self._streams.publish(
            f"inbox.{message.actor}.{message.lane}.{message.sender}", message.data
        )

    async def receive(self, actor: str, lane: str, limit: int) -> list[Delivery]:
        return await self._lane(actor, lane).receive(limit)

    async def ack(self, delivery: Delivery) -> None:
        self.drop(delivery)
        # In a restored inbox, the same position may hold another message.
        if await self._is_ready(f"inbox.{delivery.actor}"):
            await self._link.publish(delivery.handle, b"+ACK")

    async def postpone(self, delivery: Delivery, seconds: float) -> None:
        self.drop(delivery)
        await self._link.publish(delivery.handle, b'-NAK {"delay":%d}' % max(seconds * 10**9, 1))

    def drop(self, delivery: Delivery) -> None:
        self._held.discard(delivery)

    def leased(self) -> list[Delivery]:
        return list(self._held.copy())

    async def renew(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            await self._link.publish(delivery.handle, b"+WPI")

    async def reopen(self) -> Bus:
        return NatsBus(await self._link.reopen(), self._layout.team)

    async def peek(self, actor: str, lane: str, limit: int) -> list[bytes]:
        found = await self._streams.scan(f"inbox.{actor}.{lane}.*", 0, limit)
        return [stored.record.data for stored in found]

    async def queued(self, actor: str, lane: str, limit: int = 2**62) -> list[Record]:
        return await self.read(f"inbox.{actor}.{lane}.*", 0, limit)

    async def has_earlier(self, delivery: Delivery, lane: str, topic: str) -> bool:
        # An actor's permissions cover its lanes' counters, not their messages. All its lanes
        # are in one stream, so their sequence numbers are comparable.
        info = await self._lane(delivery.actor, lane).info()
        unhandled = info["num_pending"] + info["num_ack_pending"]
        return bool(unhandled and info["ack_floor"]["stream_seq"] < delivery.sequence)

    async def depth(self, actor: str, lane: str) -> Depth:
        info = await self._lane(actor, lane).info()
        return Depth(info["num_pending"], info["num_ack_pending"])

    async def append(self, subject: str, after: int | None, data: bytes) -> int:
        return await self._streams.publish(subject, data, after)

    async def read(self, subject: str, after: int = 0, limit: int = 2**62) -> list[Record]:
        return [stored.record for stored in await self._streams.scan(subject, after, limit)]

    async def topics_with_log(self, prefix: str, suffix: str) -> list[str]:
        subjects = await self._streams.subjects(f"{prefix}.*.{suffix}")
        return [subject.split(".")[-2] for subject in subjects]

    async def read_last(self, subject: str) -> Record | None:
        stored = await self._streams.last(subject)
        return stored.record if stored else None

    @asynccontextmanager
    async def follow(self, subject: str) -> AsyncIterator[asyncio.Event]:
        async with (
            self._watchers.follow(subject) as changed,
            self._subscribed(f"changed.{subject}", lambda _: changed.set()),
        ):
            yield changed

    async def put_status(self, status: Latest) -> None:
        await self._statuses.put(status)

    async def get_status(self, topic: str) -> bytes | None:
        last = await self.read_last(f"status.{topic}")
        return last.data if last else None

    async def list_status(
        self, labels: Sequence[str], limit: int, before: int | None = None, after: int = 0
    ) -> list[Record]:
        return await self._statuses.list(labels, limit, before, after)

    async def statuses_after(self, labels: Sequence[str], after: int, limit: int) -> list[Record]:
        return await self._statuses.after(labels, after, limit)

    async def status_at(self, position: int) -> bytes | None:
        stored = await self._streams.at("status.*", position)
        return stored.record.data if stored else None

    async def put_blob(self, topic: str, name: str, data: bytes) -> None:
        if await self._streams.last(f"blob.{topic}.{name}.size"):
            return
        for index, start in enumerate(range(0, len(data), CHUNK_BYTES)):
            chunk = data[start : start + CHUNK_BYTES]
            # A chunk is never replaced, since the old copy could no longer be shredded.
            with suppress(ConflictError):
                await self._streams.publish(f"blob.{topic}.{name}.{index}", chunk, 0)
        # The size is written last, so its presence proves that the blob is complete.
        await self._streams.publish(f"blob.{topic}.{name}.size", b"%d" % len(data))

    async def get_blob(self, topic: str, name: str) -> bytes | None:
        size = await self.read_last(f"blob.{topic}.{name}.size")
        if size is None:
            return None
        indexes = range(-(-int(size.data) // CHUNK_BYTES))
        # One large blob at a time, or many readers would each hold most of a copy.
        async with self._reading_blob if len(indexes) > 1 else nullcontext():
            chunks = [await self.read_last(f"blob.{topic}.{name}.{index}") for index in indexes]
        return b"".join(chunk.data for chunk in chunks if chunk)

    async def erase(self, topic: str, subjects: Sequence[str]) -> None:
        for subject in (f"blob.{topic}.>", *subjects):
            await self._streams.remove(subject)

    async def shred(self, removal: Removal) -> None:
        streams = self._streams
        for actor, position in removal.messages:
            await streams.shred(f"inbox.{actor}", position)
        subjects = [f"signal.{prefix}.>" for prefix in removal.signals]
        subjects += [f"blob.{topic}.>" for topic in removal.topics]
        for topic, name in removal.blobs:
            # The size goes first, or a blob that lacks some chunks would pass for complete.
            subjects += [f"blob.{topic}.{name}.size", f"blob.{topic}.{name}.*"]
        for subject in subjects:
            await streams.shred_all(subject)
        for subject, position in removal.records:
            await streams.shred(subject, position)
        for subject in removal.logs:
            await streams.shred_all(subject)
        for topic in removal.statuses:
            await self._statuses.shred(topic)

    async def scrub(self) -> None:
        """The server has overwritten each message in place."""

    async def check_shredding(self) -> None:
        await self._streams.shred("status.*", UNUSED_POSITION)

    async def signal(self, subject: str, data: bytes, ttl_seconds: float) -> None:
        await self._is_ready(f"signal.{subject}")
        await self._link.publish(self._layout.subject(f"signal.{subject}"), data)

    @asynccontextmanager
    async def listen(self, prefix: str, on_signal: Callable[[bytes], None]) -> AsyncIterator[None]:
        async with self._subscribed(f"signal.{prefix}.>", on_signal):
            for stored in await self._streams.scan(f"signal.{prefix}.>", 0):
                on_signal(stored.record.data)
            yield

    async def _is_ready(self, subject: str) -> bool:
        """Check the subject's stream if need be, without waiting out an outage or a full store."""
        stream, catalog = self._layout.stream(subject), self._link.catalog
        if stream["name"] not in catalog.checked and self._link.client.is_connected:
            try:
                async with asyncio.timeout(2 * REQUEST_SECONDS):
                    await catalog.ensure(stream)
            except TimeoutError:
                pass
            except BusError as error:
                if error.code != "store_full":
                    raise
        return stream["name"] in catalog.checked

    def _lane(self, actor: str, lane: str) -> Lane:
        if (actor, lane) not in self._lanes:
            self._lanes[actor, lane] = Lane(self._link, self._layout, actor, lane, self._held)
        return self._lanes[actor, lane]

    @asynccontextmanager
    async def _subscribed(
        self, subject: str, on_signal: Callable[[bytes], None]
    ) -> AsyncIterator[None]:
        async def on_message(message: Msg) -> None:
            on_signal(message.data)

        client = self._link.client
        subscription = await client.subscribe(self._layout.subject(subject), cb=on_message)
        try:
            yield
        finally:
            with suppress(errors.Error):
                await subscription.unsubscribe()

    async def _maintain(self) -> None:
        """Renew the leases, and wake the followers from time to time."""
        reconnects = 0
        for renewal in count(1):
            await asyncio.sleep(LEASE_SECONDS / 4)
            for delivery in list(self._held):
                if delivery in self._held:
                    await self._link.publish(delivery.handle, b"+WPI")
            # A change notice can be lost, so followers also poll. Each poll costs a request.
            before, reconnects = reconnects, self._link.client.stats["reconnects"]
            if reconnects != before or renewal % RENEWALS_PER_POLL == 0:
                self._watchers.wake(*self._watchers.followers)
