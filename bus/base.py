"""The one interface that every backend implements. It knows bytes and subjects, never agents.

A subject is tokens joined by dots. For logs, the first token says what kind, and a `topic`, where
there is one, is the token that `erase` removes things by.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple

from callboard.contracts.errors import CallboardError


class BusError(CallboardError):
    """The bus cannot be used. What was being written may or may not have been stored."""


Focus = Callable[[str, str], bool]
"""Whether this process wants a message, given its receiver and topic."""


class ConflictError(Exception):
    """Someone else has appended since. Nothing was written."""


class Record(NamedTuple):
    position: int
    """Grows within a log, and means nothing else."""
    data: bytes


class Outgoing(NamedTuple):
    actor: str
    lane: str
    sender: str
    topic: str
    data: bytes


class Latest(NamedTuple):
    """A topic's status. Of several that are written, the highest version stands."""

    topic: str
    version: int
    label: str
    data: bytes


def is_flagged(label: str) -> bool:
    """Few statuses are, and they are sought often: listing them must not cost a read of all."""
    return label.endswith("+")


class Depth(NamedTuple):
    ready: int
    held: int
    """Being handled, or postponed."""


@dataclass(eq=False, slots=True)
class Delivery:
    """A leased message. The bus renews the lease until it is acknowledged, postponed or dropped."""

    actor: str
    lane: str
    sequence: int
    count: int
    data: bytes
    handle: str = ""


class Bus(ABC):
    focus: Focus | None = None
    """A backend that can choose leaves other messages for other processes."""
    indexes_every_label = False
    """If not, listing a rare label that is not flagged reads every status."""

    def now(self) -> float:
        return time.time()

    @abstractmethod
    async def close(self) -> None:
        """Hands every delivery that is still held back to its inbox."""

    @abstractmethod
    async def send(self, message: Outgoing) -> None:
        """Returns once the message is stored. It will be delivered at least once."""

    @abstractmethod
    async def receive(self, actor: str, lane: str, limit: int) -> list[Delivery]:
        """Waits for at least one message. One call at a time for each lane."""

    @abstractmethod
    async def ack(self, delivery: Delivery) -> None: ...

    @abstractmethod
    async def postpone(self, delivery: Delivery, seconds: float) -> None: ...

    @abstractmethod
    def drop(self, delivery: Delivery) -> None:
        """Lets the lease lapse without a word, which cannot disturb whoever holds it now."""

    @abstractmethod
    async def peek(self, actor: str, lane: str, limit: int) -> list[bytes]:
        """The oldest unacknowledged messages, left where they are."""

    @abstractmethod
    async def has_earlier(self, delivery: Delivery, lane: str, topic: str) -> bool:
        """Whether another lane of its inbox holds a message about the topic, stored before it.

        A backend that cannot tell topics apart counts every message.
        """

    @abstractmethod
    async def depth(self, actor: str, lane: str) -> Depth: ...

    @abstractmethod
    async def append(self, subject: str, after: int | None, data: bytes) -> int:
        """Appends if the log's last position is `after` (0: empty; None: whatever it is).

        Returns the new position, or raises ConflictError.
        """

    @abstractmethod
    async def read(self, subject: str, after: int = 0) -> list[Record]: ...

    @abstractmethod
    async def read_last(self, subject: str) -> Record | None: ...

    @abstractmethod
    def follow(self, subject: str) -> AbstractAsyncContextManager[asyncio.Event]:
        """An event set soon after a log, or `status.<topic>`, changes; and maybe at other times."""

    @abstractmethod
    async def put_status(self, status: Latest) -> None: ...

    @abstractmethod
    async def get_status(self, topic: str) -> bytes | None: ...

    @abstractmethod
    async def list_status(
        self, labels: Sequence[str], limit: int, before: int | None = None
    ) -> list[Record]:
        """The most recently changed first, starting below the position `before`."""

    @abstractmethod
    async def put_blob(self, topic: str, name: str, data: bytes) -> None:
        """A name must always stand for the same bytes."""

    @abstractmethod
    async def get_blob(self, topic: str, name: str) -> bytes | None: ...

    @abstractmethod
    async def erase(self, topic: str, subjects: Sequence[str]) -> None:
        """Removes the topic's blobs and these logs."""

    @abstractmethod
    async def signal(self, subject: str, data: bytes, ttl_seconds: float) -> None:
        """Broadcasts, at best effort. It replaces the last signal with this subject."""

    @abstractmethod
    def listen(
        self, prefix: str, hear: Callable[[bytes], None]
    ) -> AbstractAsyncContextManager[None]:
        """Hears signals below `prefix`: on entry the current ones, then each new one."""

    async def commit(
        self,
        subject: str,
        after: int,
        data: bytes,
        messages: Sequence[Outgoing] = (),
        status: Latest | None = None,
        ack: Delivery | None = None,
    ) -> int:
        """Appends, then does the rest. A backend with transactions does it all at once."""
        position = await self.append(subject, after, data)
        await self.announce(messages, status, ack)
        return position

    async def announce(
        self, messages: Sequence[Outgoing], status: Latest | None, ack: Delivery | None
    ) -> None:
        writes = [self.send(message) for message in messages]
        if status:
            writes.append(self.put_status(status))
        if len(writes) == 1:
            await writes[0]
        elif writes:
            await asyncio.gather(*writes)
        # Ack last. A crash before this line causes a redelivery, which does all of it again.
        if ack:
            await self.ack(ack)
