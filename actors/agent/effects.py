"""What an agent can set going, and what can come of it. The journal has these facts as events."""

from msgspec import Struct

from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events.assignment import CallEnded, Offer
from callboard.contracts.models import ModelRequest


class CallModel(Struct, frozen=True):
    request: ModelRequest
    limit_seconds: float
    broadcast: bool
    """Whether listeners should see the text as it comes."""


class Surroundings(Struct, frozen=True):
    """What a user's function is told."""

    idempotency_key: str
    metadata: dict[str, Json]
    refs: frozenset[str]


class RunTool(Struct, frozen=True):
    offer: Offer
    arguments: dict[str, Json]
    surroundings: Surroundings
    limit_seconds: float
    page_characters: int
    stale_only: bool = False


class Request(Struct, frozen=True):
    """One `ask` or `call` of a function agent."""

    name: str
    arguments: Json
    delegate: bool


class RunFunction(Struct, frozen=True):
    input: Json
    answered: tuple[tuple[Request, CallEnded], ...]
    surroundings: Surroundings
    limit_seconds: float
    longest_run_seconds: float


class Pause(Struct, frozen=True):
    seconds: float


class Returned(Struct, frozen=True):
    output: Json
    blobs: dict[str, bytes] = {}
    stale: bool = False
    dropped: tuple[str, ...] = ()
    """The tools and delegates that a function agent asked for, and returned without."""


class Raised(Struct, frozen=True):
    failure: Failure
    outage: bool = False
    """The fault is in what the function depends on, not in what it was given."""


class Blocked(Struct, frozen=True):
    """A function agent cannot go on until these are answered."""

    requests: tuple[Request, ...]
    blobs: dict[str, bytes] = {}


class CutShort(Struct, frozen=True):
    """By its time limit, or by an abort."""

    partial: str = ""
