"""Where each input to an assignment goes, and what the agent does next after every one."""

from typing import Any

from callboard.actors.agent import calls, grants, inputs, leading, thinking
from callboard.actors.agent.kit import Kit
from callboard.actors.agent.shift import Shift
from callboard.actors.agent.state import AssignmentState, evolve
from callboard.actors.runtime.turn import Behaviour, Broken, Input, Interrupted, Outcome, Turn
from callboard.contracts import messages as m
from callboard.contracts.events import assignment as e

MAX_CRASHES = 5


class AgentRules(Behaviour[AssignmentState]):
    def __init__(self, kit: Kit) -> None:
        self._kit = kit

    def initial(self) -> AssignmentState:
        return AssignmentState()

    def evolve(self, state: AssignmentState, event: Any, time: float) -> None:
        evolve(state, event, time)

    def is_over(self, state: AssignmentState) -> bool:
        return state.ended

    def decide(self, turn: Turn[AssignmentState], input: Input) -> None:
        shift = Shift(turn, self._kit)
        if not turn.state.ended:
            shift.apply_own_rules()
        match input:
            case Outcome(late=True):
                _hear_late(shift, input)
                shift.report()
                return
            case Outcome():
                _hear_outcome(shift, input)
            case m.AgentMessage(body=body) if not turn.state.ended:
                _hear_router(shift, body)
            case Interrupted(effects, crashes):
                _lose(shift, effects)
                if crashes >= MAX_CRASHES:
                    message = f"Its process stopped {crashes} times in a row during the same work."
                    shift.halt(
                        "crashed", f"{message} Look for a tool that kills it, or exhausts memory."
                    )
            case Broken(failure=failure, effects=effects):
                _lose(shift, effects)
                shift.halt(failure.code, failure.message)
        _go_on(shift)
        shift.report()


def _hear_router(shift: Shift, body: m.Body) -> None:
    match body:
        case m.Assign() if not shift.state.assigned:
            shift.record(e.Assigned(body, shift.kit.brief(body, shift.turn.task)))
            inputs.check_schema(shift)
        case m.Loan():
            shift.record(e.LoanReceived(body.amount))
        case m.Grant():
            grants.granted(shift, body)
        case m.Answer():
            calls.answered(shift, body)
        case m.Stop():
            shift.halt(body.failure.code, body.failure.message)
        case m.Cancel():
            shift.halt("cancelled", f"{shift.kit.name} was cancelled.", "cancelled")


def _hear_outcome(shift: Shift, outcome: Outcome) -> None:
    match opened := shift.state.effects[outcome.effect]:
        case e.ModelRequested():
            thinking.model_call_ended(shift, opened, outcome)
        case e.ToolStarted():
            calls.tool_ended(shift, opened, outcome)
        case e.FunctionStarted(validating=True):
            inputs.validators_ended(shift, outcome)
        case e.FunctionStarted():
            leading.function_ended(shift, outcome)
        case e.Paused():
            shift.record(e.Resumed(outcome.effect, outcome.seconds))


def _hear_late(shift: Shift, outcome: Outcome) -> None:
    if outcome.effect in shift.state.lost:
        thinking.settle_lost_call(shift, outcome)
    elif outcome.effect in shift.state.given_up:
        calls.settle_unknown(shift, outcome)


def _lose(shift: Shift, effects: tuple[str, ...]) -> None:
    for effect in effects:
        match opened := shift.state.effects[effect]:
            case e.ModelRequested():
                shift.record(e.ModelLost(effect, "crash"))
            case e.ToolStarted():
                calls.tool_lost(shift, opened)
            case e.FunctionStarted():
                shift.record(e.FunctionStopped(effect))
            case e.Paused():
                shift.record(e.Resumed(effect))


def _go_on(shift: Shift) -> None:
    state = shift.state
    if state.ended:
        return
    if state.assigned and not state.halted:
        calls.drive(shift)
    if state.assigned and not (
        state.halted or state.effects or state.open_calls or state.borrowing
    ):
        if shift.seconds_left <= 0:
            shift.run_out_of_time()
        elif inputs.start_validators(shift):
            return
        elif state.brief.model is None:
            leading.run_function(shift)
        else:
            thinking.call_model(shift)
    if state.halted and not state.effects:
        shift.end_as_halted(state.halted)
