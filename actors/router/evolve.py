"""Applies events to a task's state, through two tables: kinds of step, and kinds of event."""

from collections.abc import Callable
from typing import Any

from callboard.actors.router import (
    actions,
    agent_node,
    alarms,
    assignments,
    budget,
    delegation,
    handoffs,
    lifecycle,
    questions,
    shares,
    signals,
    undoing,
)
from callboard.actors.router.session import membership
from callboard.actors.router.state import TaskState
from callboard.actors.router.step_ids import ROOT
from callboard.actors.router.steps import (
    agent,
    debate,
    do,
    flow,
    gate,
    loop,
    map,
    parallel,
    route,
    sleep,
    undo,
    value,
    wait,
)
from callboard.actors.router.turn import Node
from callboard.contracts.events import task as e

NODES: dict[str, type[Node[Any]]] = {
    "agent": agent.AgentNode,
    "debate": debate.DebateNode,
    "do": do.DoNode,
    "flow": flow.FlowNode,
    "gate": gate.GateNode,
    "loop": loop.LoopNode,
    "map": map.MapNode,
    "parallel": parallel.ParallelNode,
    "route": route.RouteNode,
    "sleep": sleep.SleepNode,
    "undo": undo.UndoNode,
    "value": value.ValueNode,
    "wait": wait.WaitNode,
}


def evolve(state: TaskState, event: Any, time: float) -> None:
    state.updated_at = time
    APPLIERS[type(event)](state, event)


def _apply_step_started(state: TaskState, event: e.StepStarted) -> None:
    parent = state.nodes[event.parent] if event.parent else None
    node = state.nodes[event.step] = NODES[event.kind](event, state.plan.steps[event.at], parent)
    state.is_screened |= (event.parent, event.slot) == (ROOT, 0)
    if parent:
        parent.children[node.id] = None
        parent.apply_child_started(node)


def _apply_step_ended(state: TaskState, event: e.StepEnded) -> None:
    node = state.nodes.pop(event.step)
    state.timers.pop(node.id, None)
    node.apply_ended(state, event)
    if event.status == "completed" and not node.hops:
        state.partial = event.output
    if node.parent:
        del node.parent.children[node.id]
        node.parent.apply_child_ended(node, event)


def _apply_degraded(state: TaskState, event: e.Degraded) -> None:
    state.degraded.append(event)


def _apply_in_step(state: TaskState, event: Any) -> None:
    state.nodes[event.step].apply(event)


def _apply_join_decided(state: TaskState, event: e.JoinDecided) -> None:
    state.timers.pop(event.step, None)
    _apply_in_step(state, event)


APPLIERS: dict[type, Callable[[TaskState, Any], None]] = {
    e.StepStarted: _apply_step_started,
    e.StepEnded: _apply_step_ended,
    e.Degraded: _apply_degraded,
    e.ItemsListed: _apply_in_step,
    e.RoundJudged: _apply_in_step,
    e.LoopStopped: _apply_in_step,
    e.JoinOpened: _apply_in_step,
    e.BranchesSent: _apply_in_step,
    e.JoinClosed: _apply_in_step,
    e.JoinDecided: _apply_join_decided,
    e.TimerSet: alarms.apply_timer_set,
    e.CallTimerSet: alarms.apply_call_timer_set,
    e.TaskOpened: lifecycle.apply_task_opened,
    e.TaskQueued: membership.apply_task_queued,
    e.WayRequested: membership.apply_way_requested,
    e.TaskSteppedAside: membership.apply_task_stepped_aside,
    e.MessageWithheld: membership.apply_message_withheld,
    e.TaskReadmitted: membership.apply_task_readmitted,
    e.TaskAdmitted: lifecycle.apply_task_admitted,
    e.CancelRequested: lifecycle.apply_cancel_requested,
    e.TaskDecided: lifecycle.apply_task_decided,
    e.TaskEnded: lifecycle.apply_task_ended,
    e.RequestApplied: lifecycle.apply_request_applied,
    e.AlarmSet: alarms.apply_alarm_set,
    e.AlarmRang: alarms.apply_alarm_rang,
    e.Dispatched: assignments.apply_dispatched,
    e.HandedOff: handoffs.apply_handed_off,
    e.HolderResumed: handoffs.apply_holder_resumed,
    e.Recalled: assignments.apply_recalled,
    e.AssignmentClosed: assignments.apply_assignment_closed,
    e.Reported: budget.apply_assignment_reported,
    e.LoanRequested: budget.apply_loan_requested,
    e.LoanGranted: budget.apply_loan_granted,
    e.LoanRefused: budget.apply_loan_refused,
    e.BudgetWarned: budget.apply_budget_warned,
    e.ShareRequested: shares.apply_share_requested,
    e.ShareAwaited: shares.apply_share_awaited,
    e.ShareAnswered: shares.apply_share_answered,
    e.ShareRepaid: shares.apply_share_repaid,
    e.CallHeard: agent_node.apply_call_received,
    e.CallAnswered: agent_node.apply_call_answered,
    e.Delegated: delegation.apply_delegated,
    e.ActionRequested: actions.apply_action_requested,
    e.ActionApproved: actions.apply_action_approved,
    e.ActionGranted: actions.apply_action_granted,
    e.ActionSettled: actions.apply_action_settled,
    e.ResultKept: undoing.apply_result_kept,
    e.UndoStarted: undoing.apply_undo_started,
    e.UndoEnded: undoing.apply_undo_ended,
    e.ResultCached: actions.apply_result_cached,
    e.SignalReceived: signals.apply_signal_received,
    e.SignalTaken: signals.apply_signal_taken,
    e.SignalReturned: signals.apply_signal_returned,
    e.QuestionAsked: questions.apply_question_asked,
    e.QuestionClosed: questions.apply_question_closed,
}
