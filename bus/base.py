"""The one interface that every backend implements. It knows bytes and subjects, never agents.

A subject is tokens joined by dots. The first token of a log's subject gives the kind of log. A
`topic` is one token that groups the messages, status and blobs of a task.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import NamedTuple

from msgspec import Struct

from callboard.bus.concurrency import all_of
from callboard.contracts.errors import CallboardError


class BusError(CallboardError):
    """The bus cannot be used. What was being written may or may not have been stored."""


waits_for_room: ContextVar[bool] = ContextVar("waits_for_room", default=False)
"""Where set, a write to a full NATS store is logged and retried. Elsewhere it raises."""

Focus = Callable[[str, str], bool]
"""Whether this process wants a message, given its receiver and topic."""


class ConflictError(Exception):
    """Another writer appended to the log first, so nothing was written."""


class Record(NamedTuple):
    position: int
    """Increases within a log, but not necessarily by one."""
    data: bytes


class Outgoing(NamedTuple):
    actor: str
    lane: str
    sender: str
    topic: str
    data: bytes
    may_be_early: bool = False
    """Whether `commit` may deliver it before it is stored, so that its receiver can share the sync.

    Its receiver must not act on it before a `commit` of its own, with it as the `cause`.
    """


class Latest(NamedTuple):
    """A topic's status. Of several that are written, the highest version is kept."""

    topic: str
    version: int
    label: str
    data: bytes


def is_flagged(label: str) -> bool:
    """Flagged statuses are rare and often listed, so every backend must index them."""
    return label.endswith("+")


class Removal(NamedTuple):
    """What `Bus.shred` removes. It goes in the order of these fields, and need not exist."""

    messages: Sequence[tuple[str, int]] = ()
    """Each an actor, and a position that `queued` gave."""
    signals: Sequence[str] = ()
    """Prefixes."""
    topics: Sequence[str] = ()
    """All the blobs of each."""
    blobs: Sequence[tuple[str, str]] = ()
    """Each a topic and a name."""
    records: Sequence[tuple[str, int]] = ()
    """Each a log's subject, and a position in it."""
    logs: Sequence[str] = ()
    statuses: Sequence[str] = ()
    """Topics."""


class Depth(NamedTuple):
    ready: int
    held: int
    """Being handled, or postponed."""


class Delivery(Struct, eq=False, gc=False):
    """A leased message. The bus renews the lease until it is acknowledged, postponed or dropped."""

    actor: str
    lane: str
    sequence: int
    count: int
    data: bytes
    handle: str = ""
    is_withdrawn: bool = False
    """It was delivered early by a commit that has since failed, and must be ignored."""


class Bus(ABC):
    focus: Focus | None = None
    """A backend that can filter leaves the messages that this rejects to other processes."""
    indexes_every_label = False
    """If False, listing a rare label that is not flagged reads every status."""
    has_exported_permissions = False
    """If True, asking about an actor that has left the team is refused, and logged as a fault."""

    commits_several = False
    """If True, `commit` can append several records, of which it stores all or none."""
    spans_machines = False
    """If True, the actors may not share this process's disk."""
    keeps_replaced_statuses = False
    """If True, a status stays on disk once it is replaced, and can no longer be shredded."""

    skipped_seconds = 0.0
    """How far an eval has put `now` forward. Postponed messages still wait in real time."""

    @property
    def full(self) -> BusError | None:
        """The `store_full` error for which a write in this process is waiting, if there is one."""
        return None

    def now(self) -> float:
        """The wall clock, for times that are stored or sent. It can jump either way."""
        return time.time() + self.skipped_seconds

    def monotonic(self) -> float:
        """A clock that never jumps, for how long something takes in this process."""
        return time.monotonic()

    @abstractmethod
    async def close(self) -> None:
        """Return every delivery that is still leased to its inbox, and disconnect."""

    @abstractmethod
    async def send(self, message: Outgoing) -> None:
        """Return once the message is stored. It will be delivered at least once."""

    @abstractmethod
    async def receive(self, actor: str, lane: str, limit: int) -> list[Delivery]:
        """Wait for at least one message. Each lane allows one call at a time."""

    @abstractmethod
    async def ack(self, delivery: Delivery) -> None: ...

    @abstractmethod
    async def postpone(self, delivery: Delivery, seconds: float) -> None: ...

    @abstractmethod
    def drop(self, delivery: Delivery) -> None:
        """Stop renewing the lease. Nothing is sent, so a later holder is not disturbed."""

    @abstractmethod
    def leased(self) -> list[Delivery]:
        """Return the deliveries whose leases are being renewed. Any thread may call this."""

    @abstractmethod
    async def renew(self, deliveries: Sequence[Delivery]) -> None:
        """Extend these leases once, whichever connection holds them."""

    @abstractmethod
    async def reopen(self) -> "Bus":
        """Open another connection to the same store, on the calling thread's event loop."""

    @abstractmethod
    async def peek(self, actor: str, lane: str, limit: int) -> list[bytes]:
        """Return the oldest unacknowledged messages, without leasing them."""

    @abstractmethod
    async def queued(self, actor: str, lane: str, limit: int = 2**62) -> list[Record]:
        """Return the unacknowledged messages, oldest first, without leasing them."""

    @abstractmethod
    async def has_earlier(self, delivery: Delivery, lane: str, topic: str) -> bool:
        """Whether another lane of its inbox holds a message about the topic, stored before it.

        A backend that cannot tell topics apart counts every message.
        """

    @abstractmethod
    async def depth(self, actor: str, lane: str) -> Depth: ...

    @abstractmethod
    async def append(self, subject: str, after: int | None, data: bytes) -> int:
        """Append if the log's last position is `after` (0: empty; None: whatever it is).

        Return the new position, or raise ConflictError.
        """

    @abstractmethod
    async def read(self, subject: str, after: int = 0, limit: int = 2**62) -> list[Record]: ...

    @abstractmethod
    async def read_last(self, subject: str) -> Record | None: ...

    @abstractmethod
    async def topics_with_log(self, prefix: str, suffix: str) -> list[str]:
        """Return each topic for which the log `PREFIX.TOPIC.SUFFIX` exists. This can be slow."""

    @abstractmethod
    def follow(self, subject: str) -> AbstractAsyncContextManager[asyncio.Event]:
        """Give an event that is set when a log or `status.<topic>` changes, or spuriously."""

    @abstractmethod
    async def put_status(self, status: Latest) -> None: ...

    @abstractmethod
    async def get_status(self, topic: str) -> bytes | None: ...

    @abstractmethod
    async def list_status(
        self, labels: Sequence[str], limit: int, before: int | None = None, after: int = 0
    ) -> list[Record]:
        """Return the most recently changed first, from between the two positions.

        If every label is flagged, the positions are good only as `before` for those labels.
        """

    @abstractmethod
    async def statuses_after(self, labels: Sequence[str], after: int, limit: int) -> list[Record]:
        """Return the least recently changed first. Each write takes a higher position than all."""

    @abstractmethod
    async def status_at(self, position: int) -> bytes | None:
        """Return the status at this position, unless it has been replaced or removed."""

    @abstractmethod
    async def put_blob(self, topic: str, name: str, data: bytes) -> None:
        """A name must always stand for the same bytes."""

    @abstractmethod
    async def get_blob(self, topic: str, name: str) -> bytes | None: ...

    @abstractmethod
    async def erase(self, topic: str, subjects: Sequence[str]) -> None:
        """Remove the topic's blobs and these logs, quickly. Their bytes may stay on disk."""

    @abstractmethod
    async def shred(self, removal: Removal) -> None:
        """Remove these so that, after `scrub`, their bytes are not in the store's files."""

    @abstractmethod
    async def scrub(self) -> None:
        """Finish what `shred` began. This can be slow, so call it once after many removals."""

    @abstractmethod
    async def check_shredding(self) -> None:
        """Raise `bus_forbidden` if this connection may not shred."""

    @abstractmethod
    async def signal(self, subject: str, data: bytes, ttl_seconds: float) -> None:
        """Broadcast at best effort, replacing the last signal with this subject."""

    @abstractmethod
    def listen(
        self, prefix: str, on_signal: Callable[[bytes], None]
    ) -> AbstractAsyncContextManager[None]:
        """Call `on_signal` with each current signal below `prefix`, then with each new one."""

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
        """Append, then `announce`. A backend with transactions does both in one.

        Raise ConflictError also if `cause`, the delivery that led to this, has been withdrawn.
        `more` is for a backend that `commits_several`: further records, each with its own cause,
        which is acknowledged. The position is then that of the last.
        """
        assert not more
        position = await self.append(subject, after, data)
        await self.announce(messages, status, ack)
        return position

    async def announce(
        self, messages: Sequence[Outgoing], status: Latest | None, ack: Delivery | None
    ) -> None:
        """Send the messages, write the status, and acknowledge the delivery."""
        writes = [self.send(message) for message in messages]
        if status:
            writes.append(self.put_status(status))
        if len(writes) == 1:
            await writes[0]
        elif writes:
            await all_of(*writes)
        # Ack last. A crash before this line causes a redelivery, which does all of it again.
        if ack:
            await self.ack(ack)
