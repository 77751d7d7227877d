"""`must_use`: sends back an answer that comes before the calls which it should rest on."""

from callboard.actors.agent.state import AssignmentState
from callboard.actors.agent.turn import AgentTurn
from callboard.contracts.events import assignment as e

MAX_REMINDERS = 2


def unused(state: AssignmentState) -> list[str]:
    """Return the required tools and delegates that no call has succeeded with."""
    if not state.brief.must_use:
        return []
    offers = (state.offer_for(c) for c in state.calls.values() if c.result and not c.result.failure)
    used = {name for offer in offers if offer for name in (offer.tool.name, offer.source)}
    return [name for name in state.brief.must_use if name not in used]


def needs_a_call(state: AssignmentState) -> bool:
    """Whether to hold the model to a call. Not after a failed one, which it could only repeat."""
    if not unused(state):
        return False
    return not any(call.result and call.result.failure for call in state.calls.values())


def require_offers(turn: AgentTurn) -> None:
    """Fail before anything is spent if a required tool is missing, as when its server is down."""
    for name in turn.state.brief.must_use:
        if not _offered_as(turn.state, name):
            message = f"{turn.agent.name} must use {name}, but has no such tool at present."
            turn.halt("tool_not_used", f"{message} Check the name, and that its server is up.")


def send_back(turn: AgentTurn) -> bool:
    """Refuse the last reply as an answer if it is too early, and return whether it was."""
    state = turn.state
    if not (missing := unused(state)):
        return False
    if state.reminders >= MAX_REMINDERS or state.steps >= turn.agent.spec.max_steps:
        turn.halt(
            "tool_not_used",
            f"{turn.agent.name} kept answering with no successful call of {', '.join(missing)}. "
            "Look in `degraded` for calls that failed, or say in its instructions what to call.",
        )
    else:
        wanted = ", and ".join(" or ".join(_offered_as(state, name)) for name in missing)
        correction = f"It is too early to answer. First call {wanted}, and use the result."
        turn.record(e.ReplyRefused(correction, too_early=True))
    return True


def _offered_as(state: AssignmentState, name: str) -> list[str]:
    """The name of an MCP server stands for any of its tools."""
    return [offer.tool.name for offer in state.offers if name in (offer.tool.name, offer.source)]
