"""An assignment's input: checked against `accepts`, and against its function's parameter."""

from callboard.actors.agent.effects import CheckInput, CutShort, Raised
from callboard.actors.agent.shift import Shift
from callboard.actors.agent.validation import Checked, with_users_code
from callboard.actors.runtime.turn import Outcome
from callboard.actors.tools.base import Shape
from callboard.contracts.events import assignment as e


def check_schema(shift: Shift) -> None:
    """The part of the check that runs no users' code, and so needs no effect."""
    accepts = _accepts(shift)
    if accepts and not accepts.runs_users_code:
        try:
            accepts.check(shift.state.order.input)
        except ValueError as error:
            _refuse(shift, str(error))


def start_validators(shift: Shift) -> bool:
    """Return whether the input has validators that must run before anything else does."""
    state, function = shift.state, shift.kit.function
    if state.input_checked:
        return False
    accepts = with_users_code(_accepts(shift))
    parameter = with_users_code(function.input if function else None)
    if accepts and parameter and accepts.annotation == parameter.annotation:
        accepts = None
    if not (accepts or parameter):
        return False
    name = shift.turn.next_effect()
    shift.record(e.FunctionStarted(name, validating=True))
    shift.turn.effects[name] = CheckInput(
        state.order.input, accepts, parameter, dict(state.validated), shift.seconds_left
    )
    return True


def validators_ended(shift: Shift, outcome: Outcome) -> None:
    result, effect, seconds = outcome.result, outcome.effect, outcome.seconds
    if isinstance(result, Checked) and result.error is None:
        shift.record(e.FunctionStopped(effect, seconds, (), result.value, result.marks))
        return
    shift.record(e.FunctionStopped(effect, seconds))
    if isinstance(result, CutShort):
        shift.run_out_of_time()
    else:
        _refuse(shift, result.failure.message if isinstance(result, Raised) else result.error)


def _accepts(shift: Shift) -> Shape | None:
    order, accepts = shift.state.order, shift.kit.spec.accepts
    if accepts is None or order.summary_tokens or order.review:
        return None
    return shift.kit.definition.shape(accepts)


def _refuse(shift: Shift, why: str) -> None:
    shift.halt("bad_input", f"The input does not fit what {shift.kit.name} accepts: {why}")
