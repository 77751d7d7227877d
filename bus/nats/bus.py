"""The bus's verbs as JetStream requests."""

import asyncio
import re
from base64 import b64decode
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, Self

from nats import errors
from nats.aio.msg import Msg

from callboard.bus.base import Bus, ConflictError, Delivery, Depth, Latest, Outgoing, Record
from callboard.bus.nats.lanes import LEASE_SECONDS, Lane
from callboard.bus.nats.layout import Layout
from callboard.bus.nats.link import REQUEST_SECONDS, Link, Reply, error_code, refusal

CHUNK_BYTES = 512 * 1024
REMEMBERED = 10_000
NO_MESSAGE, WRONG_SEQUENCE, RIVAL_IN_FLIGHT = 10037, 10071, 10164


class _Stored(NamedTuple):
    record: Record
    headers: str

    def header(self, name: str) -> str:
        found = re.search(rf"\r\n{name}: *([^\r]*)", self.headers)
        return found[1] if found else ""


class NatsBus(Bus):
    def __init__(self, link: Link, team: str) -> None:
        self._link = link
        self._layout = Layout(team)
        self._lanes: dict[tuple[str, str], Lane] = {}
        self._held: set[Delivery] = set()
        self._followers: set[asyncio.Event] = set()
        self._status_positions: dict[str, tuple[int, int]] = {}
        self._upkeep = asyncio.create_task(self._keep_up())

    @classmethod
    async def open(
        cls, address: str, team: str, name: str, *, patient: bool, env: Mapping[str, str]
    ) -> Self:
        link = Link(address, patient=patient, env=env)
        await link.connect(name)
        return cls(link, team)

    async def close(self) -> None:
        self._upkeep.cancel()
        for lane in self._lanes.values():
            await lane.stop()
        for delivery in list(self._held):
            await self.postpone(delivery, 0)
        await self._link.close()

    async def send(self, message: Outgoing) -> None:
        await self._publish(f"inbox.{message.actor}.{message.lane}.{message.sender}", message.data)

    async def receive(self, actor: str, lane: str, limit: int) -> list[Delivery]:
        return await self._lane(actor, lane).receive(limit)

    async def ack(self, delivery: Delivery) -> None:
        self.drop(delivery)
        await self._link.tell(delivery.handle, b"+ACK")

    async def postpone(self, delivery: Delivery, seconds: float) -> None:
        self.drop(delivery)
        await self._link.tell(delivery.handle, b'-NAK {"delay":%d}' % max(seconds * 10**9, 1))

    def drop(self, delivery: Delivery) -> None:
        self._held.discard(delivery)

    async def peek(self, actor: str, lane: str, limit: int) -> list[bytes]:
        found = await self._scan(f"inbox.{actor}.{lane}.*", 0, limit)
        return [stored.record.data for stored in found]

    async def depth(self, actor: str, lane: str) -> Depth:
        info = await self._lane(actor, lane).info()
        return Depth(info["num_pending"], info["num_ack_pending"])

    async def append(self, subject: str, after: int | None, data: bytes) -> int:
        return await self._publish(subject, data, after)

    async def read(self, subject: str, after: int = 0) -> list[Record]:
        return [stored.record for stored in await self._scan(subject, after)]

    async def read_last(self, subject: str) -> Record | None:
        stored = await self._last(subject)
        return stored.record if stored else None

    @asynccontextmanager
    async def follow(self, subject: str) -> AsyncIterator[asyncio.Event]:
        changed = asyncio.Event()
        self._followers.add(changed)
        try:
            async with self._subscribed(f"changed.{subject}", lambda _: changed.set()):
                yield changed
        finally:
            self._followers.discard(changed)

    async def put_status(self, status: Latest) -> None:
        subject = f"status.{status.topic}"
        headers = {"Version": str(status.version), "Label": status.label}
        # What is remembered here is the position of a status of ours, which may be a newer one.
        after, version = self._status_positions.pop(subject, (0, 0))
        while version < status.version:
            try:
                after, version = (
                    await self._publish(subject, status.data, after, headers),
                    status.version,
                )
            except ConflictError:
                last = await self._last(subject)
                after, version = (
                    (last.record.position, int(last.header("Version"))) if last else (0, 0)
                )
        self._status_positions[subject] = after, version
        if len(self._status_positions) > REMEMBERED:
            del self._status_positions[next(iter(self._status_positions))]

    async def get_status(self, topic: str) -> bytes | None:
        last = await self.read_last(f"status.{topic}")
        return last.data if last else None

    async def list_status(
        self, labels: Sequence[str], limit: int, before: int | None = None
    ) -> list[Record]:
        """JetStream reads only forwards, so this reads ever wider stretches back from the end."""
        stream = self._layout.stream("status.*")
        state = (await self._link.api(f"STREAM.INFO.{stream['name']}", {}, stream))["state"]
        end = min(state["last_seq"], state["last_seq"] if before is None else before - 1)
        found: list[Record] = []
        while end >= max(state["first_seq"], 1) and len(found) < limit:
            starts = range(end, max(end - 32 * 16, 0), -32)
            stretches = [self._scan("status.*", max(top - 32, 0), until=top) for top in starts]
            for stretch in await asyncio.gather(*stretches):
                found += [s.record for s in reversed(stretch) if s.header("Label") in labels]
            end -= 32 * 16
        return found[:limit]

    async def put_blob(self, topic: str, name: str, data: bytes) -> None:
        if await self._last(f"blob.{topic}.{name}.size"):
            return
        for index, start in enumerate(range(0, len(data), CHUNK_BYTES)):
            await self._publish(f"blob.{topic}.{name}.{index}", data[start : start + CHUNK_BYTES])
        # The size goes last: a blob that has one is whole.
        await self._publish(f"blob.{topic}.{name}.size", b"%d" % len(data))

    async def get_blob(self, topic: str, name: str) -> bytes | None:
        size = await self.read_last(f"blob.{topic}.{name}.size")
        if size is None:
            return None
        indexes = range(-(-int(size.data) // CHUNK_BYTES))
        chunks = [await self.read_last(f"blob.{topic}.{name}.{index}") for index in indexes]
        return b"".join(chunk.data for chunk in chunks if chunk)

    async def erase(self, topic: str, subjects: Sequence[str]) -> None:
        for subject in (f"blob.{topic}.>", *subjects):
            stream = self._layout.stream(subject)
            request = {"filter": self._layout.subject(subject)}
            reply = await self._link.api(f"STREAM.PURGE.{stream['name']}", request, stream)
            if error_code(reply):
                raise refusal(reply)

    async def signal(self, subject: str, data: bytes, ttl_seconds: float) -> None:
        if self._link.client.is_connected:
            with suppress(TimeoutError):
                async with asyncio.timeout(2 * REQUEST_SECONDS):
                    await self._link.ensure(self._layout.stream(f"signal.{subject}"))
        await self._link.tell(self._layout.subject(f"signal.{subject}"), data)

    @asynccontextmanager
    async def listen(self, prefix: str, hear: Callable[[bytes], None]) -> AsyncIterator[None]:
        async with self._subscribed(f"signal.{prefix}.>", hear):
            for stored in await self._scan(f"signal.{prefix}.>", 0):
                hear(stored.record.data)
            yield

    def _lane(self, actor: str, lane: str) -> Lane:
        if (actor, lane) not in self._lanes:
            self._lanes[actor, lane] = Lane(self._link, self._layout, actor, lane, self._held)
        return self._lanes[actor, lane]

    @asynccontextmanager
    async def _subscribed(self, subject: str, hear: Callable[[bytes], None]) -> AsyncIterator[None]:
        async def on_message(message: Msg) -> None:
            hear(message.data)

        client = self._link.client
        subscription = await client.subscribe(self._layout.subject(subject), cb=on_message)
        try:
            yield
        finally:
            with suppress(errors.Error):
                await subscription.unsubscribe()

    async def _publish(
        self,
        subject: str,
        data: bytes,
        after: int | None = None,
        headers: dict[str, str] | None = None,
    ) -> int:
        # No Nats-Msg-Id: with one, the loser of a race is told "duplicate" and thinks that it won.
        if after is not None:
            headers = {**(headers or {}), "Nats-Expected-Last-Subject-Sequence": str(after)}
        full, stream, unsure = self._layout.subject(subject), self._layout.stream(subject), False
        while True:
            reply, retried = await self._link.ask(full, data, headers, stream)
            unsure |= retried
            code = error_code(reply)
            if not code:
                return int(reply["seq"])
            if after is None or code not in (WRONG_SEQUENCE, RIVAL_IN_FLIGHT):
                raise refusal(reply)
            if code == WRONG_SEQUENCE and not unsure:
                raise ConflictError(subject)
            # The rival may be an earlier try of ours. Only the stored bytes can say.
            if rival := await self._scan(subject, after, 1):
                if unsure and rival[0].record.data == data:
                    return rival[0].record.position
                raise ConflictError(subject)
            if after and not await self._last(subject):
                raise ConflictError(subject)  # The log has been erased.
            await asyncio.sleep(0.005)

    async def _get(self, subject: str, request: Reply) -> _Stored | None:
        """The stream's leader answers this. A direct get could be stale."""
        stream = self._layout.stream(subject)
        reply = await self._link.api(f"STREAM.MSG.GET.{stream['name']}", request, stream)
        if error_code(reply) == NO_MESSAGE:
            return None
        if error_code(reply):
            raise refusal(reply)
        message = reply["message"]
        record = Record(message["seq"], b64decode(message.get("data") or ""))
        return _Stored(record, b64decode(message.get("hdrs") or "").decode(errors="replace"))

    async def _last(self, subject: str) -> _Stored | None:
        return await self._get(subject, {"last_by_subj": self._layout.subject(subject)})

    async def _scan(
        self, subject: str, after: int, limit: int = 2**62, until: int = 2**62
    ) -> list[_Stored]:
        found: list[_Stored] = []
        while len(found) < limit and after < until:
            request = {"seq": after + 1, "next_by_subj": self._layout.subject(subject)}
            stored = await self._get(subject, request)
            if stored is None or stored.record.position > until:
                break
            found.append(stored)
            after = stored.record.position
        return found

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            for delivery in list(self._held):
                if delivery in self._held:
                    await self._link.tell(delivery.handle, b"+WPI")
            # Notices of change are not stored, so one can be missed.
            for changed in self._followers:
                changed.set()
