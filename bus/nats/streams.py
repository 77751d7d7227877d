"""Writes and reads streams by the bus's own subjects, and keeps each topic's latest status."""

import asyncio
import re
from base64 import b64decode
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import NamedTuple

from cachetools import TTLCache

from callboard.bus.base import ConflictError, Latest, Record, is_flagged
from callboard.bus.concurrency import all_of
from callboard.bus.nats.layout import Layout
from callboard.bus.nats.link import Link
from callboard.bus.nats.replies import Reply, error_code, refusal

NO_MESSAGE, WRONG_SEQUENCE, WRITE_IN_FLIGHT = 10037, 10071, 10164
READERS = 16
MIN_RANGE = 16
CACHED_STATUSES = 10_000
CACHED_SECONDS = 600
"""Less than a tombstone lasts. After that the id may be used again, and its versions start anew."""


class Stored(NamedTuple):
    record: Record
    subject: str
    headers: str

    def header(self, name: str) -> str:
        found = re.search(rf"\r\n{name}: *([^\r]*)", self.headers)
        return found[1] if found else ""


class Streams:
    def __init__(self, link: Link, layout: Layout) -> None:
        self._link = link
        self._layout = layout

    async def publish(
        self,
        subject: str,
        data: bytes,
        after: int | None = None,
        headers: dict[str, str] | None = None,
    ) -> int:
        # No Nats-Msg-Id: with one, the loser of a race gets "duplicate", which looks like success.
        if after is not None:
            headers = {**(headers or {}), "Nats-Expected-Last-Subject-Sequence": str(after)}
        full, stream, unsure = self._layout.subject(subject), self._layout.stream(subject), False
        catalog, name = self._link.catalog, stream["name"]
        while True:
            highest = catalog.highest[name]
            reply, retried = await self._link.request(full, data, headers, stream)
            unsure |= retried
            code = error_code(reply)
            if not code:
                if reply["seq"] <= highest:
                    await self._link.check_again(stream)
                catalog.saw(name, reply["seq"])
                return int(reply["seq"])
            if after is None or code not in (WRONG_SEQUENCE, WRITE_IN_FLIGHT):
                raise refusal(reply)
            last = re.search(r"sequence: (\d+)", reply["error"].get("description", ""))
            if last and int(last[1]) < after:  # The log has been erased, or restored.
                await self._link.check_again(stream)
                raise ConflictError(subject)
            if code == WRONG_SEQUENCE and not unsure:
                raise ConflictError(subject)
            # The conflicting write may be an earlier try of ours, so compare the stored bytes.
            if winner := await self.scan(subject, after, 1):
                if unsure and winner[0].record.data == data:
                    return winner[0].record.position
                raise ConflictError(subject)
            if after and not await self.last(subject):
                raise ConflictError(subject)  # The log has been erased.
            await asyncio.sleep(0.005)

    async def _get(self, subject: str, request: Reply) -> Stored | None:
        """Get one message from the stream's leader, since a direct get could be stale."""
        stream = self._layout.stream(subject)
        reply = await self._link.api(f"STREAM.MSG.GET.{stream['name']}", request, stream)
        if error_code(reply) == NO_MESSAGE:
            return None
        if error_code(reply):
            raise refusal(reply)
        message = reply["message"]
        if not subject.startswith("signal."):  # A restart empties a stream in memory.
            self._link.catalog.saw(stream["name"], message["seq"])
        record = Record(message["seq"], b64decode(message.get("data") or ""))
        headers = b64decode(message.get("hdrs") or "").decode(errors="replace")
        return Stored(record, message["subject"], headers)

    async def last(self, subject: str) -> Stored | None:
        return await self._get(subject, {"last_by_subj": self._layout.subject(subject)})

    async def at(self, subject: str, position: int) -> Stored | None:
        """Return the message at this position of the subject's stream."""
        return await self._get(subject, {"seq": position})

    async def scan(
        self, subject: str, after: int, limit: int = 2**62, until: int = 2**62
    ) -> list[Stored]:
        found: list[Stored] = []
        while len(found) < limit and after < until:
            request = {"seq": after + 1, "next_by_subj": self._layout.subject(subject)}
            stored = await self._get(subject, request)
            if stored is None or stored.record.position > until:
                break
            found.append(stored)
            after = stored.record.position
        return found

    async def forwards(self, subject: str, after: int) -> AsyncGenerator[list[Stored], None]:
        """Yield batches, oldest first. The first is one message, which is often all there is."""
        while found := await self.scan(subject, after, 1):
            yield found
            # Stop at what is stored now, or one reader could pass a position before it is written.
            after, last = found[0].record.position, (await self._state(subject))["last_seq"]
            end = min(after + MIN_RANGE * READERS, last)
            ranges = [(n, min(n + MIN_RANGE, end)) for n in range(after, end, MIN_RANGE)]
            batches = await all_of(*(self.scan(subject, n, until=top) for n, top in ranges))
            yield [stored for batch in batches for stored in batch]
            after = max(after, end)

    async def subjects(self, pattern: str) -> list[str]:
        """Return the subjects that match and have a message. The server pages them."""
        found: list[str] = []
        request = {"subjects_filter": self._layout.subject(pattern)}
        while page := (await self._state(pattern, **request, offset=len(found))).get("subjects"):
            found += page
        return found

    async def _state(self, subject: str, **request: object) -> Reply:
        stream = self._layout.stream(subject)
        reply = await self._link.api(f"STREAM.INFO.{stream['name']}", request, stream)
        if error_code(reply):
            raise refusal(reply)
        return dict(reply["state"])

    async def backwards(
        self, subject: str, before: int | None, after: int
    ) -> AsyncGenerator[list[Stored], None]:
        """Yield batches, newest first. JetStream reads only forwards, so each is reversed."""
        state = await self._state(subject)
        end = state["last_seq"] if before is None else min(state["last_seq"], before - 1)
        width = MIN_RANGE
        while state["messages"] and end >= max(state["first_seq"], after + 1):
            tops = range(end, max(end - width * READERS, after), -width)
            batches = await all_of(
                *(self.scan(subject, max(top - width, after), until=top) for top in tops)
            )
            found = [stored for batch in batches for stored in reversed(batch)]
            yield found
            end -= width * READERS
            # Replaced and removed messages leave gaps, so widen the range while it is sparse.
            width = width * 2 if len(found) < READERS * 4 else max(width // 2, MIN_RANGE)

    async def remove(self, subject: str) -> None:
        stream = self._layout.stream(subject)
        request = {"filter": self._layout.subject(subject)}
        reply = await self._link.api(f"STREAM.PURGE.{stream['name']}", request, stream)
        if error_code(reply):
            raise refusal(reply)

    async def shred(self, subject: str, position: int) -> None:
        """Delete one message of the subject's stream. Unlike a purge, this overwrites its bytes."""
        stream = self._layout.stream(subject)
        reply = await self._link.api(
            f"STREAM.MSG.DELETE.{stream['name']}", {"seq": position}, stream
        )
        # The codes for a message that is gone differ between servers, and cover other faults too.
        if error_code(reply) and await self._get(subject, {"seq": position}):
            raise refusal(reply)

    async def shred_all(self, subject: str) -> None:
        """Shred what the subject holds now, and nothing that is written meanwhile."""
        if last := await self.last(subject):
            after, until = 0, last.record.position
            while found := await self.scan(subject, after, 1, until):
                await self.shred(subject, after := found[0].record.position)


class _StatusHead(NamedTuple):
    position: int = 0
    version: int = 0
    label: str = ""


def _head_of(stored: Stored | None) -> _StatusHead:
    if stored is None:
        return _StatusHead()
    return _StatusHead(
        stored.record.position, int(stored.header("Version")), stored.header("Label")
    )


class Statuses:
    """The latest status of each topic, and an index of those that are flagged.

    A flag names one version. It is written before that status and removed after the next. So a
    crash can leave an extra flag, which listings skip, but never a missing one.
    """

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._last_seen: TTLCache[str, _StatusHead] = TTLCache(CACHED_STATUSES, CACHED_SECONDS)

    async def put(self, status: Latest) -> None:
        streams, subject = self._streams, f"status.{status.topic}"
        headers = {"Version": str(status.version), "Label": status.label}
        if is_flagged(status.label):
            await streams.publish(f"flagged.{status.topic}.{status.version}", b"")
        current = self._last_seen.pop(subject, _StatusHead())
        replaced = _StatusHead(0, status.version, status.label)
        while current.version < status.version:
            try:
                position = await streams.publish(subject, status.data, current.position, headers)
                replaced, current = current, _StatusHead(position, status.version, status.label)
            except ConflictError:
                current = _head_of(await streams.last(subject))
        self._last_seen[subject] = current
        if is_flagged(replaced.label) and replaced.version != current.version:
            await streams.remove(f"flagged.{status.topic}.{replaced.version}")

    async def after(self, labels: Sequence[str], after: int, limit: int) -> list[Record]:
        found = []
        async with aclosing(self._streams.forwards("status.*", after)) as batches:
            async for batch in batches:
                found += [each.record for each in batch if each.header("Label") in labels]
                if len(found) >= limit:
                    break
        return found[:limit]

    async def shred(self, topic: str) -> None:
        await self._streams.shred_all(f"status.{topic}")
        self._last_seen.pop(f"status.{topic}", None)

    async def list(
        self, labels: Sequence[str], limit: int, before: int | None, after: int
    ) -> list[Record]:
        indexed = all(map(is_flagged, labels))
        batches = self._streams.backwards("flagged.>" if indexed else "status.*", before, after)
        found = []
        async with aclosing(batches):
            async for batch in batches:
                statuses = await all_of(*map(self._flagged, batch)) if indexed else batch
                found += [s.record for s in statuses if s and s.header("Label") in labels]
                if len(found) >= limit:
                    break
        return found[:limit]

    async def _flagged(self, flag: Stored) -> Stored | None:
        """Return the flag's status at the flag's position, or None if it has been replaced."""
        *_, topic, version = flag.subject.split(".")
        status = await self._streams.last(f"status.{topic}")
        if status is None or status.header("Version") != version:
            return None
        return status._replace(record=Record(flag.record.position, status.record.data))
