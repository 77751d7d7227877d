"""Undoes the calls of a task that has failed or been cancelled: one at a time, newest first.

The task does not end before they are done. A call that is still running is waited for, and a person
is asked about one whose outcome is unknown. One that is reported done after the end is undone then.
"""

from dataclasses import replace

from callboard.actors.router.state import ActionState, TaskState
from callboard.actors.router.step_ids import UNDO, UNDO_PREFIX
from callboard.actors.router.steps.undo import UndoNode
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.events import task as e


def advance(turn: RouterTurn) -> bool:
    """Start the next undo if it can start. Return whether any is left."""
    state = turn.state
    while state.decided and state.decided.status != "completed" and state.has_undos:
        if node := next(iter(state.nodes.values()), None):
            assert isinstance(node, UndoNode)
            if node.assignment or _is_unknown(state, node.action(turn)):
                return True
            turn.cancel(node)  # Its agent has reported what a person was being asked.
        if (index := _next(state)) is None:
            break
        action = state.actions[index]
        if not (action.kept or _is_unknown(state, action)):
            return True
        _start(turn, index, action)
    return False


def _next(state: TaskState) -> int | None:
    left = (index for index, action in enumerate(state.actions) if _may_stand(action))
    return max(left, key=lambda index: state.actions[index].granted_as, default=None)


def _may_stand(action: ActionState) -> bool:
    if action.outcome == "done" and action.has_twin and not action.kept:
        return False  # The agent may have meant the twin. If not, a result is on its way.
    return bool(action.key) and not action.undo and action.outcome in ("running", "unknown", "done")


def _is_unknown(state: TaskState, action: ActionState) -> bool:
    if action.outcome == "running":
        return state.assignment(action.request.assignment).silent
    return action.outcome == "unknown"


def _start(turn: RouterTurn, index: int, action: ActionState) -> None:
    state, tool = turn.state, action.request.tool
    if action.effect == "idempotent" and (outcome := state.undone_keys.get(action.key or "")):
        turn.record(e.UndoEnded(index, outcome))  # Two calls under one key had one effect.
        return
    id, at = f"{UNDO_PREFIX}{state.undos_started}", state.plan.agents[action.agent].step
    input = {"arguments": action.arguments}
    turn.record(e.StepStarted(id, None, at, UNDO, "undo", f"undo {tool}", input))
    turn.record(e.UndoStarted(id, index))
    turn.node(id).start(turn, None)


def apply_result_kept(state: TaskState, event: e.ResultKept) -> None:
    action = state.action(event)
    if event.is_twin:
        action.has_twin = True
        action = replace(action, outcome="unknown" if event.may_be_known else "done")
        state.actions.append(action)
    action.kept, action.key, action.undo = event, event.key or action.key, None
    state.validated |= event.validated


def apply_undo_started(state: TaskState, event: e.UndoStarted) -> None:
    node = state.nodes[event.step]
    assert isinstance(node, UndoNode)
    node.index, state.undos_started = event.action, state.undos_started + 1


def apply_undo_ended(state: TaskState, event: e.UndoEnded) -> None:
    action = state.actions[event.action]
    action.undo = event.outcome
    if action.key and action.kept:
        state.undone_keys[action.key] = event.outcome
