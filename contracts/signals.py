"""Signed notices that repeat and expire, and are never part of the record."""

from typing import Annotated, Literal, TypeAlias

from callboard.contracts.base import Frozen
from callboard.contracts.errors import Failure
from callboard.contracts.status import Purged
from callboard.contracts.versions import FIRST_VERSION, IGNORABLE

BreakerState = Literal["closed", "open", "half_open"]
Health = Literal["ok", "failed", "exhausted"]


class Outcome(Frozen, frozen=True):
    breaker: str
    """`agent:NAME`, `model:NAME` or `tool:NAME`."""
    task: str
    time: float
    result: Health
    tenant: Annotated[str, IGNORABLE] = ""
    """The key of the task's tenant, if it has one: a simple name as it is, or else a digest."""
    doubtful: Annotated[bool, IGNORABLE] = False
    """The task's input may be to blame for the failure."""
    reason: Annotated[str, IGNORABLE] = ""
    """The error, if it is about no one task."""


def tenant_breaker(breaker: str, tenant_key: str) -> str:
    """Name the copy of a breaker that counts, and stops, only one tenant's calls."""
    return f"{breaker}@{tenant_key}"


class Count(Frozen, frozen=True):
    """One metric's total since the replica started. Its actor is the heartbeat's signer."""

    metric: str
    labels: tuple[str, ...]
    value: float
    buckets: tuple[int, ...] = ()
    """For a histogram, whose sum is `value`: how many fell in each bucket."""


class Heartbeat(Frozen, frozen=True, tag="heartbeat"):
    busy: int = 0
    outcomes: tuple[Outcome, ...] = ()
    leaving: bool = False
    counts: tuple[Count, ...] = ()
    started: float = 0
    reads: Annotated[int, IGNORABLE] = FIRST_VERSION
    """The highest format version that the replica reads."""
    needs: Annotated[int, IGNORABLE] = 0
    """The format version of work that the replica has recently postponed as too new."""
    holds: Annotated[tuple[str, ...], IGNORABLE] = ()
    """The keys of the sessions' tasks that a `run` in this process is waiting for."""
    denied: Annotated[dict[str, str], IGNORABLE] = {}
    """The models that refused this replica's key at their last call, each with the error."""
    has_low_work: Annotated[bool, IGNORABLE] = False
    """The replica has lately been given work of low priority."""
    full: Annotated[str, IGNORABLE] = ""
    """The store's error, if the replica is waiting for room in it."""
    damaged: Annotated[tuple[str, ...], IGNORABLE] = ()
    """The keys of some tasks whose journals it has lately been unable to use."""


class Breakers(Frozen, frozen=True, tag="breakers"):
    """The watchdog's breaker states, and its silent agents. An unlisted breaker is closed."""

    states: dict[str, BreakerState] = {}
    silent: tuple[str, ...] = ()
    reasons: Annotated[dict[str, str], IGNORABLE] = {}
    """For a breaker in `states`, the error that opened it, if that is about no one task."""
    retry_at: Annotated[dict[str, float], IGNORABLE] = {}
    """When each open breaker becomes half-open."""
    with_low_work: Annotated[tuple[str, ...], IGNORABLE] = ()
    """The agents that have work of low priority."""


class Abort(Frozen, frozen=True, tag="abort"):
    """A hint to an agent's other replicas that this assignment has been halted."""

    task: str
    step: str


class Text(Frozen, frozen=True, tag="text"):
    """Part of a streamed reply. Text from a new `effect` replaces all that came before."""

    task: str
    step: str
    effect: str
    offset: int
    text: str


class Note(Frozen, frozen=True, tag="note"):
    """From `context.progress`. A release that does not know it drops the signal."""

    __format_version__ = 2

    task: str
    step: str
    effect: str
    serial: int
    text: str
    call: str = ""


class Erased(Frozen, frozen=True, tag="erased"):
    """The router's answer to the `Erase` message with this id."""

    __format_version__ = 2

    request: str
    purged: Purged = Purged()
    refusal: Failure | None = None


Notice: TypeAlias = Heartbeat | Breakers | Abort | Text | Note | Erased


class Signal(Frozen, frozen=True):
    version: int
    sender: str
    replica: str
    time: float
    expires: float
    notice: Notice


class DeadLetter(Frozen, frozen=True):
    """A message that an actor refused. It is kept unsigned, for diagnosis."""

    actor: str
    time: float
    code: str
    reason: str
    message: str
    """The message's first 64 KiB, as text."""
