"""Decides for a model agent: reserve the cost, call the model, and act on its reply."""

from msgspec.structs import replace

from callboard.actors.agent import calls, model_calls, must_use, outputs, window
from callboard.actors.agent.effects import CallModel, Replied
from callboard.actors.agent.limits import MAX_FAILED_SUMMARIES, raised_limit
from callboard.actors.agent.prompts import (
    FIT_THE_SCHEMA,
    for_another_model,
    next_request,
    summary_request,
)
from callboard.actors.agent.slips import mended
from callboard.actors.agent.state import is_usable_summary
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.agent.validation import Checked, Checks
from callboard.actors.models.output import find_json, looks_like_tool_call
from callboard.actors.runtime.turn import Outcome
from callboard.actors.tools.base import Shape
from callboard.contracts.events import assignment as e
from callboard.contracts.files import file_marks
from callboard.contracts.models import FAULT_CODES, ModelFault, ModelReply

MAX_CORRECTIONS = 2
MAX_CALLS_PER_REPLY = 128


def call_model(turn: AgentTurn) -> None:
    state, brief = turn.state, turn.state.brief
    if not model_calls.may_call(turn):
        return
    while True:
        request, shortened = next_request(state), state.result_characters
        digest, size = state.prompt_hasher.measure(request)
        covers = window.rounds_to_summarise(turn, size)
        if state.result_characters == shortened:
            break
    if state.halted:
        return
    if covers:
        digest, size = state.prompt_hasher.measure(request := summary_request(state, covers))
    reserved = model_calls.most_cost(state, request, size, (0, 0) if covers else state.measured)
    if state.order.budget and not state.can_reserve(reserved, turn.now):
        model_calls.borrow(turn, reserved)
        return
    name = turn.next_effect()
    purpose: e.CallPurpose = "summary" if covers else "answer"
    turn.record(e.ModelRequested(name, digest[:32], size, reserved, purpose, covers))
    checks = Checks() if covers else turn.agent.checks(state.order)
    if brief.model_name != turn.agent.model_name:
        request = for_another_model(request)
    # An answer that may be sent back must not reach listeners first.
    broadcast = not (covers or state.order.quiet or brief.guards or must_use.unused(state))
    turn.effects[name] = CallModel(
        request, turn.seconds_left, broadcast, checks, state.order.priority
    )


def model_call_ended(turn: AgentTurn, requested: e.ModelRequested, outcome: Outcome) -> None:
    if isinstance(result := outcome.result, Replied):
        _on_reply(turn, requested, result, outcome)
        return
    source = isinstance(result, ModelFault) and turn.state.files_to_leave_out(result)
    model_calls.record_no_reply(turn, outcome)
    if source:
        turn.note("shortened", f"The files in its {source} were left out. {result.message}")
    elif not turn.state.halted:
        _on_fault(turn, requested, result)


def _on_fault(turn: AgentTurn, requested: e.ModelRequested, fault: ModelFault) -> None:
    if fault.starved and requested.purpose == "summary":
        _note_if_no_summary(turn)
    elif fault.starved:
        if why := _raise_limit(turn, requested, fault):
            turn.halt(FAULT_CODES[fault.kind], f"{fault.message} {why}")
    elif fault.kind == "bad_output" and turn.state.model_failures <= MAX_CORRECTIONS:
        return
    elif fault.kind != "overflow":
        model_calls.retry_or_fail(turn, fault, turn.state.model_failures)


def _on_reply(
    turn: AgentTurn, requested: e.ModelRequested, result: Replied, outcome: Outcome
) -> None:
    reply = result.reply
    if requested.purpose == "answer":
        window.note_if_cut(turn, requested.input_bytes, reply)
        reply = _mended(turn, reply)
    as_sent = replace(result.reply, repairs=reply.repairs)
    model_calls.record_reply(turn, requested, as_sent, outcome)
    if requested.purpose == "answer":
        if not turn.state.halted:
            _use(turn, requested, reply, result.checked)
    elif is_usable_summary(reply):
        turn.record(e.Compacted(requested.covers, reply.text))
        turn.note("compacted", "Its earlier steps were summarised to keep the prompt short.")
    else:
        _note_if_no_summary(turn)


def _mended(turn: AgentTurn, reply: ModelReply) -> ModelReply:
    def parameters(name: str) -> Shape | None:
        offer = next((each for each in turn.state.offers if each.tool.name == name), None)
        return turn.agent.parameters(offer) if offer else None

    has_schema = turn.state.brief.output_schema is not None
    return mended(
        reply, parameters, turn.agent.output_shape(turn.state.order) if has_schema else None
    )


def _note_if_no_summary(turn: AgentTurn) -> None:
    if turn.state.failed_summaries >= MAX_FAILED_SUMMARIES:
        turn.note("not_compacted", "Its summaries were empty or cut off, so none was used.")


def _raise_limit(
    turn: AgentTurn, requested: e.ModelRequested, last: ModelReply | ModelFault
) -> str | None:
    """Raise the output limit, or return why it cannot be."""
    limit, setting = raised_limit(turn.state, turn.agent.model_spec, requested.reserved)
    if last.at_ceiling and "option" not in setting:
        return "Reasoning used up the most output that its server allows. Ask for less reasoning."
    if limit <= turn.state.output_limit:
        return f"Reasoning used up its output limit before it had answered. Raise {setting}."
    turn.record(e.OutputLimitRaised(limit, isinstance(last, ModelFault)))
    return None


def _use(
    turn: AgentTurn,
    requested: e.ModelRequested,
    reply: ModelReply,
    checked: tuple[Checked | None, ...],
) -> None:
    state, starved = turn.state, None
    if reply.paused:
        _has_steps_left(turn)
        return
    is_empty = not (reply.text or reply.calls)
    is_ours = turn.agent.model_spec.max_output_tokens is None
    if reply.cut_off and (
        is_empty or (is_ours and reply.reasoning_tokens * 2 > reply.output_tokens)
    ):
        if not (starved := _raise_limit(turn, requested, reply)):
            _has_steps_left(turn)
            return
        if is_empty and reply.reasoning_tokens:  # Asking again would cost as much, for nothing.
            turn.halt("invalid_output", f"{turn.agent.name} gave no answer. {starved}")
            return
    if reply.calls and len(reply.calls) <= MAX_CALLS_PER_REPLY:
        # With no step left to read their results in, the tools are not run.
        transfers = {offer.tool.name for offer in state.offers if offer.kind == "handoff"}
        hands_off = state.order.hops_left > 0 and all(c.name in transfers for c in reply.calls)
        if (hands_off and state.steps == turn.agent.spec.max_steps) or _has_steps_left(turn):
            given = file_marks(state.validated)
            for n, asked in enumerate(reply.calls):
                calls.make(
                    turn, asked.name, asked.arguments, checked[n] if checked else None, given
                )
        return
    if not reply.calls and must_use.send_back(turn):
        return
    validated = checked[0] if checked else None
    try:
        output = _output_in(turn, reply, validated)
    except ValueError as error:
        if state.corrections >= MAX_CORRECTIONS or state.steps >= turn.agent.spec.max_steps:
            tries = state.corrections + 1
            message = f"No usable reply in {tries} tries. The last: {error} {starved or ''}"
            turn.halt("invalid_output", message.strip())
        else:
            turn.record(e.ReplyRefused(f"That reply cannot be used. {error}"))
        return
    if reply.cut_off and not state.order.summary_tokens:
        limit = reply.output_tokens if reply.at_ceiling else state.output_limit
        turn.note("truncated", f"The reply was cut off at {limit} tokens.")
    outputs.deliver(turn, output, validated.marks if validated else {})


def _has_steps_left(turn: AgentTurn) -> bool:
    limit = turn.agent.spec.max_steps
    if turn.state.steps >= limit:
        message = f"{turn.agent.name} made {limit} model calls without an answer."
        turn.halt("max_steps", f"{message} Raise its `max_steps` if it needs more.")
    return not turn.state.halted


def _output_in(turn: AgentTurn, reply: ModelReply, validated: Checked | None) -> object:
    """Return the reply's output, or raise ValueError with a correction for the model."""
    state = turn.state
    if reply.calls:
        raise ValueError(
            f"It makes more than {MAX_CALLS_PER_REPLY} tool calls. Make fewer at once."
        )
    if not reply.text.strip():
        raise ValueError("It is empty. Give your answer.")
    names = [offer.tool.name for offer in state.offers]
    # Text is never run as a call: it could have been quoted from a page that the agent read.
    if names and looks_like_tool_call(reply.text, names):
        raise ValueError("It is a tool call written as text. Make a proper tool call, or answer.")
    if (tokens := state.order.summary_tokens) and reply.output_tokens > tokens:
        # The limit was raised for hidden reasoning, so the server has not held the text to it.
        return reply.text[: 3 * tokens]
    if state.brief.output_schema is None:
        return reply.text
    try:
        return outputs.checked(turn, find_json(reply.text), validated)
    except ValueError as error:
        cause = "It was cut off at the output limit, so be briefer" if reply.cut_off else error
        raise ValueError(f"{str(cause).rstrip('.')}. {FIT_THE_SCHEMA}") from None
