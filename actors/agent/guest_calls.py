"""Decides on the model calls that a function agent makes through `context.openai()`.

Calls that were asked for together go out in waves. A wave has as many as the loan covers, and the
next one starts when all of it has ended. So an assignment has one request for a loan, one pause
and one parked call at a time, as a model agent's has, and it borrows only what one call needs.
"""

from callboard.actors.agent import guest_prompts, model_calls
from callboard.actors.agent.effects import CallModel, Replied
from callboard.actors.agent.prompts import for_another_model
from callboard.actors.agent.state import AssignmentState
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.agent.validation import Checks
from callboard.actors.runtime.turn import Outcome
from callboard.contracts.base import Json
from callboard.contracts.events import assignment as e
from callboard.contracts.packing import encode
from callboard.contracts.plan import MODEL
from callboard.contracts.usage import NOTHING
from callboard.contracts.values import sha256


def make(turn: AgentTurn, asked: dict[str, Json]) -> None:
    state, agent = turn.state, turn.agent
    if agent.model is None:
        cause = f"{agent.name} uses `context.openai()`, and has no model."
        turn.halt("bad_request", f"{cause} Give it a `model`, or the team a `default` one.")
        return
    if not state.adopted:
        turn.record(agent.adoption(state.order))
    turn.record(guest_prompts.stored(state, asked))


def drive(turn: AgentTurn) -> None:
    """Start the next wave, if there are calls for it and nothing holds it back."""
    state = turn.state
    if not state.adopted or state.halted or state.ended or _is_held_back(state):
        return
    if not (wave := [call for call in state.open_calls.values() if call.phase == "prompted"]):
        return
    if turn.seconds_left <= 0:
        turn.run_out_of_time()
        return
    if not model_calls.may_call(turn):
        return
    total = NOTHING
    for call in wave:
        prompt = encode(request := guest_prompts.request_of(state, call))
        measured = guest_prompts.measured_start(state, call)
        reserved = model_calls.most_cost(state, request, len(prompt), measured)
        if state.order.budget and not state.can_reserve(total + reserved, turn.now):
            if call is wave[0]:
                model_calls.borrow(turn, reserved)
            return
        total += reserved
        name, digest = turn.next_effect(), sha256(prompt)[:32]
        turn.record(e.ModelRequested(name, digest, len(prompt), reserved, call=call.id))
        if state.adopted.model_name != turn.agent.model_name:
            request = for_another_model(request)
        # Listeners get no text, since only the function knows which reply is its answer.
        turn.effects[name] = CallModel(
            request, turn.seconds_left, False, Checks(), state.order.priority
        )


def _is_held_back(state: AssignmentState) -> bool:
    is_pausing = any(
        isinstance(each, e.Paused) and not each.call for each in state.effects.values()
    )
    return state.is_calling_model or is_pausing or state.borrowing or state.is_asleep(MODEL)


def ended(turn: AgentTurn, requested: e.ModelRequested, outcome: Outcome) -> None:
    state, result = turn.state, outcome.result
    call = state.calls[requested.call]
    if isinstance(result, Replied):
        model_calls.record_reply(turn, requested, result.reply, outcome)
        if result.reply.cut_off and "max_output_tokens" not in call.arguments:
            turn.note("truncated", f"A reply was cut off at {result.reply.output_tokens} tokens.")
        return
    model_calls.record_no_reply(turn, outcome)
    if state.halted:
        return
    if call.result and (failure := call.result.failure):
        turn.note(failure.code, failure.message)
    elif not state.is_calling_model:  # Otherwise the wave's last call shows how the model is.
        model_calls.retry_or_fail(turn, result, call.failures)
