"""What a task has undone, for a fork of it."""

from typing import NamedTuple

from callboard.actors.router.evolve import evolve
from callboard.actors.router.state import ActionState, TaskState
from callboard.contracts.events import task as e
from callboard.contracts.routing import parent_of
from callboard.observability.record import TaskRecord


class Undos(NamedTuple):
    may_come: bool
    steps: set[str]
    """The steps with a call whose undo was done or tried."""
    calls: set[tuple[str, str]]
    """The assignment and id of each call that was undone."""
    keys: set[str]
    standing_keys: set[str]
    """Those of the `idempotent` calls that a completed task relies on."""


def undos_of(record: TaskRecord) -> Undos:
    requests = (each for each in record.router_events() if isinstance(each, e.ActionRequested))
    state = TaskState()
    for entry in record.router if any(each.key for each in requests) else ():
        for event in entry.events:
            evolve(state, event, entry.time)
    acted = [each for each in state.actions if each.key and each.starts]
    undone = [each for each in acted if each.undo == "done"]
    standing = [each for each in acted if each.undo == "failed"]
    is_complete = state.decided and state.decided.status == "completed"
    return Undos(
        bool(acted) and (bool(state.nodes) or not state.ended),
        {parent_of(each.request.assignment) or "" for each in acted if each.undo},
        set(map(_call_of, undone)) - set(map(_call_of, standing)),
        {each.key for each in undone if each.key},
        {each.key for each in acted if each.key and each.effect == "idempotent" and is_complete},
    )


def _call_of(action: ActionState) -> tuple[str, str]:
    return action.request.assignment, action.request.call
