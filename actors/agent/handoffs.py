"""An agent's `transfer_to_NAME`, and what it remembers of its calls for whoever comes next."""

from callboard.actors.agent import results
from callboard.actors.agent.history import past_calls
from callboard.actors.agent.state import Call
from callboard.actors.agent.turn import AgentTurn
from callboard.contracts.conversation import Handoff, cut
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as e


def transfer(turn: AgentTurn, call: Call, offer: e.Offer, note: str) -> None:
    """End the assignment with a handoff, once the calls that were made beside it have ended."""
    state, name = turn.state, turn.agent.name
    others = [each for each in state.open_calls.values() if not state.is_handoff(each)]
    if others or state.effects:
        return
    if state.order.hops_left <= 0:
        _refuse(turn, call)
        return
    calls = past_calls(state, name)
    turn.record(e.CallEnded(call.id, f"Handed to {offer.source}."))
    for other in list(state.open_calls.values()):
        message = f"{name} had already handed off to {offer.source}."
        results.end(turn, other, failure=Failure("not_allowed", message))
    turn.hand_off(Handoff(name, offer.source, cut(note), calls))


def _refuse(turn: AgentTurn, call: Call) -> None:
    """The model gets one chance to answer by itself."""
    state = turn.state
    refused = (c for c in state.calls.values() if state.is_handoff(c) and c.round < call.round)
    was_told = any(
        c.result and c.result.failure and c.result.failure.code == "max_hops" for c in refused
    )
    message = "The conversation has been handed on as often as `max_hops` allows."
    results.end(turn, call, failure=Failure("max_hops", f"{message} Answer it yourself."))
    if was_told:
        turn.halt("max_hops", f"{message} Say in the agents' instructions who answers what.")
