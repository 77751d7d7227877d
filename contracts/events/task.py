"""What the router records about a task. The events of `action.py` are exported here too."""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeAlias

from callboard.contracts.base import Frozen, Json
from callboard.contracts.conversation import (
    Ending,
    Exchange,
    Handoff,
    PastCall,
    StoredFiles,
    Summary,
)
from callboard.contracts.errors import Failure
from callboard.contracts.events.action import ActionApproved as ActionApproved
from callboard.contracts.events.action import ActionGranted as ActionGranted
from callboard.contracts.events.action import ActionRequested as ActionRequested
from callboard.contracts.events.action import ActionSettled as ActionSettled
from callboard.contracts.events.action import ResultCached as ResultCached
from callboard.contracts.events.action import ResultKept as ResultKept
from callboard.contracts.events.action import UndoEnded as UndoEnded
from callboard.contracts.events.action import UndoStarted as UndoStarted
from callboard.contracts.join_messages import Joined
from callboard.contracts.messages import Answer, Assign, AssignmentReport, Grant, SendSignal, Submit
from callboard.contracts.models import Citation
from callboard.contracts.plan import Plan
from callboard.contracts.quota_messages import Draw, Drawn, DrawWaits
from callboard.contracts.session_messages import Holders
from callboard.contracts.status import Question
from callboard.contracts.usage import Amount
from callboard.contracts.validated import Marks
from callboard.contracts.versions import IGNORABLE, Since
from callboard.contracts.waits import SIGNALLED


class TaskOpened(Frozen, frozen=True, tag="task.opened.v1"):
    request: Submit
    submitter: str
    trace_id: str
    plan: Plan | None
    """None if the team has no such flow."""
    parent_span_id: str | None = None
    """The caller's span, if the task is part of a larger trace."""


class TaskQueued(Frozen, frozen=True, tag="task.queued.v1"):
    behind: str
    serial: int = 0


class TaskAdmitted(Frozen, frozen=True, tag="task.admitted.v1"):
    history: tuple[Exchange, ...] = ()
    summary: Annotated[Summary | None, Since(2)] = None
    holders: Holders = {}


class WayRequested(Frozen, frozen=True, tag="task.way_requested.v1"):
    """Another task of the session wants the turn, as soon as this one waits for a person."""

    __format_version__ = 2


class TaskSteppedAside(Frozen, frozen=True, tag="task.stepped_aside.v1"):
    __format_version__ = 2


class MessageWithheld(Frozen, frozen=True, tag="task.message_withheld.v1"):
    """To be sent once the task has its session's turn again."""

    __format_version__ = 2

    assignment: str
    body: Assign | Grant | Answer


class TaskReadmitted(Frozen, frozen=True, tag="task.readmitted.v1"):
    __format_version__ = 2


class CancelRequested(Frozen, frozen=True, tag="task.cancel_requested.v1"):
    by: str
    trusted: bool
    reason: str = ""


class TaskDecided(Frozen, frozen=True, tag="task.decided.v1"):
    """The outcome is settled. The task ends when its cancelled assignments have reported."""

    status: Ending
    output: Json = None
    failure: Failure | None = None


class TaskEnded(Frozen, frozen=True, tag="task.ended.v1"):
    status: Ending


class RequestApplied(Frozen, frozen=True, tag="task.request_applied.v1"):
    message: str
    refusal: Failure | None = None


class Degraded(Frozen, frozen=True, tag="task.degraded.v1"):
    step: str
    note: Failure


class AlarmSet(Frozen, frozen=True, tag="task.alarm_set.v1"):
    due: float


class AlarmRang(Frozen, frozen=True, tag="task.alarm_rang.v1"):
    silent: tuple[str, ...] = ()


class StepStarted(Frozen, frozen=True, tag="step.started.v1"):
    step: str
    """The parent's id, a dash and the step's index. It is the same in every run of this path."""
    parent: str | None
    at: int
    """The step's position in the plan's table."""
    slot: int
    """Which child of its parent: an index or round, or a negative number for a special role."""
    kind: str
    name: str
    input: Json


class StepEnded(Frozen, frozen=True, tag="step.ended.v1"):
    step: str
    status: Ending
    output: Json = None
    failure: Failure | None = None
    kept: bool = False
    """The output was taken from the task that this one is a fork of."""


class TimerSet(Frozen, frozen=True, tag="step.timer_set.v1"):
    step: str
    due: float | None


class ItemsListed(Frozen, frozen=True, tag="step.items_listed.v1"):
    step: str
    items: list[Json]


class RoundJudged(Frozen, frozen=True, tag="step.round_judged.v1"):
    step: str
    score: float | None
    best: bool


class LoopStopped(Frozen, frozen=True, tag="step.loop_stopped.v1"):
    step: str
    reason: Literal["met", "plateau", "max_rounds"]


class JoinOpened(Frozen, frozen=True, tag="join.opened.v1"):
    step: str
    join: str
    total: int


class BranchesSent(Frozen, frozen=True, tag="join.branches_sent.v1"):
    step: str


class JoinClosed(Frozen, frozen=True, tag="join.closed.v1"):
    step: str


class JoinDecided(Frozen, frozen=True, tag="join.decided.v1"):
    step: str
    verdict: Joined


class Dispatched(Frozen, frozen=True, tag="assignment.dispatched.v1"):
    step: str
    assignment: str
    agent: str
    attempt: int = 0
    """0 for the step's own agent, then the place in its fallback list."""


class HandedOff(Frozen, frozen=True, tag="step.handed_off.v1"):
    __format_version__ = 2

    step: str
    handoff: Handoff


class HolderResumed(Frozen, frozen=True, tag="step.holder_resumed.v1"):
    """The step starts with this agent, after a handoff in an earlier task of the session."""

    __format_version__ = 2

    step: str
    agent: str


class Reported(Frozen, frozen=True, tag="assignment.reported.v1"):
    assignment: str
    report: AssignmentReport


class Recalled(Frozen, frozen=True, tag="assignment.recalled.v1"):
    """The router no longer wants the result, and grants the assignment nothing more."""

    assignment: str
    silent: bool = False
    """True if the agent is not responding, so the router does not wait for its last report."""


class AssignmentClosed(Frozen, frozen=True, tag="assignment.closed.v1"):
    assignment: str
    status: Ending
    failure: Failure | None = None
    partial: Json = None
    validated: Marks = {}
    citations: Annotated[tuple[Citation, ...], IGNORABLE] = ()
    calls: Annotated[tuple[PastCall, ...], Since(2)] = ()


class LoanRequested(Frozen, frozen=True, tag="budget.requested.v1"):
    assignment: str
    amount: Amount


class LoanGranted(Frozen, frozen=True, tag="budget.granted.v1"):
    assignment: str
    amount: Amount
    quotas: Annotated[tuple[str, ...], Since(2)] = ()
    """The journals of the quotas whose shares it comes from."""


class LoanRefused(Frozen, frozen=True, tag="budget.refused.v1"):
    assignment: str
    failure: Failure


class BudgetWarned(Frozen, frozen=True, tag="budget.warned.v1"):
    pool: str
    """`task`, or the agent whose budget it is."""
    spent: Amount
    limit: Amount
    assignment: str
    level: int
    """Which of the assignment's enclosing budgets it is, counted from the outermost."""


class ShareRequested(Frozen, frozen=True, tag="share.requested.v1"):
    __format_version__ = 2

    draw: Draw


class ShareAwaited(Frozen, frozen=True, tag="share.awaited.v1"):
    __format_version__ = 2

    notice: DrawWaits


class ShareAnswered(Frozen, frozen=True, tag="share.answered.v1"):
    __format_version__ = 2

    answer: Drawn


class ShareRepaid(Frozen, frozen=True, tag="share.repaid.v1"):
    __format_version__ = 2

    journal: str


class CallHeard(Frozen, frozen=True, tag="call.heard.v1"):
    """An assignment waits for the router to answer this call."""

    assignment: str
    call: str
    validated: Marks = {}


class CallTimerSet(Frozen, frozen=True, tag="call.timer_set.v1"):
    """The call is answered at this time, if it has not been before."""

    __format_version__ = 2

    assignment: str
    call: str
    due: float
    is_poll: bool = True


class CallAnswered(Frozen, frozen=True, tag="call.answered.v1"):
    assignment: str
    call: str
    refusal: Failure | None = None


class Delegated(Frozen, frozen=True, tag="call.delegated.v1"):
    """The call waits for this step, which may have been started for an earlier call."""

    assignment: str
    call: str
    step: str
    work: str
    """The digest of the agent and its input."""


class SignalReceived(Frozen, frozen=True, tag="signal.received.v1"):
    __format_version__ = 2

    id: str
    signal: SendSignal
    by: str
    sent_at: float


class SignalTaken(Frozen, frozen=True, tag="signal.taken.v1"):
    __format_version__ = 2

    id: str
    question: str | None
    """The wait that it ends. None if its sender turned out to have no right to the task."""


class SignalReturned(Frozen, frozen=True, tag="signal.returned.v1"):
    """The wait that took a signal never passed it to its function, so it is kept again."""

    __format_version__ = 2

    assignment: str
    call: str


Purpose = Literal[
    "gate", "arbiter", "fallback", "approval", "unknown_outcome", "question", "signal", "remote"
]


class QuestionAsked(Frozen, frozen=True, tag="question.asked.v1"):
    question: Question
    purpose: Annotated[Purpose, Since(2, values=("signal", "remote"))]
    step: str
    assignment: str | None = None
    call: str | None = None


class QuestionClosed(Frozen, frozen=True, tag="question.closed.v1"):
    question: str
    decision: Literal["approve", "reject", "retry", "withdrawn", "timeout"]
    by: str | None = None
    reason: str = ""
    files: StoredFiles = ()

    def shown_decision(self, beside: Iterable[object]) -> str:
        """Return the decision as people see it, given the other events of its entry."""
        taken = (event.question for event in beside if isinstance(event, SignalTaken))
        return SIGNALLED if self.question in taken else self.decision


TaskEvent: TypeAlias = (
    TaskOpened
    | TaskQueued
    | TaskAdmitted
    | WayRequested
    | TaskSteppedAside
    | MessageWithheld
    | TaskReadmitted
    | CancelRequested
    | TaskDecided
    | TaskEnded
    | RequestApplied
    | Degraded
    | AlarmSet
    | AlarmRang
    | StepStarted
    | StepEnded
    | TimerSet
    | ItemsListed
    | RoundJudged
    | LoopStopped
    | JoinOpened
    | BranchesSent
    | JoinClosed
    | JoinDecided
    | Dispatched
    | HandedOff
    | HolderResumed
    | Reported
    | Recalled
    | AssignmentClosed
    | LoanRequested
    | LoanGranted
    | LoanRefused
    | BudgetWarned
    | ShareRequested
    | ShareAwaited
    | ShareAnswered
    | ShareRepaid
    | CallHeard
    | CallTimerSet
    | CallAnswered
    | Delegated
    | ActionRequested
    | ActionApproved
    | ActionGranted
    | ActionSettled
    | ResultKept
    | UndoStarted
    | UndoEnded
    | ResultCached
    | SignalReceived
    | SignalTaken
    | SignalReturned
    | QuestionAsked
    | QuestionClosed
)
