"""An agent's calls of tools, delegates and people.

A call is `new` until its arguments have been checked. A plain read then runs at once. Any other
call is `sent` to the router, which answers it or grants one start of it; with a grant it is
`ready`, then `running`, then `ended`. A `once` call whose outcome is unknown goes back to `sent`,
and only another grant starts it again.
"""

from itertools import count

from callboard.actors.agent import handoffs, outages, polling, results
from callboard.actors.agent.effects import CutShort, Raised, Returned, RunTool
from callboard.actors.agent.state import Call
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.agent.validation import Checked
from callboard.actors.context import Validation
from callboard.actors.runtime.turn import Outcome
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.files import marks_held, marks_to_send
from callboard.contracts.messages import (
    ActionEnded,
    Answer,
    AskHuman,
    Delegate,
    RequestAction,
)
from callboard.contracts.validated import FILE, is_marked
from callboard.contracts.values import digest, suggestion

TIMER_SLACK_SECONDS = 0.05


def make(
    turn: AgentTurn,
    name: str,
    arguments: Json,
    checked: Checked | None,
    marks: dict[str, str],
    *,
    delegate: bool = False,
) -> None:
    """Record a new call. `checked` is the result of users' validators, if it has any."""
    id, checked = turn.state.next_call, checked or Checked()
    marks = marks_held(arguments, marks) | checked.marks
    turn.blobs |= checked.blobs
    arguments = _as_first_spelled(turn, name, arguments)
    occurrence = _kept_occurrence(turn, name, arguments)
    turn.record(e.CallMade(id, name, arguments, delegate, occurrence, checked.value, marks))
    call = turn.state.calls[id]
    if checked.error is not None and turn.state.offer_for(call):
        _refuse_arguments(turn, call, checked.error)


def _as_first_spelled(turn: AgentTurn, name: str, arguments: Json) -> Json:
    """A model that repeats a failed action may write 5.0 for 5, or spell out a default."""
    for call in reversed(turn.state.calls.values()) if turn.state.brief.model else ():
        has_failed = call.grants and call.outcome != "done" and call.made.name == name
        if has_failed and (offer := turn.state.offer_for(call)) and offer.effect != "read":
            fields = offer.tool.parameters.get("properties", {}).items()
            usual = {k: f["default"] for k, f in fields if isinstance(f, dict) and "default" in f}
            if isinstance(arguments, dict) and usual | arguments == usual | call.made.arguments:
                return call.made.arguments
    return arguments


def _kept_occurrence(turn: AgentTurn, name: str, arguments: Json) -> int | None:
    """An `idempotent` call takes over the key of an identical one that ended without success."""
    earlier = turn.state.calls_like(name, arguments)
    offer = turn.state.offer_for(earlier[-1]) if earlier else None
    if offer is None or offer.effect != "idempotent":
        return None
    taken = {call.occurrence for call in earlier if call.outcome == "done" or not call.result}
    occurrence = next(number for number in count() if number not in taken)
    return None if occurrence == len(earlier) else occurrence


def drive(turn: AgentTurn) -> None:
    """Advance every open call as far as it can go in this turn."""
    state = turn.state
    children = sum(
        _is_child(turn, call) for call in state.open_calls.values() if call.phase == "sent"
    )
    opened = list(state.open_calls.values())
    # A handoff waits for the other calls, so it must see how far they have got.
    for call in sorted(opened, key=state.is_handoff) if state.order.handoffs else opened:
        if state.halted or state.ended:
            return
        if state.is_asleep(call.id):
            continue
        if call.phase == "new" and _is_child(turn, call):
            if children < turn.agent.spec.max_children:
                _open(turn, call)
                children += call.result is None
        elif call.phase == "new":
            _open(turn, call)
        elif call.phase == "ready" and not call.grants and _offer(turn, call).needs_grant:
            _open(turn, call)  # It began as a plain read, and has been made stricter since.
        elif call.phase == "ready" and not (_was_parked(turn, call) and _is_down(turn, call)):
            _start(turn, call)


def _is_child(turn: AgentTurn, call: Call) -> bool:
    offer = turn.state.offer_for(call)
    return offer is not None and offer.kind == "delegate"


def _open(turn: AgentTurn, call: Call) -> None:
    offer, made = turn.state.offer_for(call), call.made
    is_function = turn.state.brief.model is None
    if offer is None or (is_function and made.delegate != (offer.kind == "delegate")):
        kinds = ("delegate",) if made.delegate else ("tool", "human", "handoff")
        names = [o.tool.name for o in turn.state.offers if not is_function or o.kind in kinds]
        hint = suggestion(made.name, names)
        message = f"{turn.agent.name} has no {kinds[0]} {made.name[:64]!r}. {hint}"
        results.end(turn, call, failure=Failure("not_allowed", message))
        return
    arguments = made.arguments
    if not made.delegate:
        arguments = call.checked or checked_arguments(turn, call, offer, made.arguments)
    if call.result or polling.must_wait(turn, call, offer):
        return
    if offer.kind == "handoff":
        handoffs.transfer(turn, call, offer, arguments.get("note", ""))
        return
    if offer.kind == "tool" and _is_down(turn, call):
        return
    if offer.kind == "tool" and not offer.needs_grant:
        _start(turn, call)
        return
    key = _undo_key(turn, call)
    turn.record(e.CallSent(call.id, has_undo=key is not None))
    if offer.kind == "delegate":
        _delegate(turn, call, offer, arguments)
    elif offer.kind == "human":
        turn.to_router(AskHuman(call.id, arguments["question"]))
    else:
        tool, earlier = offer.tool, turn.state.calls_like(made.name, made.arguments)
        repeat = any(each.id in turn.state.in_doubt for each in earlier)
        written = digest(offer.source, tool.name, made.arguments) if call.checked else None
        asked = call.id, tool.name, offer.source, arguments, tool.parameters
        turn.to_router(RequestAction(*asked, repeat, written, key))


def _undo_key(turn: AgentTurn, call: Call) -> str | None:
    """Return the call's idempotency key, if the router's team or ours gives it an `undo`."""
    offer = _offer(turn, call)
    rules = turn.state.order.rules.get(offer.source), turn.agent.rules.get(offer.source)
    if offer.effect == "read" or not any(rule and rule.undo for rule in rules):
        return None
    return turn.key_for(offer.tool.name, call.arguments, call.occurrence)


def _done(turn: AgentTurn, call: Call, grant: int, result: Returned, *, late: bool) -> ActionEnded:
    """Return the notice that a granted call is done, with its result if the router needs that."""
    offer, output = _offer(turn, call), result.output
    if offer.effect == "read":
        cache = offer.cache and not result.stale and FILE not in result.marks.values()
        return ActionEnded(call.id, grant, "done", output if cache else None, cache=cache)
    if not (call.has_undo or late):
        return ActionEnded(call.id, grant, "done")
    key = turn.key_for(offer.tool.name, call.arguments, call.occurrence) if call.has_undo else None
    marks = marks_held([call.arguments, output], call.marks | result.marks) if key else {}
    return ActionEnded(call.id, grant, "done", output, late=late, key=key, validated=marks)


def _delegate(turn: AgentTurn, call: Call, offer: e.Offer, arguments: Json) -> None:
    known = call.marks
    if call.checked and not is_marked(call.checked, known):
        arguments = call.made.arguments  # With no mark, the delegate will validate its input.
    input = arguments["task"] if offer.bare_input and not call.made.delegate else arguments
    turn.to_router(Delegate(call.id, offer.source, input, marks_to_send(input, known)))


def checked_arguments(turn: AgentTurn, call: Call, offer: e.Offer, arguments: Json) -> Json:
    """Check the arguments, and end the call if they are wrong. Users' validators run elsewhere."""
    try:
        if not isinstance(arguments, dict):
            raise ValueError("they must be one JSON object")
        shape = turn.agent.parameters(offer)
        return arguments if shape.runs_users_code else shape.check(arguments)
    except ValueError as error:
        _refuse_arguments(turn, call, str(error))
        return None


def _refuse_arguments(turn: AgentTurn, call: Call, why: str) -> None:
    message = f"Wrong arguments for {call.made.name}: {why}"
    results.end(turn, call, failure=Failure("bad_arguments", message))


def _admitted(turn: AgentTurn, offer: e.Offer) -> bool:
    return turn.admits(f"tool:{offer.source}")


def _was_parked(turn: AgentTurn, call: Call) -> bool:
    return bool((failing := turn.state.failing.get(call.id)) and failing.parked)


def _is_down(turn: AgentTurn, call: Call) -> bool:
    """If the tool's breaker is open, park the call or fail it."""
    offer = _offer(turn, call)
    if offer.stale or _admitted(turn, offer):
        return False
    message = f"{offer.tool.name} keeps failing, so it is not being called for now."
    if failure := outages.stopped(turn, call.id, f"tool:{offer.source}", message):
        fail(turn, call, failure)
    return True


def fail(turn: AgentTurn, call: Call, failure: Failure) -> None:
    """End a call that will not be tried again."""
    if call.grants:
        turn.to_router(ActionEnded(call.id, call.grants, call.outcome, failure=failure))
    untrusted = _offer(turn, call).untrusted and call.failures > 0
    results.end(turn, call, failure=failure, untrusted=untrusted)


def _offer(turn: AgentTurn, call: Call) -> e.Offer:
    offer = turn.state.offer_for(call)
    assert offer
    return offer


def _start(turn: AgentTurn, call: Call) -> None:
    if turn.seconds_left <= 0:
        turn.run_out_of_time()
        return
    offer, name = _offer(turn, call), turn.next_effect()
    # The task's deadline acts as a cancel, and a cancel never interrupts an action.
    left = turn.seconds_left if offer.effect == "read" else turn.working_seconds_left
    validation = Validation(call.marks, call.made.arguments, call.checked)
    turn.record(e.ToolStarted(name, call.id))
    turn.effects[name] = RunTool(
        offer,
        call.arguments,
        turn.call_context(validation, offer.tool.name, call.arguments, call.occurrence),
        min(left, offer.timeout_seconds or left),
        turn.result_limit,
        stale_only=offer.stale and not _admitted(turn, offer),
        call=call.id,
    )


def answered(turn: AgentTurn, answer: Answer) -> None:
    call = turn.state.open_calls.get(answer.call)
    if call and call.is_sleeping:
        turn.record(e.SleepEnded(call.id))
    elif call and call.is_timed:
        results.end(turn, call, answer.output, answer.failure, marks=answer.validated)
    elif call and call.phase == "sent":
        # A failure before any grant is the router's refusal. A later one may quote the tool.
        from_the_tool = call.grants > 0 or not answer.failure
        untrusted = answer.untrusted or (_offer(turn, call).untrusted and from_the_tool)
        marks = answer.validated
        results.end(turn, call, answer.output, answer.failure, untrusted=untrusted, marks=marks)


def tool_ended(turn: AgentTurn, started: e.ToolStarted, outcome: Outcome) -> None:
    call, result = turn.state.calls[started.call], outcome.result
    offer, seconds = _offer(turn, call), outcome.seconds
    if isinstance(result, Returned):
        turn.record(e.ToolStopped(started.effect, call.id, "done", seconds))
        if not result.stale:
            turn.observe(f"tool:{offer.source}", "ok")
        _end_with(turn, call, result)
        return
    if isinstance(result, CutShort):
        why = "was aborted" if turn.state.halted else f"did not finish in {seconds:.3g} s"
        result = Raised(
            Failure("timeout", f"{offer.tool.name} {why}."),
            outage=not turn.state.halted,
            unreachable=True,
            earlier=result.earlier,
        )
    if offer.effect == "once" and result.may_have_acted:
        turn.observe(f"tool:{offer.source}", "failed", doubted=f"tool:{offer.source}")
        _give_up(turn, started, result.failure, seconds)
        return
    in_doubt = offer.effect == "once" and not result.did_nothing
    turn.record(e.ToolStopped(started.effect, call.id, "failed", seconds, result.failure, in_doubt))
    if isinstance(outcome.result, CutShort) and _has_had_too_little_time(turn, offer, seconds):
        turn.run_out_of_time()
        fail(turn, call, result.failure)
    else:
        _retry_or_end(turn, call, offer, result)


def _has_had_too_little_time(turn: AgentTurn, offer: e.Offer, seconds: float) -> bool:
    """That is no outage. Parking would give the time back, and the call would be tried for ever."""
    return turn.working_seconds_left < TIMER_SLACK_SECONDS < (offer.timeout_seconds or 0) - seconds


def _end_with(turn: AgentTurn, call: Call, result: Returned) -> None:
    offer = _offer(turn, call)
    turn.blobs |= result.blobs
    if call.grants:
        turn.to_router(_done(turn, call, call.grants, result, late=False))
    _note_if_lost(turn, call, result)
    results.end(
        turn,
        call,
        result.output,
        untrusted=offer.untrusted or result.untrusted,
        stale_seconds=result.age_seconds if result.stale else None,
        marks=result.marks,
    )


def _note_if_lost(turn: AgentTurn, call: Call, result: Returned) -> None:
    if result.lost:
        turn.note("result_lost", f"{call.made.name} ran, but its result is lost. {result.lost}")


def _retry_or_end(turn: AgentTurn, call: Call, offer: e.Offer, raised: Raised) -> None:
    repeatable = offer.effect != "once" and raised.outage and call.failures <= offer.retries
    seconds = turn.backoff_seconds(call.failures)
    service, failure = f"tool:{offer.source}", raised.failure
    if repeatable and not turn.state.halted and outages.has_time(turn, call.id, service, seconds):
        turn.pause(seconds, call.id)
    elif not raised.outage:
        fail(turn, call, failure)
    else:
        cause: outages.Cause = "unreachable" if raised.unreachable else "unclear"
        may_wait = offer.effect != "once" and not offer.stale
        final = outages.failed(turn, call.id, service, failure, cause, may_wait=may_wait)
        if final and raised.earlier and not turn.state.halted:
            _end_with(turn, call, raised.earlier)
        elif final:
            fail(turn, call, final)


def tool_lost(turn: AgentTurn, started: e.ToolStarted) -> None:
    call = turn.state.calls[started.call]
    if call.grants and _offer(turn, call).effect == "once":
        cause = Failure("crashed", f"Its process stopped while {call.made.name} was running.")
        _give_up(turn, started, cause, 0)
    else:
        turn.record(e.ToolStopped(started.effect, call.id, "lost"))


def _give_up(turn: AgentTurn, started: e.ToolStarted, cause: Failure, seconds: float) -> None:
    """Record that the outcome is unknown, so that the router asks a person about it."""
    if turn.state.remote and not turn.state.remote.report:
        cause = Failure(cause.code, f"{cause.message} If it arrived, the value is its id there.")
    turn.record(e.ToolStopped(started.effect, started.call, "unknown", seconds, cause))
    grants = turn.state.calls[started.call].grants
    turn.to_router(ActionEnded(started.call, grants, "unknown", failure=cause))


def settle_unknown(turn: AgentTurn, outcome: Outcome) -> None:
    (call, grant), result = turn.state.given_up[outcome.effect], outcome.result
    if isinstance(result, Returned):
        turn.blobs |= result.blobs
        turn.record(e.ToolSettled(outcome.effect, call, "done", validated=result.marks))
        _note_if_lost(turn, turn.state.calls[call], result)
        turn.to_router(_done(turn, turn.state.calls[call], grant, result, late=True))
    elif isinstance(result, Raised) and not result.may_have_acted:
        turn.record(e.ToolSettled(outcome.effect, call, "failed", not result.did_nothing))
        turn.to_router(ActionEnded(call, grant, "failed", failure=result.failure, late=True))
