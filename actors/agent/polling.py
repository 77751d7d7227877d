"""`poll`: keeps identical calls of a tool apart. The wait is the router's, so it holds no slot."""

from callboard.actors.agent.state import Call
from callboard.actors.agent.turn import AgentTurn
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import Sleep


def must_wait(turn: AgentTurn, call: Call, offer: e.Offer) -> bool:
    """Return whether the call is too soon after an identical one. If so, it is opened later."""
    if not offer.poll_seconds or call.has_slept:
        return False
    identical = turn.state.calls_like(call.made.name, call.made.arguments)
    place = next(n for n in reversed(range(len(identical))) if identical[n] is call)
    if not place:
        return False
    if (last := identical[place - 1]).result is None:
        return True
    # The clocks of two replicas may differ.
    seconds = min(last.ended_at - turn.now, 0) + offer.poll_seconds
    if seconds > 0:
        turn.record(e.SleepStarted(call.id, seconds))
        turn.to_router(Sleep(call.id, seconds))
    return seconds > 0
