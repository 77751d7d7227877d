"""Lets one turn handle all the messages that arrived while a busy journal was being appended to.

A journal that every task writes to would otherwise allow one message for each commit. The first
message of a batch owns the entry, and the others are acknowledged once it is stored and sent. The
journal has no trace of their ids, so this is only for one whose messages are safe to handle twice.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from callboard.contracts.messages import AgentMessage


@dataclass(slots=True)
class Batch:
    others: list[AgentMessage] = field(default_factory=list)
    is_handled: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Batcher:
    def __init__(self, lock: asyncio.Lock) -> None:
        self._lock = lock
        self._open: Batch | None = None
        """The batch whose first message is waiting for the lock."""

    async def join(self, message: AgentMessage) -> bool:
        """Return True once another message's turn has handled this one, or False to `lead`."""
        while batch := self._open:
            batch.others.append(message)
            await batch.ended.wait()
            if batch.is_handled:
                return True
        return False

    @asynccontextmanager
    async def lead(self) -> AsyncIterator[Batch]:
        """Gather messages until the lock is free, and hold it."""
        batch = self._open = Batch()
        try:
            async with self._lock:
                self._open = None
                yield batch
        finally:
            if self._open is batch:
                self._open = None
            batch.ended.set()
