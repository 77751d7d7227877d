"""What any agent's model call goes through: breakers, reservation, usage and retries."""

from msgspec.structs import replace

from callboard.actors.agent import outages
from callboard.actors.agent.effects import CutShort, Replied
from callboard.actors.agent.state import AssignmentState
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.runtime.turn import Outcome
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.files import most_tokens_of
from callboard.contracts.messages import Borrow, Progress
from callboard.contracts.models import FAULT_CODES, FaultCause, ModelFault, ModelReply, ModelRequest
from callboard.contracts.plan import MODEL
from callboard.contracts.usage import NANO, NOTHING, UNLIMITED, Amount, Usage, cost

SMALLEST_FILE_BYTES = 50
"""A prompt that has grown by less has no new file."""
TEMPLATE_TOKENS = 200
"""Allows for what a server's chat template, or our adaptation, adds to the prompt."""
_CAUSES: dict[FaultCause, outages.Cause] = {
    "unclear": "unclear",
    "gateway": "unreachable",
    "throttled": "unreachable",
    "down": "down",
    "denied": "denied",
}


def may_call(turn: AgentTurn) -> bool:
    """If it may not, the call has been parked or the assignment halted."""
    if _is_down(turn):
        return False
    if _cannot_count_usd(turn):
        name = turn.state.model_terms.model_name
        cause = f"A `usd` budget needs prices, and that of '{name}' is not known."
        turn.halt("bad_request", f"{cause} Give the model a `price`, or limit only `tokens`.")
        return False
    return True


def most_cost(
    state: AssignmentState, request: ModelRequest, size: int, measured: tuple[int, int]
) -> Amount:
    """`measured` is the bytes and tokens of an earlier prompt that this one extends."""
    terms, (known_bytes, known_tokens) = state.model_terms, measured
    # No tokenizer makes more than one token of a byte.
    most_input = known_tokens + max(size - known_bytes, 0) + TEMPLATE_TOKENS
    if size > known_bytes + SMALLEST_FILE_BYTES:
        most_input += _most_file_tokens(request, terms.model_name, only_new=bool(known_tokens))
    return cost(terms.price, most_input, request.max_output_tokens)


def borrow(turn: AgentTurn, reserved: Amount) -> None:
    wanted = reserved - turn.state.holding.at_most(NOTHING)
    turn.record(e.Borrowed(wanted))
    turn.to_router(Borrow(wanted))


def _is_down(turn: AgentTurn) -> bool:
    """If the model's breaker is open, or it has just refused the key, park the call or fail it."""
    model = turn.state.model_terms.model
    if outages.park_if_denied(turn, f"model:{model}"):
        return True
    if turn.admits(f"model:{model}"):
        return False
    message = f"The model '{model}' keeps failing, so its breaker is open."
    message += " It is tried again after its `cooldown`."
    if failure := outages.stopped(turn, MODEL, f"model:{model}", message):
        turn.halt(failure.code, failure.message)
    return True


def _cannot_count_usd(turn: AgentTurn) -> bool:
    """Clients refuse such a budget, but a task can also be published straight on the bus."""
    budget = turn.state.order.budget
    return bool(budget and budget.nano_usd < UNLIMITED and turn.state.model_terms.price is None)


def _most_file_tokens(request: ModelRequest, model: str, *, only_new: bool) -> int:
    """Files before the last reply are covered by the count that the server gave for that call."""
    tokens = 0
    for message in reversed(request.messages):
        if only_new and message["role"] == "assistant":
            break
        tokens += sum(most_tokens_of(file["ref"]) for file in message.get("files", ()))
    return tokens * (17 if "4o-mini" in model else 1)  # It bills up to 48,169 for an image.


def record_reply(
    turn: AgentTurn, requested: e.ModelRequested, reply: ModelReply, outcome: Outcome
) -> None:
    effect, seconds = outcome.effect, _working_seconds(outcome)
    turn.record(e.ModelAnswered(effect, reply, usage := _usage(turn, reply), seconds))
    turn.observe(f"model:{turn.state.model_terms.model}", "ok")
    used = reply.input_tokens + reply.output_tokens
    if turn.state.order.budget and used > requested.reserved.tokens:
        message = f"The server reported {used:,} tokens for a call that can use at most "
        turn.note("over_reservation", f"{message}{requested.reserved.tokens:,}.")
    elif turn.state.order.budget and (usage.usd or 0) * NANO > requested.reserved.nano_usd + 1:
        message = (
            f"A call cost ${usage.usd:g}, and ${requested.reserved.nano_usd / NANO:g} was reserved."
        )
        turn.note("over_reservation", f"{message} A provider's own tools cannot be reserved for.")


def record_no_reply(turn: AgentTurn, outcome: Outcome) -> None:
    result, seconds = outcome.result, _working_seconds(outcome)
    if isinstance(result, CutShort):
        turn.record(e.ModelLost(outcome.effect, "aborted", seconds, result.partial))
        turn.run_out_of_time()  # After an abort, the earlier halt stands and this does nothing.
    else:
        usage = _usage(turn, result.billed) if result.billed else None
        turn.record(e.ModelFailed(outcome.effect, replace(result, billed=None), seconds, usage))


def _working_seconds(outcome: Outcome) -> float:
    queued: float = outcome.result.queued_seconds
    return max(outcome.seconds - queued, 0)


def settle_lost_call(turn: AgentTurn, outcome: Outcome) -> None:
    match outcome.result:
        case Replied(reply) | ModelFault(billed=ModelReply() as reply):
            usage = _usage(turn, reply)
        case ModelFault(maybe_billed=False):
            usage = Usage()
        case _:
            return
    turn.record(e.ModelSettled(outcome.effect, usage, outcome.seconds))
    turn.to_router(Progress())


def _usage(turn: AgentTurn, reply: ModelReply) -> Usage:
    if (price := turn.state.model_terms.price) is None:
        return reply.usage(None)
    highest = cost(price, reply.input_tokens, reply.output_tokens).nano_usd / NANO
    return reply.usage(highest if reply.usd is None else round(reply.usd, 9))


def retry_or_fail(turn: AgentTurn, fault: ModelFault, failures: int) -> None:
    breaker = f"model:{turn.state.model_terms.model}"
    if fault.kind == "transient" and failures <= turn.agent.spec.retries:
        seconds = max(turn.backoff_seconds(failures), fault.retry_after_seconds or 0)
        if outages.has_time(turn, MODEL, breaker, seconds):
            turn.pause(seconds)
            return
    failure: Failure | None = Failure(FAULT_CODES[fault.kind], fault.message)
    # Only a call that retries could not save counts, so that a blip does not open the breaker.
    if failure and (fault.kind in ("transient", "exhausted") or fault.cause == "denied"):
        cause = "exhausted" if fault.kind == "exhausted" else _CAUSES[fault.cause]
        failure = outages.failed(turn, MODEL, breaker, failure, cause)
    if failure:
        tries = f" It was tried {failures} times." if failures > 1 else ""
        turn.halt(failure.code, failure.message + tries)
