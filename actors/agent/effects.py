"""What an agent can set going, and what can come of it. The journal has these facts as events."""

from dataclasses import dataclass, field

from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events.assignment import CallEnded, Offer
from callboard.contracts.models import ModelRequest


@dataclass(frozen=True, slots=True)
class CallModel:
    request: ModelRequest
    limit_seconds: float
    broadcast: bool
    """Whether listeners should see the text as it comes."""


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What a user's function is told."""

    idempotency_key: str
    metadata: dict[str, Json]
    refs: frozenset[str]


@dataclass(frozen=True, slots=True)
class RunTool:
    offer: Offer
    arguments: dict[str, Json]
    surroundings: Surroundings
    limit_seconds: float
    page_characters: int
    stale_only: bool = False


@dataclass(frozen=True, slots=True)
class Request:
    """One `ask` or `call` of a function agent."""

    name: str
    arguments: Json
    delegate: bool


@dataclass(frozen=True, slots=True)
class RunFunction:
    input: Json
    answered: tuple[tuple[Request, CallEnded], ...]
    surroundings: Surroundings
    limit_seconds: float
    longest_run_seconds: float


@dataclass(frozen=True, slots=True)
class Pause:
    seconds: float


@dataclass(frozen=True, slots=True)
class Returned:
    output: Json
    blobs: dict[str, bytes] = field(default_factory=dict)
    stale: bool = False


@dataclass(frozen=True, slots=True)
class Raised:
    failure: Failure
    outage: bool = False
    """The fault is in what the function depends on, not in what it was given."""


@dataclass(frozen=True, slots=True)
class Blocked:
    """A function agent cannot go on until these are answered."""

    requests: tuple[Request, ...]
    blobs: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class CutShort:
    """By its time limit, or by an abort."""

    partial: str = ""
