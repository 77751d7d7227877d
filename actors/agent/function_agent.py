"""Decides for a function agent, which is run again on the answers so far until it returns."""

from callboard.actors.agent import calls, outputs
from callboard.actors.agent.effects import Blocked, CutShort, Raised, Request, Returned, RunFunction
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.context import Validation
from callboard.actors.runtime.turn import Outcome
from callboard.contracts.events import assignment as e


def run_function(turn: AgentTurn) -> None:
    state, name = turn.state, turn.next_effect()
    answered = tuple(
        (Request(call.made.name, call.made.arguments, call.made.delegate), call.result)
        for call in state.calls.values()
        if call.result
    )
    turn.record(e.FunctionStarted(name))
    turn.effects[name] = RunFunction(
        state.order.input,
        answered,
        turn.call_context(Validation(dict(state.validated), state.order.input, state.input)),
        turn.seconds_left,
        state.longest_run_seconds,
        turn.agent.checks(state.order),
    )


def function_ended(turn: AgentTurn, outcome: Outcome) -> None:
    result = outcome.result
    blobs, refs = (
        (result.blobs, result.refs) if isinstance(result, Returned | Blocked) else ({}, ())
    )
    turn.blobs |= blobs
    turn.record(e.FunctionStopped(outcome.effect, outcome.seconds, refs))
    if turn.state.halted:
        return
    match result:
        case Blocked(requests, checked=checked, marks=marks):
            for each, own in zip(requests, checked, strict=True):
                calls.make(turn, each.name, each.arguments, own, marks, delegate=each.delegate)
        case Returned(output, dropped=dropped, checked=validated, marks=marks):
            for name in dropped:
                message = f"{turn.agent.name} returned without awaiting {name}, which did not run."
                turn.note("not_awaited", message)
            try:
                output = outputs.checked(turn, output, validated)
                outputs.deliver(turn, output, marks | (validated.marks if validated else {}))
            except ValueError as error:
                turn.halt("invalid_output", f"{turn.agent.name} returned something wrong: {error}")
        case Raised(failure, outage):
            if outage:
                turn.observe(f"agent:{turn.agent.name}", "failed")
            turn.halt(failure.code, failure.message)
        case CutShort():
            turn.run_out_of_time()
