"""The agent's behaviour: it handles one input, and then starts whatever can come next."""

from functools import partial
from typing import Any

from callboard.actors.agent import (
    calls,
    function_agent,
    grants,
    guards,
    guest_calls,
    inputs,
    instructions,
    model_calls,
    model_loop,
    undoing,
)
from callboard.actors.agent.evolve import evolve
from callboard.actors.agent.remote import cancelling, following
from callboard.actors.agent.resolved import ResolvedAgent
from callboard.actors.agent.state import AssignmentState
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.runtime.turn import Behaviour, Broken, Input, Interrupted, Outcome
from callboard.contracts import messages as m
from callboard.contracts.events import assignment as e
from callboard.contracts.plan import MODEL

MAX_CRASHES = 5


class AgentRules(Behaviour[AssignmentState]):
    opening_messages = (m.Assign,)

    def __init__(self, agent: ResolvedAgent) -> None:
        self.new_turn = partial(AgentTurn, agent=agent)

    def initial(self) -> AssignmentState:
        return AssignmentState()

    def evolve(self, state: AssignmentState, event: Any, time: float) -> None:
        evolve(state, event, time)

    def is_over(self, state: AssignmentState) -> bool:
        return state.ended

    def decide(self, turn: AgentTurn, input: Input) -> None:
        outages = turn.state.outages
        if not turn.state.ended:
            turn.apply_own_rules()
        match input:
            case Outcome(late=True):
                _on_late_outcome(turn, input)
                turn.report(outages)
                return
            case Outcome():
                _on_outcome(turn, input)
            case m.AgentMessage(body=body) if not turn.state.ended:
                _on_message(turn, body)
            case Interrupted(effects, crashes):
                _record_lost(turn, effects)
                if crashes >= MAX_CRASHES:
                    message = f"Its process stopped {crashes} times in a row during the same work."
                    turn.halt(
                        "crashed", f"{message} Look for a tool that kills it, or exhausts memory."
                    )
            case Broken(failure=failure, effects=effects):
                _record_lost(turn, effects)
                turn.halt(failure.code, failure.message)
        _advance(turn)
        turn.report(outages)


def _on_message(turn: AgentTurn, body: m.Body) -> None:
    match body:
        case m.Assign() if not turn.state.assigned:
            (undoing.accept if body.undo else inputs.accept)(turn, body)
        case m.Loan():
            turn.record(e.LoanReceived(body.amount, body.expires))
        case m.Grant():
            grants.granted(turn, body)
        case m.Answer():
            calls.answered(turn, body)
        case m.Wake() if turn.state.is_asleep(body.call):
            _on_wake(turn, body)
        case m.Stop():
            turn.halt(body.failure.code, body.failure.message)
        case m.Cancel():
            turn.halt("cancelled", f"{turn.agent.name} was cancelled.", "cancelled")


def _on_wake(turn: AgentTurn, wake: m.Wake) -> None:
    turn.record(e.Woken(wake.call))
    if not wake.until and (parked := turn.state.failing[wake.call].parked):
        if wake.call == MODEL:
            turn.halt(parked.failure.code, parked.failure.message)
        else:
            calls.fail(turn, turn.state.calls[wake.call], parked.failure)


def _on_outcome(turn: AgentTurn, outcome: Outcome) -> None:
    match opened := turn.state.effects[outcome.effect]:
        case e.ModelRequested() if opened.call:
            guest_calls.ended(turn, opened, outcome)
        case e.ModelRequested():
            model_loop.model_call_ended(turn, opened, outcome)
        case e.ToolStarted():
            calls.tool_ended(turn, opened, outcome)
        case e.FunctionStarted(validating=True):
            inputs.validators_ended(turn, outcome)
        case e.FunctionStarted():
            function_agent.function_ended(turn, outcome)
        case e.GuardsStarted():
            guards.ended(turn, outcome)
        case e.InstructionsRequested():
            instructions.ended(turn, outcome)
        case e.Paused():
            turn.record(e.Resumed(outcome.effect, outcome.seconds))


def _on_late_outcome(turn: AgentTurn, outcome: Outcome) -> None:
    if outcome.effect in turn.state.lost:
        model_calls.settle_lost_call(turn, outcome)
    elif outcome.effect in turn.state.given_up:
        calls.settle_unknown(turn, outcome)


def _record_lost(turn: AgentTurn, effects: tuple[str, ...]) -> None:
    for effect in effects:
        match opened := turn.state.effects[effect]:
            case e.ModelRequested():
                turn.record(e.ModelLost(effect, "crash"))
            case e.ToolStarted():
                calls.tool_lost(turn, opened)
            case e.FunctionStarted() | e.InstructionsRequested() | e.GuardsStarted():
                turn.record(e.FunctionStopped(effect))
            case e.Paused():
                turn.record(e.Resumed(effect))


def _advance(turn: AgentTurn) -> None:
    state = turn.state
    if state.ended:
        return
    if state.assigned and not state.halted:
        calls.drive(turn)
        guest_calls.drive(turn)
    if state.assigned and not (
        state.halted
        or state.ended
        or state.effects
        or (state.open_calls and not (state.remote or function_agent.can_go_on(state)))
        or state.borrowing
        or state.is_asleep(MODEL)
    ):
        if state.order.undo:
            undoing.end(turn)
        elif turn.seconds_left <= 0:
            turn.run_out_of_time()
        elif inputs.start_validators(turn) or instructions.start(turn) or guards.start(turn):
            return
        elif state.remote:
            following.advance(turn, state.remote)
        elif state.brief.model is None:
            function_agent.run_function(turn)
        elif not state.halted:
            model_loop.call_model(turn)
    is_over = state.halted and not state.effects and not state.ended
    if state.halted and is_over and not (state.remote and cancelling.start(turn, state.remote)):
        turn.end_as_halted(state.halted)
