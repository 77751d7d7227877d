"""The status record: all that a client needs to know of a task, without reading its journals."""

from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, Never, cast, get_args, overload

from msgspec.structs import replace
from typing_extensions import TypeVar

from callboard.contracts.base import Frozen, Json
from callboard.contracts.conversation import ActionOutcome, UndoOutcome
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.messages import SESSION, Fork, Head, Outage, Submit
from callboard.contracts.models import Citation
from callboard.contracts.usage import Usage
from callboard.contracts.values import digest
from callboard.contracts.versions import IGNORABLE, Since

T = TypeVar("T", default=Any, covariant=True)
TaskState = Literal["running", "waiting", "completed", "failed", "cancelled"]
QuestionKind = Literal["tool", "gate", "question", "unknown_outcome", "signal"]
ENDED = ("completed", "failed", "cancelled")
SESSION_BUSY = Failure(
    "session_busy",
    "The session has an unfinished task. Send this again once it has ended, or change `if_busy`.",
)
PURGED = "purged"
PURGING = "purging"
"""The label of a tombstone whose task may be partly erased. The next purge finishes it."""
LATEST_COPY_SECONDS = 3600.0
"""How long after a task is erased a process that was paused may still send a message about it."""


class Question(Frozen, frozen=True, kw_only=True):
    """Something for a person to decide, or a signal that is awaited."""

    id: str
    kind: Annotated[QuestionKind, Since(2, values=("signal",))]
    task: str
    step: str
    question: str
    reason: str = ""
    agent: str | None = None
    tool: str | None = None
    arguments: dict[str, Json] | None = None
    input: Json = None
    confidence: float | None = None
    alternatives: Json = None
    schema: dict[str, Json] | None = None
    """The JSON Schema that an answer must match."""
    advisory: bool = False
    """True if the task does not wait for the decision."""
    asked_at: float
    expires_at: float | None = None
    signal: Annotated[str | None, Since(2)] = None
    """The name of the signal."""
    approved_by: Annotated[tuple[str, ...], IGNORABLE] = ()
    """Who has already approved this call. If anyone has, its arguments cannot be edited."""


class Action(Frozen, frozen=True):
    """A call of a tool that has side effects."""

    agent: str
    tool: str
    arguments: dict[str, Json]
    outcome: ActionOutcome
    undo: Annotated[UndoOutcome | None, IGNORABLE] = None


class Spent(Frozen, frozen=True, omit_defaults=False):
    """One agent's part of a task's usage."""

    agent: str
    model: str | None
    """The team file's name for it. None if the agent's release did not report it."""
    usage: Usage


if TYPE_CHECKING:

    class _Output:
        """Types `Result.output` as `T | None`, but leaves that of a `Result[Any]` as `Any`."""

        @overload
        def __get__(self, result: "Result[Never]", owner: object) -> Any: ...
        @overload
        def __get__(self, result: "Result[T]", owner: object) -> T | None: ...
        def __get__(self, result: Any, owner: object) -> Any: ...
        def __set__(self, result: Any, value: Any) -> None: ...

else:
    _Output = Json


class Result(Frozen, Generic[T], frozen=True, kw_only=True, omit_defaults=False):
    """A task as it stands. `T` is the type of its output, once it has completed."""

    id: str
    status: TaskState
    output: _Output = cast("Any", None)
    error: Failure | None = None
    degraded: list[Failure] = []
    actions: list[Action] = []
    waiting_for: list[Question] = []
    usage: Usage = Usage()
    trace_id: str = ""
    citations: Annotated[list[Citation], IGNORABLE] = []
    outages: Annotated[list[Outage], IGNORABLE] = []
    wakes_at: Annotated[float | None, IGNORABLE] = None
    """When its next sleep ends."""

    def unwrap(self) -> T:
        """Return the output of a completed task. For any other, raise `TaskError`."""
        if self.status == "completed":
            return cast("T", self.output)
        if self.error:
            step = f" in {self.error.step}" if self.error.step else ""
            what = "was cancelled" if self.status == "cancelled" else f"failed{step}"
            raise TaskError(self, self.error.code, f"Task {self.id!r} {what}: {self.error.message}")
        asked = "".join(f" {question.question}" for question in self.waiting_for[:3])
        act = "Send it" if all(q.signal for q in self.waiting_for) else "Decide what it asks"
        cure = f"{act}, and run it again with this id." if asked else "Wait for it."
        raise TaskError(self, "unfinished", f"Task {self.id!r} is {self.status}.{asked} {cure}")


class TaskError(CallboardError):
    """A task has no output to give. `result` says why, and what it did."""

    def __init__(self, result: Result[Any], code: str, message: str) -> None:
        super().__init__(code, message)
        self.result, self.args = result, (result, code, message)


class Purged(Frozen, frozen=True, omit_defaults=False):
    """What a purge removed."""

    tasks: int = 0
    bytes: int = 0
    """The size of their journals, statuses and blobs."""
    kept: int = 0
    """Tasks that were chosen and left, because they are unfinished or have a later format."""


class Status(Frozen, frozen=True, kw_only=True):
    version: int
    task: str
    result: Result
    flow: str
    submitter: str
    request_digest: str
    """The digest of input, flow, session and tenant.

    The same id with another digest is an `id_conflict`.
    """
    opened_at: float
    updated_at: float
    session: str | None = None
    behind: str | None = None
    """The earlier task in the session that this one is queued behind.

    Far back in a queue it may have ended. The session's own status then names the current one.
    """
    goes_ahead: Annotated[bool, IGNORABLE] = False
    """It will get the turn even if the task that it is `behind` waits for a person."""
    due: float | None = None
    """When its next timeout or deadline falls."""
    reviews: list[Question] = []
    receipts: dict[str, Failure | None] = {}
    """Each client's message that has been applied, by id, with the refusal if there was one."""
    open_assignments: int = 0
    head: Head | None = None
    asked_nothing: Annotated[bool, IGNORABLE] = False
    """The task has never had a question."""
    tenant: Annotated[str | None, IGNORABLE] = None
    spent: Annotated[tuple[Spent, ...], IGNORABLE] = ()
    is_session: Annotated[bool, IGNORABLE] = False
    """This is a long queue's status, and not a task's. No listing has its label."""
    erased_at: Annotated[float | None, IGNORABLE] = None
    """On a tombstone, when the last of the task's data went. `purge --older-than` leaves some."""
    purged: bool = False
    guarded_digest: Annotated[str | None, IGNORABLE] = None
    """If the input guard changed the request on arrival, the digest of what it made of it."""
    signals: Annotated[list[Question], IGNORABLE] = []
    """The waits for signals. The first release could not read them in `waiting_for`."""
    is_asleep: Annotated[bool, IGNORABLE] = False
    """It is `running`, and has nothing to do before its `wakes_at`."""
    is_undoing: Annotated[bool, IGNORABLE] = False
    """An undo is under way. It can be one that began after the task's end."""
    checks_at: Annotated[float | None, IGNORABLE] = None
    """When it next looks whether a remote agent's question has been answered at the other end."""

    @property
    def full_result(self) -> Result:
        """The result as users see it."""
        waits = [*self.result.waiting_for, *self.signals]
        return replace(self.result, waiting_for=waits) if self.signals else self.result

    def is_for(self, digest: str) -> bool:
        """Whether the task is that of a request with this digest."""
        return digest in (self.request_digest, self.guarded_digest)

    @property
    def outages(self) -> list[Outage]:
        return self.result.outages

    @property
    def questions(self) -> list[Question]:
        return [*self.result.waiting_for, *self.reviews]

    @property
    def is_queued(self) -> bool:
        """Whether it waits for a router to open it, or for its turn in its session."""
        return self.result.status == "running" and (self.head is None or self.behind is not None)

    @property
    def is_at_rest(self) -> bool:
        """Whether the task has ended and every agent has reported, so no work is left."""
        return self.result.status in ENDED and not self.open_assignments

    def passing_text(self) -> list[tuple[str, ...]]:
        """Return the paths of the fields that hold users' text, unless this status is the last."""
        if self.is_at_rest and not self.reviews:
            return []
        result = self.result
        fields = ("output", "degraded", "actions", "waiting_for", "citations", "outages")
        paths: list[tuple[str, ...]] = [("result", f) for f in fields if getattr(result, f)]
        paths += [("result", "error", "message")] if result.error else []
        paths += [("receipts",)] if any(self.receipts.values()) else []
        return paths + [(name,) for name in ("reviews", "signals") if getattr(self, name)]

    def is_due(self, now: float) -> bool:
        return self.due is not None and self.due <= now

    @property
    def work_at(self) -> float | None:
        """When an idle task next needs its actors."""
        return min((time for time in (self.due, self.checks_at) if time is not None), default=None)

    def has_work(self, now: float) -> bool:
        return self.work_at is not None and self.work_at <= now

    def sleeps_past(self, time: float) -> bool:
        """Whether it is asleep, and no timer or deadline falls by then."""
        return self.is_asleep and not self.is_due(time)

    @property
    def label(self) -> str:
        """The label that listings filter on. A `+` marks a task with an open question."""
        if self.purged:
            return PURGED
        if self.is_session:
            return SESSION
        return self.result.status + ("+" if self.result.waiting_for or self.reviews else "")


def labels_of(state: TaskState | None = None) -> list[str]:
    """Return the labels of tasks in that state, or in any state."""
    states = [state] if state else get_args(TaskState)
    return [each + mark for each in states for mark in ("", "+")]


def request_digest(request: Submit) -> str:
    asked: tuple[Json, ...] = (request.input, request.flow, request.session)
    if request.tenant is not None:
        asked += (request.tenant,)
    if fork := request.fork:
        # Only the fields that every release writes, so that a fork's id outlasts an upgrade.
        return digest(*asked, Fork(fork.of, fork.kept, fork.acted))
    return digest(*asked)
