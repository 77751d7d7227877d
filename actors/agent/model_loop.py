"""Decides for a model agent: reserve the cost, call the model, and act on its reply."""

from callboard.actors.agent import calls, outputs, window
from callboard.actors.agent.effects import CallModel, CutShort, Replied
from callboard.actors.agent.prompts import next_request, summary_request
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.agent.validation import Checked, Checks
from callboard.actors.models.output import find_json, looks_like_tool_call
from callboard.actors.runtime.turn import Outcome
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import Borrow, Progress
from callboard.contracts.models import FAULT_CODES, ModelFault, ModelReply
from callboard.contracts.packing import encode
from callboard.contracts.usage import NANO, NOTHING, Usage, cost
from callboard.contracts.values import sha256

MAX_CORRECTIONS = 2
MAX_CALLS_PER_REPLY = 128
TEMPLATE_TOKENS = 200
"""Allows for what a server's chat template, or our adaptation, adds to the prompt."""


def call_model(turn: AgentTurn) -> None:
    state, brief = turn.state, turn.state.brief
    if not turn.admits(f"model:{brief.model}", turn.task):
        message = f"The model '{brief.model}' keeps failing, so its breaker is open."
        turn.halt("breaker_open", f"{message} It is tried again after its `cooldown`.")
        return
    while True:
        request, shortened = next_request(state), state.result_characters
        prompt = encode(request)
        covers = window.rounds_to_summarise(turn, len(prompt))
        if state.result_characters == shortened:
            break
    if state.halted:
        return
    if covers:
        prompt = encode(request := summary_request(state, covers))
    known_bytes, known_tokens = (0, 0) if covers else state.measured
    # No tokenizer makes more than one token of a byte.
    most_input = known_tokens + max(len(prompt) - known_bytes, 0) + TEMPLATE_TOKENS
    reserved = cost(brief.price, most_input, request.max_output_tokens)
    if state.order.budget and not state.holding.covers(reserved):
        wanted = reserved - state.holding.at_most(NOTHING)
        turn.record(e.Borrowed(wanted))
        turn.to_router(Borrow(wanted))
        return
    name = turn.next_effect()
    purpose: e.CallPurpose = "summary" if covers else "answer"
    turn.record(e.ModelRequested(name, sha256(prompt)[:32], len(prompt), reserved, purpose, covers))
    checks = Checks() if covers else turn.agent.checks(state.order)
    turn.effects[name] = CallModel(request, turn.seconds_left, not covers, checks)


def model_call_ended(turn: AgentTurn, requested: e.ModelRequested, outcome: Outcome) -> None:
    result, seconds = outcome.result, outcome.seconds
    if isinstance(result, CutShort):
        turn.record(e.ModelLost(outcome.effect, "aborted", seconds, result.partial))
        turn.run_out_of_time()  # After an abort, the earlier halt stands and this does nothing.
    elif isinstance(result, ModelFault):
        turn.record(e.ModelFailed(outcome.effect, result, seconds))
        if not turn.state.halted and result.kind != "overflow":
            _retry_or_fail(turn, result)
    else:
        reply = result.reply
        turn.record(e.ModelAnswered(outcome.effect, reply, _usage(turn, reply), seconds))
        turn.breaker_outcomes.append((f"model:{turn.state.brief.model}", "ok"))
        used = reply.input_tokens + reply.output_tokens
        if turn.state.order.budget and used > requested.reserved.tokens:
            message = f"The server reported {used:,} tokens for a call that can use at most "
            turn.note("over_reservation", f"{message}{requested.reserved.tokens:,}.")
        if requested.purpose == "summary":
            turn.record(e.Compacted(requested.covers, reply.text or "(nothing of note)"))
            turn.note("compacted", "Its earlier steps were summarised to keep the prompt short.")
        elif not turn.state.halted:
            _use(turn, reply, result.checked)


def settle_lost_call(turn: AgentTurn, outcome: Outcome) -> None:
    result = outcome.result
    if isinstance(result, Replied):
        usage = _usage(turn, result.reply)
    elif isinstance(result, ModelFault) and not result.maybe_billed:
        usage = Usage()
    else:
        return
    turn.record(e.ModelSettled(outcome.effect, usage, outcome.seconds))
    turn.to_router(Progress())


def _usage(turn: AgentTurn, reply: ModelReply) -> Usage:
    price = turn.state.brief.price
    spent = cost(price, reply.input_tokens, reply.output_tokens)
    return Usage(
        1, reply.input_tokens, reply.output_tokens, spent.nano_usd / NANO if price else None
    )


def _retry_or_fail(turn: AgentTurn, fault: ModelFault) -> None:
    failures, breaker = turn.state.model_failures, f"model:{turn.state.brief.model}"
    if fault.kind == "bad_output" and failures <= MAX_CORRECTIONS:
        return
    if fault.kind == "transient" and failures <= turn.agent.spec.retries:
        seconds = max(turn.backoff_seconds(failures), fault.retry_after_seconds or 0)
        if seconds < turn.seconds_left:
            turn.pause(seconds)
            return
    # Only a call that retries could not save counts, so that a blip does not open the breaker.
    if fault.kind in ("transient", "exhausted"):
        turn.breaker_outcomes.append(
            (breaker, "failed" if fault.kind == "transient" else "exhausted")
        )
    tries = f" It was tried {failures} times." if failures > 1 else ""
    turn.halt(FAULT_CODES[fault.kind], fault.message + tries)


def _use(turn: AgentTurn, reply: ModelReply, checked: tuple[Checked | None, ...]) -> None:
    state = turn.state
    if reply.calls and len(reply.calls) <= MAX_CALLS_PER_REPLY:
        # With no step left to read their results in, the tools are not run.
        if _has_steps_left(turn):
            for n, asked in enumerate(reply.calls):
                calls.make(turn, asked.name, asked.arguments, checked[n] if checked else None, {})
        return
    if reply.cut_off and not reply.text and state.output_limit == state.brief.max_output_tokens:
        # Hidden reasoning has used the whole limit.
        turn.record(e.OutputLimitRaised(state.output_limit * 4))
        _has_steps_left(turn)
        return
    validated = checked[0] if checked else None
    try:
        output = _output_in(turn, reply, validated)
    except ValueError as error:
        if state.corrections >= MAX_CORRECTIONS or state.steps >= turn.agent.spec.max_steps:
            tries = state.corrections + 1
            turn.halt("invalid_output", f"No usable reply in {tries} tries. The last: {error}")
        else:
            turn.record(e.ReplyRefused(f"That reply cannot be used. {error}"))
        return
    if reply.cut_off and not state.order.summary_tokens:
        turn.note("truncated", f"The reply was cut off at {state.output_limit} tokens.")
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
        raise ValueError(
            f"{str(cause).rstrip('.')}. Reply with JSON that fits the schema."
        ) from None
