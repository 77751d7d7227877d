"""Decides for a function agent, whose function goes on whenever there are answers to give it."""

from msgspec.structs import replace

from callboard.actors.agent import calls, guest_calls, outputs, results
from callboard.actors.agent.effects import (
    Blocked,
    CutShort,
    Raised,
    Request,
    Returned,
    RunFunction,
    StepResult,
)
from callboard.actors.agent.state import AssignmentState
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.context import Validation
from callboard.actors.runtime.turn import Outcome
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import AwaitSignal, Sleep


def can_go_on(state: AssignmentState) -> bool:
    """Whether it has something to do while calls are open. Only a sleep or a wait may be."""
    has_news = bool(state.answers) or state.blocked_in != state.last_run
    return has_news and all(call.is_timed for call in state.open_calls.values())


def run_function(turn: AgentTurn) -> None:
    state, name = turn.state, turn.next_effect()
    turn.record(e.FunctionStarted(name))
    turn.effects[name] = RunFunction(
        state.order.input,
        state.batches,
        len(state.batches),
        state.open_requests,
        state.blocked_in,
        turn.call_context(Validation(dict(state.validated), state.order.input, state.input)),
        turn.seconds_left,
        min(1 + 2 * state.longest_run_seconds + state.suspended_seconds, turn.seconds_left / 2),
        turn.agent.checks(state.order),
    )


def function_ended(turn: AgentTurn, outcome: Outcome) -> None:
    result = outcome.result
    blobs, refs = (
        (result.blobs, result.refs) if isinstance(result, Returned | Blocked) else ({}, ())
    )
    turn.blobs |= blobs
    seconds, waits_on = outcome.seconds, False
    if isinstance(result, Blocked):
        seconds, waits_on = max(seconds - result.idle_seconds, 0), not result.requests
    stopped = e.FunctionStopped(outcome.effect, seconds, refs, waits_on=waits_on)
    if isinstance(result, Returned | Blocked) and result.spare != turn.state.spare_signals:
        stopped = replace(stopped, spare_signals=result.spare)
    turn.record(stopped)
    if turn.state.halted:
        return
    if isinstance(result, Returned | Blocked) and result.has_changed_prompts:
        turn.note(
            "prompt_changed",
            f"Run again, {turn.agent.name} sent its model another prompt than before, and got "
            "the stored answer. Put clocks, chance and reads in `context.step`.",
        )
    match result:
        case Blocked(requests, checked=checked, marks=marks, steps=steps):
            for each, own, step in zip(requests, checked, steps, strict=True):
                if each.kind in ("tool", "delegate"):
                    asks = each.kind == "delegate"
                    calls.make(turn, each.name, each.arguments, own, marks, delegate=asks)
                elif each.kind == "model":
                    guest_calls.make(turn, each.arguments)
                else:
                    _make_own_call(turn, each, step)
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


def _make_own_call(turn: AgentTurn, request: Request, step: StepResult | None) -> None:
    """Record a step, which has run, or ask the router for a sleep or a wait."""
    assert request.kind != "tool" and request.kind != "delegate"
    id = turn.state.next_call
    turn.record(e.CallMade(id, request.name, request.arguments, kind=request.kind))
    if step:
        call, kind = turn.state.calls[id], step.python_type
        results.end(turn, call, step.output, step.failure, marks=step.marks, python_type=kind)
        return
    turn.record(e.CallSent(id))
    if request.kind == "sleep":
        turn.to_router(Sleep(id, request.arguments["seconds"], is_poll=False))
    else:
        turn.to_router(AwaitSignal(id, request.name, request.arguments["timeout"]))
