"""Cancels the remote task of an assignment that is halted, which ends only after that."""

from callboard.actors.agent import results
from callboard.actors.agent.effects import RunTool
from callboard.actors.agent.remote_state import RemoteState, operation_of
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.context import Validation
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import Progress
from callboard.contracts.remote import NOT_CANCELLED, tool_name

MOST_TRIES = 20
LONGEST_PAUSE_SECONDS = 60.0
"""With `MOST_TRIES`, about a quarter of an hour."""


def start(turn: AgentTurn, remote: RemoteState) -> bool:
    """Call this when no effect is open. Return whether one has been started."""
    state, name = turn.state, turn.agent.name
    call = next((c for c in state.open_calls.values() if operation_of(c.made) == "cancel"), None)
    if call and call.outcome == "unknown":
        results.end(turn, call, failure=Failure("crashed", "Its process stopped meanwhile."))
        call = None
    if call:
        _run(turn, call.id)
        return True
    if remote.report is None:
        # One that is `done` reported late, and the router has yet to pass its result on.
        if any(c.grants and c.outcome in ("unknown", "done") for c in state.calls.values()):
            _warn(turn, f"{name} may have got the task, whose id is not known. Look for it there.")
        return False
    task, failure = f"{name}'s task {remote.report.task[:200]}", remote.cancel_failure
    if remote.cancels and not failure:
        if remote.report.status == "completed":
            _warn(turn, f"{task} had completed before it could be cancelled.")
        elif remote.report.is_open:
            _warn(turn, f"{task} was told to stop, and had not yet done so. Look at it there.")
        elif actions := ", ".join(remote.report.actions):
            _warn(turn, f"{task} had acted before it stopped: {actions}.")
        return False
    if not remote.open_task:
        return False
    if failure:
        why = failure.message.removeprefix("ConnectionError: ")
        if failure.code.startswith("remote_") or remote.cancels >= MOST_TRIES:
            _warn(turn, f"{task} was not cancelled, and may still be running. {why}")
            return False
        if remote.cancels == 1:
            _warn(turn, f"{task} could not be cancelled at once. It is being tried again. {why}")
    id = state.next_call
    turn.record(e.CallMade(id, tool_name(name, "cancel"), {"task": remote.open_task}))
    if failure:
        turn.pause(min(2.0 ** (remote.cancels - 1), LONGEST_PAUSE_SECONDS), id)
    else:
        _run(turn, id)
    return True


def _run(turn: AgentTurn, id: str) -> None:
    """It needs no grant, and no breaker or time limit of the task's holds it back."""
    call, name = turn.state.calls[id], turn.next_effect()
    offer = turn.state.offer_for(call)
    assert offer and offer.timeout_seconds
    turn.record(e.ToolStarted(name, id))
    context = turn.call_context(Validation(), offer.tool.name)
    turn.effects[name] = RunTool(offer, call.arguments, context, offer.timeout_seconds, 0, call=id)


def _warn(turn: AgentTurn, message: str) -> None:
    turn.note(NOT_CANCELLED, message)
    turn.to_router(Progress())
