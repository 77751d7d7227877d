"""What a task's listener is given."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from callboard._hosting.connection import Connection
from callboard.contracts.entries import Entry
from callboard.contracts.errors import CallboardError
from callboard.contracts.routing import journal_subject

UNNUMBERED_EVENTS = {
    "tool.started": ("call", "agent", "tool", "kind", "arguments"),
    "tool.ended": ("call", "agent", "tool", "kind", "arguments", "result", "characters", "error"),
    "handoff": ("from", "to", "note"),
    "progress": ("text", "call"),
    "text": ("text",),
    "text.reset": ("preamble",),
}
"""With the fields that each may have, besides `id` and `time`."""


@dataclass(frozen=True)
class Event:
    """Something that happened in a task.

    Those for text, calls, handoffs and notes repeat the `seq` of the event before them.
    """

    seq: int
    type: str
    step: str | None
    data: dict[str, Any]


Batch = Callable[[], Awaitable[list[Event]]]
"""Returns some events, and then keeps none of their values: another call reads them again."""


class JournalReader:
    """Reads single entries of one journal."""

    def __init__(self, connection: Connection, actor: str, task: str, instance: str) -> None:
        self.subject = journal_subject(actor, task, instance)
        self.had_blobs = False
        """Whether the last entry that was read may hold large values."""
        self._connection, self._actor, self._task = connection, actor, task

    async def next_after(self, position: int) -> tuple[int, Entry] | None:
        for at, sealed in await self._connection.bus.read(self.subject, position, 1):
            self.had_blobs = b'"blobs":' in sealed
            async with self._connection.reading_blobs if self.had_blobs else nullcontext():
                return at, await self._connection.signed.open_entry(sealed, self._actor)
        return None

    async def again(self, position: int) -> Entry:
        """Return the entry that was found after this position before."""
        if found := await self.next_after(position):
            return found[1]
        raise CallboardError("purged", f"Task {self._task!r} was purged while it was being read.")
