"""What an agent records about an assignment.

Work that was done carries `seconds`: it ended at its entry's time, and began that long before.
"""

from typing import Annotated, Literal, TypeAlias

from msgspec import UNSET, UnsetType

from callboard.contracts.base import Frozen, Json
from callboard.contracts.conversation import Ending, StoredFiles
from callboard.contracts.errors import Failure
from callboard.contracts.messages import Assign, Outage
from callboard.contracts.models import ModelFault, ModelReply, ToolOffer
from callboard.contracts.plan import ToolEffect
from callboard.contracts.usage import Amount, Price, Usage
from callboard.contracts.validated import Marks
from callboard.contracts.versions import IGNORABLE, Since

CallPurpose = Literal["answer", "summary"]


class Offer(Frozen, frozen=True):
    """Something that the agent may call."""

    tool: ToolOffer
    source: str
    kind: Annotated[
        Literal["tool", "delegate", "human", "handoff"], Since(2, values=("handoff",))
    ] = "tool"
    effect: ToolEffect = "read"
    needs_grant: bool = False
    cache: bool = False
    stale: bool = False
    untrusted: bool = False
    timeout_seconds: float | None = None
    retries: int = 0
    bare_input: bool = False
    """A delegate with no `accepts`, whose input is the `task` argument alone."""
    poll_seconds: Annotated[float, Since(2)] = 0


class Brief(Frozen, frozen=True):
    """The agent as it was when the assignment began. With the entries, it gives every prompt."""

    model: str | None = None
    """The team file's name for it. None for a function or a remote agent."""
    model_name: str = ""
    instructions: str = ""
    offers: tuple[Offer, ...] = ()
    output_schema: dict[str, Json] | None = None
    max_output_tokens: int = 0
    price: Price | None = None
    awaits_instructions: Annotated[bool, Since(2)] = False
    """They come from a template or a function, and `Instructed` will give them."""
    must_use: Annotated[tuple[str, ...], Since(2)] = ()
    guards: Annotated[tuple[str, ...], Since(2)] = ()
    """The agents whose output guards apply, in order."""
    is_remote: Annotated[bool, Since(2)] = False


class Assigned(Frozen, frozen=True, tag="agent.assigned.v1"):
    order: Assign
    brief: Brief


class OfferTightened(Frozen, frozen=True, tag="agent.offer_tightened.v1"):
    """A replica with a stricter definition of a tool has taken a turn. Every later one is bound."""

    __format_version__ = 2

    offer: Offer


class InstructionsRequested(Frozen, frozen=True, tag="agent.instructions_requested.v1"):
    """The function that writes the instructions is running. `FunctionStopped` closes it."""

    __format_version__ = 2

    effect: str


class Instructed(Frozen, frozen=True, tag="agent.instructed.v1"):
    __format_version__ = 2

    instructions: str
    refs: tuple[str, ...] = ()
    """The references that the function made."""


class Borrowed(Frozen, frozen=True, tag="agent.borrowed.v1"):
    amount: Amount


class LoanReceived(Frozen, frozen=True, tag="agent.loan_received.v1"):
    amount: Amount
    expires: Annotated[float | None, Since(2)] = None


class LoanReturned(Frozen, frozen=True, tag="agent.loan_returned.v1"):
    amount: Amount


class ModelAdopted(Frozen, frozen=True, tag="model.adopted.v1"):
    """A function agent's model, as it was at its first call. The fields are as in `Brief`."""

    __format_version__ = 2

    model: str
    model_name: str
    max_output_tokens: int
    price: Price | None = None


class Prompted(Frozen, frozen=True, tag="model.prompted.v1"):
    """A function agent's call of its model. Its messages and tools are stored once each."""

    __format_version__ = 2

    call: str
    parts: tuple[Json, ...]
    """The messages and tools that no earlier call had. They are numbered on from those."""
    messages: tuple[int, ...]
    tools: tuple[int, ...] = ()
    settings: dict[str, Json] = {}


class ModelRequested(Frozen, frozen=True, tag="model.requested.v1"):
    effect: str
    input_hash: str
    input_bytes: int
    reserved: Amount
    purpose: CallPurpose = "answer"
    covers: int = 0
    """For a summary, how many of the oldest rounds it replaces."""
    call: Annotated[str, Since(2)] = ""
    """For a function agent, the `Prompted` call that this is a try of."""


class ModelAnswered(Frozen, frozen=True, tag="model.answered.v1"):
    effect: str
    reply: ModelReply
    usage: Usage
    seconds: float


class ModelFailed(Frozen, frozen=True, tag="model.failed.v1"):
    effect: str
    fault: ModelFault
    seconds: float
    usage: Annotated[Usage | None, IGNORABLE] = None
    """If the server reported it. Otherwise a call that may be billed counts in full."""


class ModelLost(Frozen, frozen=True, tag="model.lost.v1"):
    """No answer will be used: the process died, or the call was aborted. It counts as spent."""

    effect: str
    reason: Literal["crash", "aborted"]
    seconds: float = 0
    partial: str = ""


class ModelSettled(Frozen, frozen=True, tag="model.settled.v1"):
    """The real usage of a lost call, recorded by a process that was presumed dead."""

    effect: str
    usage: Usage
    seconds: float


class ReplyRefused(Frozen, frozen=True, tag="model.reply_refused.v1"):
    """The last reply cannot be the output. The model is told why."""

    correction: str
    too_early: Annotated[bool, Since(2)] = False
    """It came before the calls of `must_use`."""
    by_guard: Annotated[bool, Since(2)] = False


class OutputDrafted(Frozen, frozen=True, tag="agent.output_drafted.v1"):
    """The output fits its schema, and waits for the guards."""

    __format_version__ = 2

    output: Json
    validated: Marks = {}


class GuardsStarted(Frozen, frozen=True, tag="agent.guards_started.v1"):
    """`FunctionStopped` closes it."""

    __format_version__ = 2

    effect: str


class OutputLimitRaised(Frozen, frozen=True, tag="model.limit_raised.v1"):
    """The last reply is dropped, and asked for again with this limit."""

    tokens: int
    after_fault: Annotated[bool, Since(2)] = False
    """The call failed, so there is no reply to drop."""


class ResultsShortened(Frozen, frozen=True, tag="model.results_shortened.v1"):
    """From now on, prompts show at most this much of each result."""

    characters: int


class Compacted(Frozen, frozen=True, tag="model.compacted.v1"):
    rounds: int
    note: str


class Paused(Frozen, frozen=True, tag="agent.paused.v1"):
    """A wait before a retry: of a tool call, or else of the model call."""

    effect: str
    seconds: float
    call: str | None = None


class Resumed(Frozen, frozen=True, tag="agent.resumed.v1"):
    effect: str
    seconds: float = 0


class Parked(Frozen, frozen=True, tag="agent.parked.v1"):
    """A tool call, or the call `model`, waits for its service to come back."""

    __format_version__ = 2

    call: str
    outage: Outage
    failure: Failure
    """What the call ends with, if it waits in vain."""
    tried: bool
    """It has just failed. Otherwise it was stopped before it was made."""


class Woken(Frozen, frozen=True, tag="agent.woken.v1"):
    __format_version__ = 2

    call: str


class SleepStarted(Frozen, frozen=True, tag="agent.sleep_started.v1"):
    """The call waits until the router says that this long has passed."""

    __format_version__ = 2

    call: str
    seconds: float


class SleepEnded(Frozen, frozen=True, tag="agent.sleep_ended.v1"):
    __format_version__ = 2

    call: str


class FunctionStarted(Frozen, frozen=True, tag="function.started.v1"):
    effect: str
    validating: Annotated[bool, IGNORABLE] = False
    """The input's validators are running, not the agent's function."""


class FunctionStopped(Frozen, frozen=True, tag="function.stopped.v1"):
    """The function returned, raised, was interrupted or must wait for answers."""

    effect: str
    seconds: float = 0
    refs: tuple[str, ...] = ()
    """The references that the function made."""
    checked: Annotated[Json | UnsetType, IGNORABLE] = UNSET
    """Set once the input has passed its validators: what the agent's function gets, as JSON."""
    validated: Marks = {}
    waits_on: Annotated[bool, Since(2)] = False
    """It made no new call, and still waits for an earlier sleep or signal."""
    spare_signals: Annotated[tuple[str, ...] | UnsetType, Since(2)] = UNSET
    """If they have changed: the waits that got a signal after the function cancelled them."""


class CallMade(Frozen, frozen=True, tag="tool.called.v1"):
    call: str
    name: str
    arguments: Json
    delegate: bool = False
    """A function agent's `ask`, whose `arguments` are the input itself."""
    occurrence: Annotated[int | None, Since(2)] = None
    """For its idempotency key. None stands for the number of identical calls before it."""
    checked: Annotated[dict[str, Json] | None, IGNORABLE] = None
    """The arguments after users' validators, if they have any."""
    validated: Marks = {}
    kind: Annotated[Literal["step", "sleep", "wait", "model"] | None, Since(2)] = None
    """Set for these methods of a function agent's `Context`, which need no offer."""


class CallSent(Frozen, frozen=True, tag="tool.sent.v1"):
    """The call now waits for the router."""

    call: str
    has_undo: Annotated[bool, Since(2)] = False


class CallGranted(Frozen, frozen=True, tag="tool.granted.v1"):
    call: str
    arguments: dict[str, Json]
    edited: bool = False
    checked: Annotated[dict[str, Json] | None, IGNORABLE] = None
    """What was approved, if the call was made with no record of what its validators gave."""
    validated: Marks = {}


class ToolStarted(Frozen, frozen=True, tag="tool.started.v1"):
    effect: str
    call: str


class ToolStopped(Frozen, frozen=True, tag="tool.stopped.v1"):
    """One start of a tool is over. `lost` and `unknown` mean that nobody saw how it ended."""

    effect: str
    call: str
    outcome: Literal["done", "failed", "lost", "unknown"]
    seconds: float = 0
    failure: Failure | None = None
    in_doubt: Annotated[bool, IGNORABLE] = False
    """A `once` call failed, with no proof that it did nothing."""


class ToolSettled(Frozen, frozen=True, tag="tool.settled.v1"):
    """The real outcome of a start that had been recorded as unknown."""

    effect: str
    call: str
    outcome: Literal["done", "failed"]
    in_doubt: Annotated[bool, IGNORABLE] = False
    validated: Marks = {}


class CallEnded(Frozen, frozen=True, tag="tool.returned.v1"):
    call: str
    output: Json = None
    """If there is a `ref`, only the start of the output's text."""
    failure: Failure | None = None
    ref: str | None = None
    characters: int = 0
    """The length of the whole output, if there is a `ref`."""
    untrusted: bool = False
    stale: bool = False
    warning: str = ""
    kept: dict[str, Json] = {}
    """The output's fields that summaries must keep word for word."""
    refs: tuple[str, ...] = ()
    """The references that the output mentions."""
    validated: Marks = {}
    files: StoredFiles = ()
    python_type: Annotated[str, Since(2)] = ""
    """For a step whose result was not JSON, its class, as `module:name`."""


class Noted(Frozen, frozen=True, tag="agent.noted.v1"):
    """A note for the result's `degraded`."""

    note: Failure


class Halted(Frozen, frozen=True, tag="agent.halted.v1"):
    """No new effect may start. The assignment ends once its open effects have ended."""

    status: Ending
    failure: Failure


class AssignmentEnded(Frozen, frozen=True, tag="agent.ended.v1"):
    status: Ending
    failure: Failure | None = None


AssignmentEvent: TypeAlias = (
    Assigned
    | OfferTightened
    | InstructionsRequested
    | Instructed
    | Borrowed
    | LoanReceived
    | LoanReturned
    | ModelAdopted
    | Prompted
    | ModelRequested
    | ModelAnswered
    | ModelFailed
    | ModelLost
    | ModelSettled
    | ReplyRefused
    | OutputDrafted
    | GuardsStarted
    | OutputLimitRaised
    | ResultsShortened
    | Compacted
    | Paused
    | Resumed
    | Parked
    | Woken
    | SleepStarted
    | SleepEnded
    | FunctionStarted
    | FunctionStopped
    | CallMade
    | CallSent
    | CallGranted
    | ToolStarted
    | ToolStopped
    | ToolSettled
    | CallEnded
    | Noted
    | Halted
    | AssignmentEnded
)
