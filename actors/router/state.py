"""What the router knows about a task. It changes only when `evolve.py` applies an event."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from callboard.actors.router.step_ids import DELEGATE, REVIEWER, SUMMARISER, UNDO, UNDO_PREFIX
from callboard.contracts.base import Json
from callboard.contracts.conversation import (
    ActionOutcome,
    Exchange,
    Handoff,
    PastCall,
    Summary,
    UndoOutcome,
)
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import AssignmentReport
from callboard.contracts.models import Citation
from callboard.contracts.plan import BaseStep, Plan, ToolEffect, ToolRule
from callboard.contracts.quota_messages import Draw, DrawWaits
from callboard.contracts.usage import NOTHING, Amount, Usage

T = TypeVar("T", bound=BaseStep, covariant=True)


class StepState(Generic[T]):
    """A running step's data, and how events change it. `turn.Node` adds the step's decisions."""

    def __init__(self, started: e.StepStarted, step: T, parent: StepState[Any] | None) -> None:
        self.id, self.slot, self.label = started.step, started.slot, started.name
        self.started, self.input = started, started.input
        self.step = step
        self.parent = parent
        self.handoffs: list[Handoff] = []
        above = parent.hops + len(parent.handoffs) if parent else 0
        self.hops: int = above + (started.slot in (DELEGATE, REVIEWER, SUMMARISER, UNDO))
        """How many delegations, reviews and handoffs lie above it. The flow's own steps have 0."""
        self.children: dict[str, None] = {}
        """The ids of its running children, as an ordered set."""
        self.questions: dict[str, None] = {}
        """The ids of the questions that it waits for, as an ordered set."""
        self.names: dict[str, Json] = {}
        """Its finished children's outputs, by name. Its parent inherits them when it ends."""
        self.setup()

    def setup(self) -> None:
        """Initialise the attributes that this kind of step adds."""

    def apply(self, event: Any) -> None:
        """Apply an event that only this kind of step records."""
        raise NotImplementedError

    def apply_child_started(self, child: StepState[Any]) -> None:
        """Update this step, or the child, before the child runs."""

    def apply_child_ended(self, child: StepState[Any], ended: e.StepEnded) -> None:
        if ended.status == "completed":
            self.names |= child.bindings(ended.output)

    def apply_ended(self, state: TaskState, ended: e.StepEnded) -> None:
        """Save in the task's state whatever must outlive this step."""

    def bindings(self, output: Json) -> dict[str, Json]:
        """Return the names that this step passes to its parent when it completes."""
        return {**self.names, self.step.name: output} if self.step.name else self.names

    def awaits_verdict(self) -> bool:
        """Whether the synthesizer owes this step an answer."""
        return False

    def failure(self, code: str, message: str) -> Failure:
        return Failure(code, message, self.label)


@dataclass(slots=True, eq=False)
class Pool:
    """One budget: the task's, or that of an assignment and its delegates. See `budget.py`."""

    name: str
    limit: Amount
    committed: Amount = NOTHING
    """The amount spent or on loan. It never exceeds the limit."""
    charged: Amount = NOTHING
    returnable: Amount = NOTHING
    """The unspent part of the loans to assignments that are still expected to report."""
    warned: bool = False


@dataclass(slots=True)
class Share:
    """What the task holds of one quota. See `shares.py`."""

    pool: Pool
    """Its limit is the sum of the slices."""
    slices: list[str] = field(default_factory=list)
    is_scarce: bool = False
    drawn_at: float = 0


@dataclass(slots=True)
class ActionState:
    """A tool call that needs a grant. See `actions.py`."""

    request: e.ActionRequested
    agent: str
    arguments: dict[str, Json]
    effect: ToolEffect
    """The stricter of the effect in the plan and the effect that the agent declares."""
    outcome: ActionOutcome = "requested"
    approvals: int = 0
    starts: int = 0
    """How many times it has been granted."""
    granted_as: int = 0
    """The place of its last grant among the task's. An approval can make it late."""
    in_doubt: bool = False
    """The call failed, with no proof that it had no effect."""
    key: str | None = None
    """Its idempotency key, if it has an `undo`."""
    kept: e.ResultKept | None = None
    has_twin: bool = False
    """An earlier start took effect after all, and is listed as an action of its own."""
    is_given_up: bool = False
    """A person was asked about its unknown outcome, and stopped the step."""
    undo: UndoOutcome | None = None


@dataclass(slots=True)
class Assignment:
    id: str
    agent: str
    step: str
    hops: int
    pools: tuple[Pool, ...]
    """The budgets that it draws on, outermost first."""
    report: AssignmentReport = field(default_factory=AssignmentReport)
    lent: Amount = NOTHING
    shares: tuple[Pool, ...] = ()
    """The pools of the shares that its latest loan came from."""
    calls: set[str] = field(default_factory=set)
    """The ids of its calls that wait for the router's answer."""
    actions: dict[str, ActionState] = field(default_factory=dict)
    stricter: dict[str, list[ToolRule]] = field(default_factory=dict)
    """By tool, the rules that the agent's replicas report as stricter than the plan's."""
    signals: dict[str, e.SignalReceived] = field(default_factory=dict)
    """Those that its waits have taken, by call."""
    recalled: bool = False
    """The router does not want its result, and grants it nothing more."""
    silent: bool = False
    """No further report is expected, so its outstanding loan counts as spent."""

    @property
    def is_undo(self) -> bool:
        return self.step.startswith(UNDO_PREFIX)

    @property
    def parked(self) -> bool:
        """Whether the assignment can do nothing until the router answers."""
        waits = self.report.parked_on
        return bool(waits) and not self.recalled and self.calls.issuperset(waits)


@dataclass(slots=True)
class TaskState:
    opened: e.TaskOpened | None = None
    opened_at: float = 0
    updated_at: float = 0
    """The time of the latest event, including the one that is being applied."""
    behind: str | None = None
    """The task of the same session that this one is queued behind."""
    queued_serial: int = 0
    admitted: bool = False
    is_screened: bool = False
    must_make_way: bool = False
    is_aside: bool = False
    """It has given up its session's turn, and not had it back."""
    yields: int = 0
    withheld: list[e.MessageWithheld] = field(default_factory=list)
    session_history: tuple[Exchange, ...] = ()
    summary: Summary | None = None
    new_summary: Summary | None = None
    holders: dict[str, str] = field(default_factory=dict)
    new_holders: dict[str, str] = field(default_factory=dict)
    """The changes to `holders` that the session has yet to be told of."""
    calls: dict[str, list[PastCall]] = field(default_factory=dict)
    """By agent, the calls for the session's history."""
    cancels: list[e.CancelRequested] = field(default_factory=list)
    decided: e.TaskDecided | None = None
    decided_at: float = 0
    ended: bool = False
    partial: Json = None
    """The latest output, which is the result if the task is cancelled or passes its deadline."""
    receipts: dict[str, Failure | None] = field(default_factory=dict)
    """The ids of clients' requests that have been handled, each with its refusal or None."""
    degraded: list[e.Degraded] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    spent: dict[tuple[str, str | None], Usage] = field(default_factory=dict)
    """`usage`, by agent and model."""
    untrusted: bool = False
    validated: dict[str, str] = field(default_factory=dict)
    decided_files: list[Json] = field(default_factory=list)
    """The files that people gave with their decisions."""
    citations: dict[Citation, None] = field(default_factory=dict)

    nodes: dict[str, StepState[Any]] = field(default_factory=dict)
    """The running steps. Finished steps are removed, so turns do not slow down in a long task."""
    timers: dict[str, float] = field(default_factory=dict)
    call_timers: dict[tuple[str, str], e.CallTimerSet] = field(default_factory=dict)
    """By assignment and call."""
    signals: dict[str, e.SignalReceived] = field(default_factory=dict)
    """Those that no wait has taken yet, oldest first."""
    signal_keys: set[tuple[str, str | None]] = field(default_factory=set)
    alarm: float | None = None
    questions: dict[str, e.QuestionAsked] = field(default_factory=dict)
    closed_questions: set[str] = field(default_factory=set)

    assignments: dict[str, Assignment] = field(default_factory=dict)
    unsettled: dict[str, Assignment] = field(default_factory=dict)
    """Closed assignments for which a process presumed dead may still report usage or outcomes."""
    pool: Pool | None = None
    loan_requests: dict[str, Amount] = field(default_factory=dict)
    shares: dict[str, Share] = field(default_factory=dict)
    draws: dict[str, Draw] = field(default_factory=dict)
    """The unanswered requests for a slice. These and `shares` go by the quota's journal."""
    awaited_share: tuple[DrawWaits, float] | None = None
    """The draw that a quota has queued, and since when."""
    slices_seen: set[tuple[str, str]] = field(default_factory=set)
    actions: list[ActionState] = field(default_factory=list)
    """The calls that can have side effects. The task's result lists them."""
    grants: int = 0
    has_undos: bool = False
    undos_started: int = 0
    undone_keys: dict[str, UndoOutcome] = field(default_factory=dict)
    doubted: dict[str, list[ActionState]] = field(default_factory=dict)
    """Calls whose outcome has ever been unknown or in doubt, by their tool and arguments."""
    cached: dict[str, e.ResultCached] = field(default_factory=dict)
    running_work: dict[str, str] = field(default_factory=dict)
    """The ids of running delegate steps, by the digest of their agent and input."""
    ended_work: dict[str, e.StepEnded] = field(default_factory=dict)

    def assignment(self, id: str) -> Assignment:
        """Return an assignment that is open, or closed but unsettled."""
        return self.assignments.get(id) or self.unsettled[id]

    def action(
        self,
        about: e.ActionApproved
        | e.ActionGranted
        | e.ActionSettled
        | e.ResultKept
        | e.QuestionAsked,
    ) -> ActionState:
        """Return the action that an event is about."""
        return self.assignment(about.assignment or "").actions[about.call or ""]

    def is_waiting(self) -> bool:
        """Whether the task has nothing to do, and a person or a signal could change that."""
        asks = any(not asked.question.advisory for asked in self.questions.values())
        return asks and self._is_idle()

    def is_asleep(self) -> bool:
        """Whether the task has nothing to do, and only time can change that."""
        return self.wakes_at is not None and self._is_idle() and not self.is_waiting()

    def is_suspended(self) -> bool:
        return self.is_waiting() or self.is_asleep()

    def _is_idle(self) -> bool:
        return (
            all(each.parked or each.silent for each in self.assignments.values())
            and not any(node.awaits_verdict() for node in self.nodes.values())
            and not any(map(self._is_at_work, self.call_timers.values()))
        )

    def _is_at_work(self, timer: e.CallTimerSet) -> bool:
        """A remote agent's checks go on beside its question, and are not what it waits for."""
        return timer.is_poll and timer.call in self.assignments[timer.assignment].report.parked_on

    @property
    def wakes_at(self) -> float | None:
        if not (self.timers or self.call_timers):
            return None
        steps = (due for id, due in self.timers.items() if self.nodes[id].started.kind == "sleep")
        calls = (timer.due for timer in self.call_timers.values() if not timer.is_poll)
        return min((*steps, *calls), default=None)

    @property
    def checks_at(self) -> float | None:
        """When a remote agent whose question is open is next checked. 0 while it is."""
        asking = {q.assignment for q in self.questions.values() if q.purpose == "remote"}
        latest = {t.assignment: t.due for t in self.call_timers.values()} if asking else {}
        return min((latest.get(each or "", 0) for each in asking), default=None)

    def dues(self, *, checks: bool) -> list[float]:
        """When each of its timers, approvals, waits and its deadline falls."""
        asking = {q.assignment for q in self.questions.values() if q.purpose == "remote"}
        deadline = None if self.decided else self.deadline
        ends = [deadline, *(each.question.expires_at for each in self.approvals + self.waits)]
        ends += [t.due for t in self.call_timers.values() if checks or t.assignment not in asking]
        return [*self.timers.values(), *filter(None, ends)]

    @property
    def waits(self) -> list[e.QuestionAsked]:
        return [asked for asked in self.questions.values() if asked.purpose == "signal"]

    @property
    def approvals(self) -> list[e.QuestionAsked]:
        return [asked for asked in self.questions.values() if asked.purpose == "approval"]

    @property
    def history(self) -> tuple[Exchange, ...]:
        return self.session_history + self.opening.request.history

    @property
    def known_flow(self) -> str | None:
        """The flow's name, or None if the team has no such flow and the name is arbitrary text."""
        return self.opening.request.flow if self.opening.plan else None

    @property
    def opening(self) -> e.TaskOpened:
        assert self.opened
        return self.opened

    @property
    def plan(self) -> Plan:
        assert self.opened and self.opened.plan
        return self.opened.plan

    def rule_of(self, source: str) -> ToolRule:
        """Return the plan's rule for a tool. In a fork, one that ran as `once` stays `once`."""
        rule, fork = self.plan.tools[source], self.opening.request.fork
        return replace(rule, effect="once") if fork and source in fork.acted else rule

    @property
    def deadline(self) -> float | None:
        if not self.opened or not self.opened.plan:
            return None
        asked, planned = self.opened.request.deadline_seconds, self.opened.plan.deadline_seconds
        seconds = min(asked, planned) if asked and planned else asked or planned
        return self.opened_at + seconds if seconds else None
