"""Writes and reads single messages of streams, by the bus's own subjects."""

import asyncio
import re
from base64 import b64decode
from collections.abc import AsyncGenerator
from typing import NamedTuple

from callboard.bus.base import ConflictError, Record
from callboard.bus.nats.layout import Layout
from callboard.bus.nats.link import Link, Reply, error_code, refusal

NO_MESSAGE, WRONG_SEQUENCE, RIVAL_IN_FLIGHT = 10037, 10071, 10164
READERS = 16
NARROWEST_STRETCH = 16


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
            if rival := await self.scan(subject, after, 1):
                if unsure and rival[0].record.data == data:
                    return rival[0].record.position
                raise ConflictError(subject)
            if after and not await self.last(subject):
                raise ConflictError(subject)  # The log has been erased.
            await asyncio.sleep(0.005)

    async def _get(self, subject: str, request: Reply) -> Stored | None:
        """The stream's leader answers this. A direct get could be stale."""
        stream = self._layout.stream(subject)
        reply = await self._link.api(f"STREAM.MSG.GET.{stream['name']}", request, stream)
        if error_code(reply) == NO_MESSAGE:
            return None
        if error_code(reply):
            raise refusal(reply)
        message = reply["message"]
        record = Record(message["seq"], b64decode(message.get("data") or ""))
        headers = b64decode(message.get("hdrs") or "").decode(errors="replace")
        return Stored(record, message["subject"], headers)

    async def last(self, subject: str) -> Stored | None:
        return await self._get(subject, {"last_by_subj": self._layout.subject(subject)})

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

    async def backwards(
        self, subject: str, before: int | None
    ) -> AsyncGenerator[list[Stored], None]:
        """JetStream reads only forwards, so this reads stretches, each before the last."""
        stream = self._layout.stream(subject)
        state = (await self._link.api(f"STREAM.INFO.{stream['name']}", {}, stream))["state"]
        end = state["last_seq"] if before is None else min(state["last_seq"], before - 1)
        width = NARROWEST_STRETCH
        while state["messages"] and end >= state["first_seq"]:
            tops = range(end, max(end - width * READERS, 0), -width)
            stretches = await asyncio.gather(
                *(self.scan(subject, max(top - width, 0), until=top) for top in tops)
            )
            found = [stored for stretch in stretches for stored in reversed(stretch)]
            yield found
            end -= width * READERS
            # What was replaced or removed leaves gaps, which are crossed in ever longer strides.
            width = width * 2 if len(found) < READERS * 4 else max(width // 2, NARROWEST_STRETCH)

    async def remove(self, subject: str) -> None:
        stream = self._layout.stream(subject)
        request = {"filter": self._layout.subject(subject)}
        reply = await self._link.api(f"STREAM.PURGE.{stream['name']}", request, stream)
        if error_code(reply):
            raise refusal(reply)
