"""AgentMessage and its bodies. Joins, quotas, sessions and schedules have files for theirs."""

from typing import Annotated, Literal, TypeAlias

from msgspec import UNSET, UnsetType

from callboard.contracts.base import Frozen, Json
from callboard.contracts.conversation import (
    ActionOutcome,
    Ending,
    Exchange,
    Handoff,
    IfBusy,
    PastCall,
    StoredFiles,
    Summary,
)
from callboard.contracts.errors import Failure
from callboard.contracts.join_messages import Branches, CloseJoin, Joined
from callboard.contracts.models import Citation
from callboard.contracts.plan import ToolRule
from callboard.contracts.quota_messages import Draw, Drawn, DrawWaits, Repay
from callboard.contracts.remote import RemoteQuestion
from callboard.contracts.schedules import Tick
from callboard.contracts.session_messages import SessionMessage
from callboard.contracts.usage import NOTHING, Amount, Usage
from callboard.contracts.validated import Marks
from callboard.contracts.versions import IGNORABLE, Since, Versioned

ROUTER, SYNTHESIZER, WATCHDOG = SYSTEM_ACTORS = ("router", "synthesizer", "watchdog")
TASK, SESSION = "task", "session"
"""The `step` of a message about a whole task, and of one for a session's journal."""
BREAKERS = "breakers"
"""The `step` of a message about a breaker."""
QUOTA = "quota"
"""The `step` of a message for a quota's journal."""

Priority: TypeAlias = Annotated[
    Literal["high", "normal", "low"], IGNORABLE, Since(2, values=("high",))
]


class Kept(Frozen, frozen=True):
    """A step's output from an earlier task. It stands if the step's name and input are the same."""

    name: str
    input_digest: str
    output: Json
    degraded: tuple[Failure, ...] = ()


class Outage(Frozen, frozen=True, omit_defaults=False):
    """A model or tool that is down, and that one of a task's agents waits for."""

    agent: str
    service: str
    """`model:NAME` or `tool:NAME`; or `quota:team` or `quota:tenant`, if all of it is lent."""
    reason: str
    since: float
    until: float
    """When the agent stops waiting, and the call fails."""


class Fork(Frozen, frozen=True):
    of: str
    kept: dict[str, Kept] = {}
    acted: tuple[str, ...] = ()
    """The `once` tools that have run, or may have, for the earlier task."""
    repeatable: Annotated[tuple[str, ...], IGNORABLE] = ()
    """The `idempotent` tools that have run, in case one has since been made `once`."""
    origin: Annotated[str | None, Since(2)] = None
    """The task that idempotency keys derive from, if any have been given out."""
    untrusted: Annotated[bool, Since(2)] = False
    """The kept outputs may hold untrusted text."""
    validated: Marks = {}
    citations: Annotated[tuple[Citation, ...], IGNORABLE] = ()
    undone: Annotated[tuple[str, ...], Since(2)] = ()
    """The idempotency keys of undone calls, which must not be used again."""
    standing: Annotated[tuple[str, ...], Since(2)] = ()
    """The keys of a completed task's calls. A repeat adds no effect, so it is not undone."""


# From a client to the router.


class Guarded(Frozen, frozen=True):
    """The team's input guard has run. The fields are set only if that was on arrival."""

    sent_digest: str | None = None
    """That of the request as sent, if it differs. Its client looks for it in the status."""
    refusal: Failure | None = None
    """The task fails with this, and its request has lost its input and history."""


class Submit(Frozen, frozen=True, tag="submit"):
    input: Json
    flow: str = "main"
    session: str | None = None
    after: str | None = None
    """The task submitted to the session just before this one, if known."""
    metadata: dict[str, Json] = {}
    history: tuple[Exchange, ...] = ()
    deadline_seconds: float | None = None
    fork: Fork | None = None
    files: StoredFiles = ()
    tenant: Annotated[str | None, Since(2)] = None
    priority: Priority = "normal"
    budget: Annotated[Amount | None, Since(2)] = None
    """It can only lower the team's."""
    batch: Annotated[bool, IGNORABLE] = False
    """The task is a row of a batch, so by default it waits out an outage."""
    if_busy: Annotated[IfBusy, Since(2)] = "queue"
    seen_ended: Annotated[tuple[str, ...], Since(2)] = ()
    """For `reject`: tasks of the session that the client has seen end."""
    guarded: Annotated[Guarded | None, IGNORABLE] = None


class Decide(Frozen, frozen=True, tag="decide"):
    question: str
    decision: Literal["approve", "reject", "retry"]
    value: Json | UnsetType = UNSET
    reason: str = ""
    files: StoredFiles = ()


class Cancel(Frozen, frozen=True, tag="cancel"):
    """From a client to the router, and from the router to an agent."""

    reason: str = ""


class SendSignal(Frozen, frozen=True, tag="signal"):
    __format_version__ = 2

    name: str
    value: Json = None
    key: str | None = None
    """Of the task's signals with one name and key, only the first counts."""
    files: StoredFiles = ()


class Erase(Frozen, frozen=True, tag="erase"):
    """Purge these tasks, or else a session's, or else a tenant's. The router answers `Erased`."""

    __format_version__ = 2

    tasks: tuple[str, ...] = ()
    session: str | None = None
    tenant: str | None = None
    dry_run: bool = False


# From the router to an agent.


class Forget(Frozen, frozen=True, tag="forget"):
    """Delete what the agent's tools keep for these tasks, and for this tenant."""

    __format_version__ = 2

    tasks: tuple[str, ...] = ()
    tenant: str | None = None


class Assign(Frozen, frozen=True, tag="assign"):
    input: Json
    timeout_seconds: float
    tools: tuple[str, ...] = ()
    delegates: tuple[str, ...] = ()
    deadline: float | None = None
    budget: Amount | None = None
    """The tightest budget or quota above it. If set, it must borrow before each call."""
    metadata: dict[str, Json] = {}
    history: tuple[Exchange, ...] = ()
    stands_in_for: str | None = None
    summary_tokens: int | None = None
    review: bool = False
    """The input is a tool call to approve or reject."""
    untrusted: bool = False
    """The task has read untrusted text, so a reference in the input may hold some."""
    rules: Annotated[dict[str, ToolRule], IGNORABLE] = {}
    """The router's rule for each of `tools`. A router of the first release sends none."""
    origin: Annotated[str | None, Since(2)] = None
    """In a fork, the task that idempotency keys derive from."""
    validated: Marks = {}
    tenant: Annotated[str | None, Since(2)] = None
    priority: Priority = "normal"
    batch: Annotated[bool, IGNORABLE] = False
    max_wait: Annotated[dict[str, float], IGNORABLE] = {}
    """As in the agent's rule."""
    summary: Annotated[Summary | None, Since(2)] = None
    """Of the turns before `history`."""
    remember: Annotated[bool, Since(2)] = False
    """Its result must list its calls, for the session's history."""
    handoffs: Annotated[tuple[str, ...], Since(2)] = ()
    hops_left: Annotated[int, Since(2)] = 0
    """Set with `handoffs`."""
    handed: Annotated[tuple[Handoff, ...], Since(2)] = ()
    """The handoffs by which the step has come to this agent, in this task."""
    step_agent: Annotated[str | None, Since(2)] = None
    """If the step has been handed off, its own agent, whose `output` and `guard` still hold."""
    quiet: Annotated[bool, Since(2)] = False
    """Its text must not be streamed."""
    undo: Annotated[str | None, Since(2)] = None
    """The tool whose call it must undo. The input has that call's `arguments` and `result`."""
    undone: Annotated[tuple[str, ...], Since(2)] = ()
    """As in the fork."""


class Loan(Frozen, frozen=True, tag="loan"):
    amount: Amount
    expires: Annotated[float | None, Since(2)] = None
    """Under a quota, the end of its period. What is left of the loan then goes back."""


class Grant(Frozen, frozen=True, tag="grant"):
    """Permission to start this call once, with these arguments."""

    call: str
    arguments: dict[str, Json]
    validated: Marks = {}


class Answer(Frozen, frozen=True, tag="answer"):
    """The result of a call that the agent did not run itself."""

    call: str
    output: Json = None
    failure: Failure | None = None
    untrusted: bool = False
    validated: Marks = {}


class Stop(Frozen, frozen=True, tag="stop"):
    """The assignment cannot go on, and must fail."""

    failure: Failure


class Wake(Frozen, frozen=True, tag="wake"):
    """The answer to `Wait`. It stays postponed in the agent's inbox until a try is worthwhile."""

    __format_version__ = 2

    call: str
    service: str
    due: float
    until: float
    """0 if the call must fail at once, because the step has a fallback."""
    spread_seconds: float
    tenant: str | None = None


# From an agent to the router.


class AssignmentReport(Frozen, frozen=True):
    """An assignment's totals so far. The highest `serial` is the newest."""

    serial: int = 0
    usage: Usage = Usage()
    charged: Amount = NOTHING
    """Usage, plus the full reservation of each call whose cost is not known."""
    returned: Amount = NOTHING
    parked_on: tuple[str, ...] = ()
    """The calls that it waits for, if it has nothing else to do."""
    untrusted: bool = False
    in_doubt: Annotated[tuple[str, ...], IGNORABLE] = ()
    """The `once` calls that failed with no proof that they did nothing."""
    stricter: Annotated[dict[str, ToolRule], Since(2)] = {}
    """The agent's own rule for each tool where that demands more than the router's."""
    outages: Annotated[tuple[Outage, ...], Since(2)] = ()
    model: Annotated[str | None, IGNORABLE] = None
    """The team file's name for the model that `usage` was spent on."""
    withdrawn: Annotated[tuple[str, ...], Since(2)] = ()
    """The calls whose questions need no answer any more."""
    warnings: Annotated[tuple[Failure, ...], Since(2)] = ()
    """Notes for `degraded` that count even if the assignment has been recalled."""
    failure: Annotated[Failure | None, Since(2)] = None
    """It has failed, and its step need not wait while it cancels its remote task."""


class FromAgent(Frozen, frozen=True, kw_only=True):
    report: AssignmentReport = AssignmentReport()


class Progress(FromAgent, frozen=True, tag="progress"):
    pass


class Borrow(FromAgent, frozen=True, tag="borrow"):
    amount: Amount


class Wait(FromAgent, frozen=True, tag="wait"):
    """A call is parked until its model or tool is back."""

    __format_version__ = 2

    call: str
    outage: Outage
    due: float
    """The earliest time for another try."""
    spread_seconds: float
    """Parked calls come back at random over this long."""
    fails_step: bool
    """If the call fails, so does the assignment."""


class Sleep(FromAgent, frozen=True, tag="sleep"):
    """Answer this call, with nothing, after this long."""

    __format_version__ = 2

    call: str
    seconds: float
    is_poll: bool = True
    """The agent is at work, and only keeping two calls apart."""


class AwaitSignal(FromAgent, frozen=True, tag="await_signal"):
    __format_version__ = 2

    call: str
    name: str
    timeout_seconds: float | None


class Delegate(FromAgent, frozen=True, tag="delegate"):
    call: str
    agent: str
    input: Json
    validated: Marks = {}


class AskHuman(FromAgent, frozen=True, tag="ask_human"):
    call: str
    question: str
    relayed: Annotated[RemoteQuestion | None, Since(2)] = None
    """Set if a remote agent asks. The answer is then the whole decision."""


class RequestAction(FromAgent, frozen=True, tag="request_action"):
    call: str
    tool: str
    source: str
    """The team file's name for the tool. One MCP server is the source of several."""
    arguments: dict[str, Json]
    parameters: dict[str, Json] | None = None
    """The arguments' schema, so that a bad edit is refused before it counts as a decision."""
    repeat: Annotated[bool, Since(2)] = False
    """The assignment has made this very call before, and it may have taken effect."""
    written: Annotated[str | None, IGNORABLE] = None
    """The digest of the call before validators, which may add an id that is new each time."""
    key: Annotated[str | None, Since(2)] = None
    """Its idempotency key, if it has an `undo`."""


class ActionEnded(FromAgent, frozen=True, tag="action_ended"):
    call: str
    start: int
    """Which grant of the call this is about, from 1."""
    outcome: ActionOutcome
    output: Json = None
    """Sent only if the router must cache it or may undo it, or if the outcome is late."""
    failure: Failure | None = None
    late: bool = False
    cache: bool = False
    key: Annotated[str | None, Since(2)] = None
    """As in the request. An edit of the arguments changes it."""
    validated: Marks = {}


class Finished(FromAgent, frozen=True, tag="finished"):
    status: Ending
    output: Json = None
    """For an assignment that did not complete, the last thing that its model said."""
    failure: Failure | None = None
    degraded: tuple[Failure, ...] = ()
    actions: dict[str, ActionOutcome] = {}
    validated: Marks = {}
    citations: Annotated[tuple[Citation, ...], IGNORABLE] = ()
    calls: Annotated[tuple[PastCall, ...], Since(2)] = ()
    handoff: Annotated[Handoff | None, Since(2)] = None
    """In place of an output."""
    unused_waits: Annotated[tuple[str, ...], Since(2)] = ()
    """The calls that waited for a signal, and did not pass one to the function."""


# Between the router and the watchdog.


class Alarm(Frozen, frozen=True, tag="alarm"):
    due: float


class Overdue(Frozen, frozen=True, tag="overdue"):
    due: float
    silent: tuple[str, ...] = ()


class ExportTrace(Frozen, frozen=True, tag="export_trace"):
    pass


class BreakerOpened(Frozen, frozen=True, tag="breaker_opened"):
    breaker: str


class Notify(Frozen, frozen=True, tag="notify"):
    """For the team's webhook."""

    event: str
    data: dict[str, Json]


Body: TypeAlias = (
    Submit
    | Decide
    | Cancel
    | SendSignal
    | Erase
    | Forget
    | Assign
    | Loan
    | Grant
    | Answer
    | Stop
    | Wake
    | Progress
    | Borrow
    | Wait
    | Sleep
    | AwaitSignal
    | Delegate
    | AskHuman
    | RequestAction
    | ActionEnded
    | Finished
    | Branches
    | CloseJoin
    | Joined
    | Alarm
    | Overdue
    | ExportTrace
    | BreakerOpened
    | Notify
    | SessionMessage
    | Draw
    | Drawn
    | DrawWaits
    | Repay
    | Tick
)


class Head(Frozen, frozen=True):
    """The end of a journal: its last entry's number and the hash of that entry's sealed bytes."""

    seq: int
    hash: str


class AgentMessage(Versioned, frozen=True, kw_only=True):
    id: str
    task: str
    step: str
    """The assignment or join that this is about, or `task` or `session`."""
    sender: str
    receiver: str
    body: Body
    trace_id: str
    span_id: str
    parent_id: str | None = None
    cause: str | None = None
    """The id of the message that led to this one. From a client, of a request that goes first."""
    hops: int = 0
    """How many delegations lie between the flow and this message."""
    time: float
    head: Head | None = None
    """The entry of the sender's journal that sent this. It shows if that journal is truncated."""
