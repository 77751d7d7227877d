"""The life of a call: checked, sent to the router if it needs leave, started, and ended."""

from callboard.actors.agent import results
from callboard.actors.agent.effects import CutShort, Raised, Returned, RunTool
from callboard.actors.agent.shift import Shift
from callboard.actors.agent.state import Call
from callboard.actors.runtime.turn import Outcome
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import (
    ActionEnded,
    Answer,
    AskHuman,
    Delegate,
    Grant,
    RequestAction,
)
from callboard.contracts.values import suggestion


def make(shift: Shift, name: str, arguments: Json, *, delegate: bool = False) -> None:
    shift.record(e.CallMade(f"c{len(shift.state.calls) + 1}", name, arguments, delegate))


def drive(shift: Shift) -> None:
    """Takes every open call as far as it can go."""
    state = shift.state
    children = sum(
        _is_child(shift, call) for call in state.open_calls.values() if call.phase == "sent"
    )
    for call in list(state.open_calls.values()):
        if state.halted:
            return
        if call.phase == "new" and _is_child(shift, call):
            if children < shift.kit.spec.max_children:
                _open(shift, call)
                children += call.result is None
        elif call.phase == "new":
            _open(shift, call)
        elif call.phase == "ready":
            _start(shift, call)


def _is_child(shift: Shift, call: Call) -> bool:
    offer = shift.state.offer_for(call)
    return offer is not None and offer.kind == "delegate"


def _open(shift: Shift, call: Call) -> None:
    offer, made = shift.state.offer_for(call), call.made
    leads_in_code = shift.state.brief.model is None
    if offer is None or (leads_in_code and made.delegate != (offer.kind == "delegate")):
        kinds = ("delegate",) if made.delegate else ("tool", "human")
        names = [o.tool.name for o in shift.state.offers if not leads_in_code or o.kind in kinds]
        message = (
            f"{shift.kit.name} has no {kinds[0]} {made.name[:64]!r}. {suggestion(made.name, names)}"
        )
        results.end(shift, call, failure=Failure("not_allowed", message))
        return
    arguments = made.arguments if made.delegate else _checked(shift, call, offer, made.arguments)
    if call.result or (offer.kind == "tool" and _is_down(shift, call, offer)):
        return
    if offer.kind == "tool" and not offer.needs_grant:
        _start(shift, call)
        return
    shift.record(e.CallSent(call.id))
    if offer.kind == "delegate":
        bare = offer.bare_input and not made.delegate
        shift.tell(Delegate(call.id, offer.source, arguments["task"] if bare else arguments))
    elif offer.kind == "human":
        shift.tell(AskHuman(call.id, arguments["question"]))
    else:
        tool = offer.tool
        shift.tell(RequestAction(call.id, tool.name, offer.source, arguments, tool.parameters))


def _checked(shift: Shift, call: Call, offer: e.Offer, arguments: Json) -> Json:
    """Ends the call if the arguments are wrong."""
    try:
        if not isinstance(arguments, dict):
            raise ValueError("they must be one JSON object")
        return shift.kit.parameters(offer).check(arguments)
    except ValueError as error:
        message = f"Wrong arguments for {offer.tool.name}: {error}"
        results.end(shift, call, failure=Failure("bad_arguments", message))
        return None


def _admitted(shift: Shift, offer: e.Offer) -> bool:
    return shift.turn.admits(f"tool:{offer.source}", shift.turn.task)


def _is_down(shift: Shift, call: Call, offer: e.Offer) -> bool:
    if offer.stale or _admitted(shift, offer):
        return False
    message = f"{offer.tool.name} keeps failing, so it is not being called for now."
    results.end(shift, call, failure=Failure("breaker_open", message))
    return True


def _offer(shift: Shift, call: Call) -> e.Offer:
    offer = shift.state.offer_for(call)
    assert offer
    return offer


def _start(shift: Shift, call: Call) -> None:
    if shift.seconds_left <= 0:
        shift.run_out_of_time()
        return
    offer, name = _offer(shift, call), shift.turn.next_effect()
    # The task's deadline is a cancel, and that never cuts an action short.
    left = shift.seconds_left if offer.effect == "read" else shift.working_seconds_left
    shift.record(e.ToolStarted(name, call.id))
    shift.turn.effects[name] = RunTool(
        offer,
        call.arguments,
        shift.surroundings(offer.tool.name, call.arguments, call.occurrence),
        min(left, offer.timeout_seconds or left),
        shift.result_limit,
        stale_only=offer.stale and not _admitted(shift, offer),
    )


def granted(shift: Shift, grant: Grant) -> None:
    call = shift.state.open_calls.get(grant.call)
    if not call or call.phase != "sent":
        return
    offer = _offer(shift, call)
    shape = shift.kit.parameters(offer)
    try:
        asked, again = shape.check(call.made.arguments), shape.check(call.made.arguments)
    except ValueError:  # The tool has changed while the call waited.
        asked = again = None
    if grant.arguments == asked:
        # The tool validates what it is given, and a second pass could alter what was approved.
        shift.record(e.CallGranted(call.id, call.made.arguments, edited=False))
    elif _checked(shift, call, offer, grant.arguments) is None:
        shift.tell(ActionEnded(call.id, call.grants + 1, "skipped"))
    else:
        edited = _was_edited(grant.arguments, asked, again)
        shift.record(e.CallGranted(call.id, grant.arguments, edited))


def _was_edited(given: Json, asked: Json, again: Json) -> bool:
    """A default that is new each time, such as an id or the time, is not a person's edit."""
    if all(isinstance(each, dict) for each in (given, asked, again)):
        return any(_was_edited(given.get(k), asked.get(k), again.get(k)) for k in given | asked)
    return bool(asked == again and given != asked)


def answered(shift: Shift, answer: Answer) -> None:
    call = shift.state.open_calls.get(answer.call)
    if call and call.phase == "sent":
        # A failure before any grant is the router's refusal. One after it is the tool's own words.
        from_the_tool = call.grants > 0 or not answer.failure
        untrusted = answer.untrusted or (_offer(shift, call).untrusted and from_the_tool)
        results.end(shift, call, answer.output, answer.failure, untrusted=untrusted)


def tool_ended(shift: Shift, started: e.ToolStarted, outcome: Outcome) -> None:
    call, result = shift.state.calls[started.call], outcome.result
    offer, seconds = _offer(shift, call), outcome.seconds
    if isinstance(result, Returned):
        shift.turn.blobs |= result.blobs
        shift.record(e.ToolStopped(started.effect, call.id, "done", seconds))
        if not result.stale:
            shift.turn.witnessed.append((f"tool:{offer.source}", "ok"))
        cache = offer.cache and not result.stale
        if call.grants:
            shift.tell(
                ActionEnded(
                    call.id, call.grants, "done", result.output if cache else None, cache=cache
                )
            )
        results.end(shift, call, result.output, untrusted=offer.untrusted, stale=result.stale)
        return
    if isinstance(result, CutShort):
        why = "was aborted" if shift.state.halted else f"did not finish in {seconds:.3g} s"
        result = Raised(
            Failure("timeout", f"{offer.tool.name} {why}."), outage=not shift.state.halted
        )
    if offer.effect == "once" and result.failure.code == "timeout":
        shift.turn.witnessed.append((f"tool:{offer.source}", "failed"))
        _give_up(shift, started, result.failure, seconds)
        return
    shift.record(e.ToolStopped(started.effect, call.id, "failed", seconds, result.failure))
    _retry_or_end(shift, call, offer, result)


def _retry_or_end(shift: Shift, call: Call, offer: e.Offer, raised: Raised) -> None:
    repeatable = offer.effect != "once" and raised.outage and call.failures <= offer.retries
    seconds = shift.backoff_seconds(call.failures)
    if repeatable and not shift.state.halted and seconds < shift.seconds_left:
        shift.pause(seconds, call.id)
        return
    if raised.outage:
        shift.turn.witnessed.append((f"tool:{offer.source}", "failed"))
    if call.grants:
        shift.tell(ActionEnded(call.id, call.grants, call.outcome, failure=raised.failure))
    results.end(shift, call, failure=raised.failure, untrusted=offer.untrusted)


def tool_lost(shift: Shift, started: e.ToolStarted) -> None:
    call = shift.state.calls[started.call]
    if _offer(shift, call).effect == "once":
        cause = Failure("crashed", f"Its process stopped while {call.made.name} was running.")
        _give_up(shift, started, cause, 0)
    else:
        shift.record(e.ToolStopped(started.effect, call.id, "lost"))


def _give_up(shift: Shift, started: e.ToolStarted, cause: Failure, seconds: float) -> None:
    """Nobody knows whether it took effect, so only a person can say what happens next."""
    shift.record(e.ToolStopped(started.effect, started.call, "unknown", seconds, cause))
    grants = shift.state.calls[started.call].grants
    shift.tell(ActionEnded(started.call, grants, "unknown", failure=cause))


def settle_unknown(shift: Shift, outcome: Outcome) -> None:
    (call, grant), result = shift.state.given_up[outcome.effect], outcome.result
    if isinstance(result, Returned):
        shift.turn.blobs |= result.blobs
        shift.record(e.ToolSettled(outcome.effect, call, "done"))
        shift.tell(ActionEnded(call, grant, "done", result.output, late=True))
    elif isinstance(result, Raised) and result.failure.code != "timeout":
        shift.record(e.ToolSettled(outcome.effect, call, "failed"))
        shift.tell(ActionEnded(call, grant, "failed", failure=result.failure, late=True))
