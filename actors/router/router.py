"""The router's behaviour: dispatches each message, then runs the checks that end every turn."""

from collections.abc import Callable, Mapping
from functools import partial

from callboard.actors.router import (
    actions,
    alarms,
    assignments,
    budget,
    delegation,
    lifecycle,
    notices,
    outages,
    questions,
    relaying,
    shares,
    signals,
    sleeps,
    undoing,
)
from callboard.actors.router.evolve import evolve
from callboard.actors.router.session import membership
from callboard.actors.router.state import Assignment, TaskState
from callboard.actors.router.status import status_of
from callboard.actors.router.steps.joining import awaiting
from callboard.actors.router.turn import RouterTurn
from callboard.actors.runtime.turn import Behaviour, Broken, Input
from callboard.contracts import messages as m
from callboard.contracts.events import task as e
from callboard.contracts.join_messages import Joined
from callboard.contracts.plan import Plan
from callboard.contracts.quota_messages import Drawn, DrawWaits
from callboard.contracts.quotas import Quotas
from callboard.contracts.remote import RemoteQuestion
from callboard.contracts.session_messages import Admit, Interrupt, MakeWay, Queued, Readmit
from callboard.contracts.values import digest

STATUS_REFRESH_SECONDS = 2
PROMPTLY_LISTED_ACTIONS = 50
"""A status lists every action, so rewriting it for each action has quadratic cost."""
_ACTION_EVENTS = {e.ActionGranted, e.ActionSettled}
_STATUS_EVENTS = {
    e.TaskOpened,
    e.TaskQueued,
    e.TaskAdmitted,
    e.TaskReadmitted,
    e.TaskEnded,
    e.RequestApplied,
    e.QuestionAsked,
    e.QuestionClosed,
    e.JoinClosed,
    e.UndoEnded,
}
"""The events after which the status is rewritten at once."""


class Router(Behaviour[TaskState]):
    evolve = staticmethod(evolve)
    status = staticmethod(status_of)
    opening_messages = (m.Submit,)
    follows_the_clock = True

    def __init__(
        self,
        plans: Mapping[str, Plan],
        *,
        quotas: Quotas | None = None,
        tracing: bool = False,
        webhook: bool = False,
        on_ending: Callable[[str, str | None, float], None] = lambda task, flow, opened_at: None,
    ) -> None:
        """`on_ending` gets a task's id, flow and opening time, before its last entry is stored."""
        self.new_turn = partial(RouterTurn, quotas=quotas or Quotas())
        self._plans, self._on_ending = plans, on_ending
        self._tracing, self._webhook = tracing, webhook

    def initial(self) -> TaskState:
        return TaskState()

    def is_over(self, state: TaskState) -> bool:
        return state.ended

    def is_waiting(self, state: TaskState) -> bool:
        return state.is_suspended()

    def trace_id(self, state: TaskState) -> str | None:
        return state.opened.trace_id if state.opened else None

    def priority(self, state: TaskState) -> m.Priority:
        return state.opened.request.priority if state.opened else "normal"

    def decide(self, turn: RouterTurn, input: Input) -> None:
        state = turn.state
        was_waiting, had_ended, updated_at = state.is_waiting(), state.ended, state.updated_at
        awaited, sleep = state.awaited_share, _sleep_of(state)
        alarms.enforce_deadline(turn, turn.now)
        if isinstance(input, m.AgentMessage):
            self._on_message(turn, input)
        elif isinstance(input, Broken):
            _on_broken(turn, input)
        turn.run_deferred()
        signals.offer_returned(turn)
        is_undoing = undoing.advance(turn)
        budget.lend(turn)
        membership.keep_to_turn(turn)
        if not is_undoing:
            lifecycle.end_if_ready(turn, tracing=self._tracing)
        alarms.arm(turn)
        if self._webhook:
            notices.notify(turn, was_waiting=was_waiting)
        if state.ended and not had_ended:
            self._on_ending(turn.task, state.known_flow, state.opened_at)
        few_actions = len(state.actions) <= PROMPTLY_LISTED_ACTIONS
        turn.status_changed = bool(turn.events) and (
            turn.status_changed
            or state.ended
            or any(type(event) in _STATUS_EVENTS for event in turn.events)
            or (few_actions and any(type(event) in _ACTION_EVENTS for event in turn.events))
            or state.is_waiting() != was_waiting
            or state.awaited_share != awaited
            or _sleep_of(state) != sleep
            or turn.now // STATUS_REFRESH_SECONDS != updated_at // STATUS_REFRESH_SECONDS
        )

    def _on_message(self, turn: RouterTurn, message: m.AgentMessage) -> None:
        state = turn.state
        match body := message.body:
            case m.FromAgent():
                if assignment := _own_assignment(state, message.sender, message.step):
                    _on_agent_message(turn, assignment, body)
                    actions.ask_if_stranded(turn, assignment)
            case m.Submit():
                lifecycle.submitted(turn, message, body, self._plans)
            case Joined():
                if node := awaiting(state, message.step):
                    node.joined(turn, body)
            case m.Overdue():
                alarms.rang(turn, body)
                if state.draws and not state.decided:
                    shares.ask_again(turn)
                for assignment in state.assignments.values():
                    actions.ask_if_stranded(turn, assignment)
            case Drawn() if state.opened:
                shares.drawn(turn, body)
            case DrawWaits() if state.opened:
                shares.note_wait(turn, body)
            case m.Decide():
                questions.decided(turn, message, body)
            case m.Cancel():
                lifecycle.cancelled(turn, message, body)
            case m.SendSignal():
                signals.received(turn, message, body)
            case Admit() if state.opened:
                lifecycle.admitted(turn, body)
            case Queued() if state.opened:
                membership.queued(turn, body)
            case MakeWay() if state.opened:
                membership.asked_to_make_way(turn)
            case Readmit() if state.opened:
                membership.readmitted(turn, body)
            case Interrupt() if state.opened:
                lifecycle.interrupted(turn)


def _sleep_of(state: TaskState) -> tuple[object, ...]:
    return state.wakes_at, state.checks_at, state.is_asleep()


def _own_assignment(state: TaskState, sender: str, step: str) -> Assignment | None:
    """Return the assignment, if the sender is the agent that it was given to."""
    assignment = state.assignments.get(step) or state.unsettled.get(step)
    return assignment if assignment and assignment.agent == sender else None


def _on_agent_message(turn: RouterTurn, assignment: Assignment, body: m.FromAgent) -> None:
    turn.status_changed = body.report.outages != assignment.report.outages
    budget.record_report(turn, assignment, body.report)
    relaying.heed_report(turn, assignment)
    match body:
        case m.Finished() if assignment.id in turn.state.assignments:
            assignments.finished(turn, assignment, body)
        case m.ActionEnded():
            actions.ended(turn, assignment, body)
        case _ if assignment.recalled:
            pass
        case m.Borrow():
            turn.record(e.LoanRequested(assignment.id, body.amount))
        case m.Wait():
            outages.wait(turn, assignment, body)
        case m.Sleep():
            sleeps.sleep(turn, assignment, body)
        case m.AwaitSignal():
            sleeps.await_signal(turn, assignment, body)
        case m.Delegate():
            delegation.delegate(turn, assignment, body)
        case m.AskHuman(relayed=RemoteQuestion() as asked):
            relaying.ask(turn, assignment, body.call, asked)
        case m.AskHuman():
            delegation.ask_person(turn, assignment, body)
        case m.RequestAction():
            actions.requested(turn, assignment, body)


def _on_broken(turn: RouterTurn, broken: Broken) -> None:
    state, failure = turn.state, broken.failure
    assignment = state.assignments.get(broken.step)
    if failure.code == "internal_error":
        if not state.opened:
            turn.record(e.TaskOpened(m.Submit(None), broken.sender, digest(turn.task), None))
        lifecycle.stop(turn, "failed", failure)
    elif assignment and assignment.agent == broken.sender:
        assignments.give_up_on(turn, assignment, failure)
    elif broken.sender == m.SYNTHESIZER and (node := awaiting(state, broken.step)):
        turn.fail(node, node.failure(failure.code, failure.message))
    elif broken.sender == m.WATCHDOG and state.alarm is not None:
        turn.record(e.AlarmRang())
