"""What an agent remembers of its calls, for later turns and for the agent that it hands off to."""

from callboard.actors.agent.resolved import READ_REF
from callboard.actors.agent.state import AssignmentState, Call
from callboard.contracts.conversation import MOST_CALLS, MOST_CHARACTERS, PastCall, cut
from callboard.contracts.values import as_text

_UNFINISHED = {
    "done": "[It was done, but the turn ended before its result came.]",
    "unknown": "[The turn ended during this call, which may have taken effect.]",
}


def past_calls(state: AssignmentState, agent: str) -> tuple[PastCall, ...]:
    """References do not outlast their task, so what was read through them is left out."""
    calls = [
        call
        for call in state.calls.values()
        if state.offer_for(call) and call.made.name != READ_REF.tool.name
        if not state.is_handoff(call)
    ]
    return tuple(_past(call, agent) for call in calls[-MOST_CALLS:])


def _past(call: Call, agent: str) -> PastCall:
    arguments, result = call.arguments, call.result
    if len(written := as_text(arguments)) > MOST_CHARACTERS:
        arguments = {"shortened": cut(written)}
    if result is None:
        text = _UNFINISHED.get(call.outcome, "[The turn ended before this call was run.]")
        return PastCall(agent, call.made.name, arguments, text)
    if failure := result.failure:
        text = cut(as_text({"error": {"code": failure.code, "message": failure.message}}))
    else:
        text = cut(as_text(result.output), length=result.characters)
    files = tuple(file for file in result.files if file["ref"] in text)
    return PastCall(agent, call.made.name, arguments, text, result.untrusted, files)
