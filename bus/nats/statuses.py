"""The latest status of each topic, and an index of those that are flagged."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from typing import NamedTuple

from callboard.bus.base import ConflictError, Latest, Record, is_flagged
from callboard.bus.nats.streams import Stored, Streams
from callboard.contracts.recent import Recent

REMEMBERED = 10_000


class _Standing(NamedTuple):
    position: int = 0
    version: int = 0
    label: str = ""


def _standing(stored: Stored | None) -> _Standing:
    if stored is None:
        return _Standing()
    return _Standing(stored.record.position, int(stored.header("Version")), stored.header("Label"))


class Statuses:
    """A flag names one version. It is raised before that status is stored and removed after the
    next, so a crash can leave a flag too many, which listings pass over, but never one too few."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._last_seen: Recent[str, _Standing] = Recent(REMEMBERED)

    async def put(self, status: Latest) -> None:
        streams, subject = self._streams, f"status.{status.topic}"
        headers = {"Version": str(status.version), "Label": status.label}
        if is_flagged(status.label):
            await streams.publish(f"flagged.{status.topic}.{status.version}", b"")
        standing = self._last_seen.pop(subject, _Standing())
        replaced = _Standing(0, status.version, status.label)
        while standing.version < status.version:
            try:
                position = await streams.publish(subject, status.data, standing.position, headers)
                replaced, standing = standing, _Standing(position, status.version, status.label)
            except ConflictError:
                standing = _standing(await streams.last(subject))
        self._last_seen.remember(subject, standing)
        if is_flagged(replaced.label) and replaced.version != standing.version:
            await streams.remove(f"flagged.{status.topic}.{replaced.version}")

    async def list(self, labels: Sequence[str], limit: int, before: int | None) -> list[Record]:
        indexed = all(map(is_flagged, labels))
        stretches = self._streams.backwards("flagged.>" if indexed else "status.*", before)
        found = []
        async with aclosing(stretches):
            async for stretch in stretches:
                statuses = (
                    await asyncio.gather(*map(self._flagged, stretch)) if indexed else stretch
                )
                found += [s.record for s in statuses if s and s.header("Label") in labels]
                if len(found) >= limit:
                    break
        return found[:limit]

    async def _flagged(self, flag: Stored) -> Stored | None:
        """The status that the flag names, at the flag's position, unless it has been replaced."""
        *_, topic, version = flag.subject.split(".")
        status = await self._streams.last(f"status.{topic}")
        if status is None or status.header("Version") != version:
            return None
        return status._replace(record=Record(flag.record.position, status.record.data))
