"""Journal entries: one for each turn that an actor takes."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, TypeAlias

from callboard.contracts.base import Frozen
from callboard.contracts.events.assignment import AssignmentEvent
from callboard.contracts.events.join import JoinEvent
from callboard.contracts.events.quota import QuotaEvent
from callboard.contracts.events.schedule import ScheduleAdvanced
from callboard.contracts.events.session import SessionEvent
from callboard.contracts.events.task import TaskEvent
from callboard.contracts.messages import Body, Head
from callboard.contracts.values import digest
from callboard.contracts.versions import IGNORABLE, Since, Versioned

Event: TypeAlias = (
    TaskEvent | SessionEvent | QuotaEvent | ScheduleAdvanced | JoinEvent | AssignmentEvent
)


class Owner(Frozen, frozen=True):
    """The delivery on whose behalf an entry was written."""

    message: str
    lane: str
    sequence: int
    delivery: int
    replica: str


class Heard(Frozen, frozen=True):
    """The incoming message that an entry handled."""

    sender: str
    kind: str
    step: str
    trace_id: str
    hops: int = 0
    head: Head | None = None
    proof: str | None = None
    """A client's message, exactly as sealed. An actor's is in that actor's own journal."""


class Said(Frozen, frozen=True):
    """An outgoing message, without the fields that its entry has. Its position gives its id."""

    receiver: str
    step: str
    body: Body
    hops: int = 0
    task: str | None = None
    """Only for a message between a task and its session, a quota or its schedule."""


class Entry(Versioned, frozen=True, kw_only=True):
    task: str
    actor: str
    instance: str
    seq: int
    previous: str
    """The SHA-256 of the sealed entry before; empty for the first."""
    time: float
    owner: Owner
    heard: Heard | None = None
    """None if the turn was on an effect's outcome, or is a takeover."""
    takeover: bool = False
    events: tuple[Event, ...] = ()
    said: tuple[Said, ...] = ()
    opens: tuple[str, ...] = ()
    closes: tuple[str, ...] = ()
    refs: tuple[str, ...] = ()
    """Blobs stored with this entry for `read_ref`."""
    replay_from: Annotated[int, IGNORABLE] = 0
    """In a journal with checkpoints, a position of the log that is followed by one."""
    restates: Annotated[bool, Since(2)] = False
    """Its events give the whole state, so the entries before it may have been deleted."""


def message_id(entry: Entry, index: int) -> str:
    return f"{entry.actor}/{span_id(entry.task)[:8]}/{entry.instance}/{entry.seq}.{index}"


@lru_cache(maxsize=1024)
def span_id(task: str, *place: str) -> str:
    """Derive a span's id from its task and its `place`: a step, then maybe an effect."""
    return digest(task, *place)[:16]


@dataclass
class SealedRecord:
    """Everything stored about one task, still sealed."""

    team: str
    task: str
    status: bytes | None = None
    journals: dict[tuple[str, str], list[bytes]] = field(default_factory=dict)
    """Sealed entries, by actor and instance."""
    blobs: dict[str, bytes] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return self.status is None and not any(self.journals.values())
