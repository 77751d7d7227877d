"""A function agent's turns: run from the top on the answers so far, until it returns."""

from callboard.actors.agent import calls, outputs
from callboard.actors.agent.effects import Blocked, CutShort, Raised, Request, Returned, RunFunction
from callboard.actors.agent.shift import Shift
from callboard.actors.context import Validation
from callboard.actors.runtime.turn import Outcome
from callboard.contracts.events import assignment as e


def run_function(shift: Shift) -> None:
    state, name = shift.state, shift.turn.next_effect()
    answered = tuple(
        (Request(call.made.name, call.made.arguments, call.made.delegate), call.result)
        for call in state.calls.values()
        if call.result
    )
    shift.record(e.FunctionStarted(name))
    shift.turn.effects[name] = RunFunction(
        state.order.input,
        answered,
        shift.surroundings(Validation(dict(state.validated), state.order.input, state.input)),
        shift.seconds_left,
        state.longest_run_seconds,
        shift.kit.checks(state.order),
    )


def function_ended(shift: Shift, outcome: Outcome) -> None:
    result = outcome.result
    blobs = result.blobs if isinstance(result, Returned | Blocked) else {}
    shift.turn.blobs |= blobs
    refs = tuple(f"ref:{name}" for name in blobs)
    shift.record(e.FunctionStopped(outcome.effect, outcome.seconds, refs))
    if shift.state.halted:
        return
    match result:
        case Blocked(requests, checked=checked, marks=marks):
            for each, own in zip(requests, checked, strict=True):
                calls.make(shift, each.name, each.arguments, own, marks, delegate=each.delegate)
        case Returned(output, dropped=dropped, checked=validated, marks=marks):
            for name in dropped:
                message = f"{shift.kit.name} returned without awaiting {name}, which did not run."
                shift.note("not_awaited", message)
            try:
                output = outputs.checked(shift, output, validated)
                outputs.deliver(shift, output, validated.marks if validated else marks)
            except ValueError as error:
                shift.halt("invalid_output", f"{shift.kit.name} returned something wrong: {error}")
        case Raised(failure, outage):
            if outage:
                shift.turn.witnessed.append((f"agent:{shift.kit.name}", "failed"))
            shift.halt(failure.code, failure.message)
        case CutShort():
            shift.run_out_of_time()
