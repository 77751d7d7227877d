"""What the router knows about a task. Only the functions registered with `evolve` change it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from callboard.actors.runtime.turn import Evolver
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import ActionOutcome, AssignmentReport, Exchange
from callboard.contracts.plan import Plan, ToolEffect, ToolRule
from callboard.contracts.usage import NOTHING, Amount, Usage

if TYPE_CHECKING:
    from callboard.actors.router.node import Node


@dataclass(slots=True, eq=False)
class Pool:
    """One budget: the task's, or an assignment's together with its delegates."""

    name: str
    limit: Amount
    committed: Amount = NOTHING
    """Spent or lent. This is what never passes the limit."""
    charged: Amount = NOTHING
    live: Amount = NOTHING
    """Lent to assignments that are expected to return what they do not use."""
    warned: bool = False


@dataclass(slots=True)
class ActionState:
    request: e.ActionRequested
    agent: str
    arguments: dict[str, Json]
    effect: ToolEffect
    """The stricter of the plan's and the agent's own."""
    outcome: ActionOutcome = "requested"
    approvals: int = 0
    starts: int = 0
    in_doubt: bool = False
    """It failed, with no proof that it did nothing."""


@dataclass(slots=True)
class Assignment:
    id: str
    agent: str
    step: str
    hops: int
    pools: tuple[Pool, ...]
    report: AssignmentReport = field(default_factory=AssignmentReport)
    lent: Amount = NOTHING
    calls: set[str] = field(default_factory=set)
    """Those that wait for the router's answer."""
    actions: dict[str, ActionState] = field(default_factory=dict)
    stricter: dict[str, list[ToolRule]] = field(default_factory=dict)
    """The agent's own rules, where its replicas have reported any stricter than the plan's."""
    recalled: bool = False
    silent: bool = False
    """No further report is expected, so what it still holds counts as spent."""

    @property
    def parked(self) -> bool:
        """It can do nothing until the router answers."""
        waits = self.report.parked_on
        return bool(waits) and not self.recalled and self.calls.issuperset(waits)


@dataclass(slots=True)
class TaskState:
    opened: e.TaskOpened | None = None
    opened_at: float = 0
    updated_at: float = 0
    behind: str | None = None
    queued_serial: int = 0
    admitted: bool = False
    history: tuple[Exchange, ...] = ()
    cancels: list[e.CancelRequested] = field(default_factory=list)
    decided: e.TaskDecided | None = None
    decided_at: float = 0
    ended: bool = False
    partial: Json = None
    receipts: dict[str, Failure | None] = field(default_factory=dict)
    degraded: list[e.Degraded] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    untrusted: bool = False
    validated: dict[str, str] = field(default_factory=dict)

    nodes: dict[str, Node[Any]] = field(default_factory=dict)
    """The steps under way. A finished step leaves nothing here, so turns do not slow down."""
    timers: dict[str, float] = field(default_factory=dict)
    alarm: float | None = None
    questions: dict[str, e.QuestionAsked] = field(default_factory=dict)
    closed_questions: set[str] = field(default_factory=set)

    assignments: dict[str, Assignment] = field(default_factory=dict)
    unsettled: dict[str, Assignment] = field(default_factory=dict)
    """Closed, but a process that was thought dead may yet say what it used or did."""
    pool: Pool | None = None
    borrowers: dict[str, Amount] = field(default_factory=dict)
    actions: list[ActionState] = field(default_factory=list)
    """Those that can change the world, which the result lists."""
    doubted: dict[str, list[ActionState]] = field(default_factory=dict)
    """Calls whose outcome has ever been unknown or in doubt, by their tool and arguments."""
    cached: dict[str, e.ResultCached] = field(default_factory=dict)
    work_under_way: dict[str, str] = field(default_factory=dict)
    work_done: dict[str, e.StepEnded] = field(default_factory=dict)

    @property
    def opening(self) -> e.TaskOpened:
        assert self.opened
        return self.opened

    @property
    def plan(self) -> Plan:
        assert self.opened and self.opened.plan
        return self.opened.plan

    def rule_of(self, source: str) -> ToolRule:
        """The plan's rule. In a fork, a tool that ran as `once` stays so."""
        rule, fork = self.plan.tools[source], self.opening.request.fork
        return replace(rule, effect="once") if fork and source in fork.acted else rule

    @property
    def deadline(self) -> float | None:
        if not self.opened or not self.opened.plan:
            return None
        asked, planned = self.opened.request.deadline_seconds, self.opened.plan.deadline_seconds
        seconds = min(asked, planned) if asked and planned else asked or planned
        return self.opened_at + seconds if seconds else None


evolve: Evolver[TaskState] = Evolver()
