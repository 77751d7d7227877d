"""An agent's effects and their outcomes. They live in memory; the journal has events for them."""

from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct

from callboard.actors.agent.validation import Checked, Checks
from callboard.actors.context import RequestKind, Validation
from callboard.actors.tools.base import Shape
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.base import Json
from callboard.contracts.conversation import Exchange
from callboard.contracts.errors import Failure
from callboard.contracts.events.assignment import CallEnded, Offer
from callboard.contracts.messages import Priority
from callboard.contracts.models import ModelReply, ModelRequest
from callboard.contracts.values import digest

KEPT_SECONDS = 600.0
"""How long a function agent stays suspended in memory. After that, it is replayed."""


class CallModel(Struct, frozen=True):
    request: ModelRequest
    limit_seconds: float
    broadcast: bool
    """Whether listeners should see the text as it comes."""
    checks: Checks
    priority: Priority


class CheckInput(Struct, frozen=True):
    input: Json
    accepts: TypeShape | None
    parameter: TypeShape | None
    marks: dict[str, str]
    limit_seconds: float


class CallContext(Struct, frozen=True):
    """The stored facts from which a function's `Context` is made."""

    idempotency_key: str
    metadata: dict[str, Json]
    refs: frozenset[str]
    history: tuple[Exchange, ...]
    validation: Validation
    tenant: str | None


class RunTool(Struct, frozen=True):
    offer: Offer
    arguments: dict[str, Json]
    call_context: CallContext
    limit_seconds: float
    page_characters: int
    stale_only: bool = False
    call: str = ""


class Request(Struct, frozen=True, dict=True):
    """Something that a function agent has asked of its `Context`."""

    name: str
    arguments: Json
    kind: RequestKind

    @cached_property
    def key(self) -> str:
        return digest(self.name, self.arguments, self.kind)

    @property
    def is_timed(self) -> bool:
        """Whether it may take days, so that the function's other branches must not wait for it."""
        return self.kind in ("sleep", "wait")


class Batch(Struct, frozen=True):
    """What a function was given at one time."""

    answers: tuple[tuple[Request, CallEnded], ...]
    waiting: tuple[Request, ...]
    """The sleeps and waits that it had asked for, and that were still open."""


class RunFunction(Struct, frozen=True):
    input: Json
    batches: Sequence[Batch]
    """The state's own list, since a copy for each effect would cost quadratic time."""
    batch_count: int
    waiting: tuple[Request, ...]
    """The recorded requests that have no answer yet."""
    blocked_in: str
    """The last effect whose requests were recorded."""
    call_context: CallContext
    limit_seconds: float
    patience_seconds: float
    """How long a replay waits for a recorded request, once the function has made another."""
    checks: Checks


class WriteInstructions(Struct, frozen=True):
    input: Json
    call_context: CallContext
    limit_seconds: float


class RunGuards(Struct, frozen=True):
    owners: tuple[str, ...]
    output: Json
    call_context: CallContext
    limit_seconds: float
    shape: Shape | None


class Pause(Struct, frozen=True):
    seconds: float
    abortable: bool = True


class Replied(Struct, frozen=True):
    reply: ModelReply
    checked: tuple[Checked | None, ...] = ()
    """If users' validators ran: one for each of the reply's calls, or else for its output."""
    queued_seconds: float = 0
    """The wait for the model's `concurrency` or rate limit, which is not working time."""


class Returned(Struct, frozen=True):
    output: Json
    blobs: dict[str, bytes] = {}
    refs: tuple[str, ...] = ()
    """The references among the blobs. The others are files."""
    stale: bool = False
    age_seconds: float = 0
    untrusted: bool = False
    """A stale result was outside text when it was fetched, whatever its tool's gives today."""
    dropped: tuple[str, ...] = ()
    """The tools and delegates that a function agent asked for, and returned without."""
    lost: str | None = None
    """Why the result of a tool that has acted could not be stored."""
    marks: dict[str, str] = {}
    checked: Checked | None = None
    """A function agent's output after users' validators, if it has any."""
    spare: tuple[str, ...] = ()
    has_changed_prompts: bool = False


class Raised(Struct, frozen=True):
    failure: Failure
    outage: bool = False
    """Something that the function depends on is down, so other inputs would fail too."""
    unknown: bool = False
    """A connection broke, so the function may have acted."""
    did_nothing: bool = False
    unreachable: bool = False
    """What it depends on gave no answer, or said that it is down."""
    earlier: Returned | None = None
    """A `stale` tool's last result, to serve if no retry is left."""

    @property
    def may_have_acted(self) -> bool:
        return self.unknown or self.failure.code == "timeout"


class StepResult(Struct, frozen=True):
    output: Json = None
    failure: Failure | None = None
    python_type: str = ""
    marks: dict[str, str] = {}


class Blocked(Struct, frozen=True):
    """A function agent stopped to wait for the answers to these requests."""

    requests: tuple[Request, ...]
    blobs: dict[str, bytes] = {}
    refs: tuple[str, ...] = ()
    checked: tuple[Checked | None, ...] = ()
    marks: dict[str, str] = {}
    steps: tuple[StepResult | None, ...] = ()
    """For each request that is a `context.step`, how it ended."""
    spare: tuple[str, ...] = ()
    """The waits that got a signal after the function had cancelled them."""
    idle_seconds: float = 0
    has_changed_prompts: bool = False
    """On a replay, a stored answer of its model was given to a request that differs."""


class CutShort(Struct, frozen=True):
    """The effect was stopped by its time limit or by an abort."""

    partial: str = ""
    queued_seconds: float = 0
    earlier: Returned | None = None
