"""An assignment's input: checked against `accepts`, and against its function's parameter."""

from itertools import chain

from msgspec.structs import replace

from callboard.actors.agent import must_use
from callboard.actors.agent.effects import CheckInput, CutShort, Raised
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.agent.validation import Checked, with_users_code
from callboard.actors.runtime.turn import Outcome
from callboard.actors.tools.base import UNAVAILABLE, Shape
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import assignment as e
from callboard.contracts.files import Files
from callboard.contracts.messages import Assign


def accept(turn: AgentTurn, order: Assign) -> None:
    """Record the assignment. A file that came inline, as straight from the bus, is stored."""
    files, problem = Files(), None
    try:
        input = files.take_inline(order.input)
        if files.blobs:
            order = replace(order, input=input, validated=order.validated | files.marks)
            turn.blobs |= files.blobs
    except CallboardError as error:
        problem = error
    brief = turn.agent.brief(order, turn.task)
    lacking = {source: turn.agent.lacks(source, turn.instance) for source in order.tools}
    if down := {name for name, notes in lacking.items() for n in notes if n.code == UNAVAILABLE}:
        offers = tuple(o for o in brief.offers if o.kind != "tool" or o.source not in down)
        brief = replace(brief, offers=offers)
    turn.record(e.Assigned(order, brief))
    for note in chain(*lacking.values()):
        turn.note(note.code, note.message)
    if problem:
        turn.halt(problem.code, problem.message)
    _check_schema(turn)
    must_use.require_offers(turn)


def _check_schema(turn: AgentTurn) -> None:
    """Check the input against a schema that has no users' code, and so needs no effect."""
    accepts = _accepts(turn)
    if accepts and not accepts.runs_users_code:
        try:
            accepts.check(turn.state.order.input)
        except ValueError as error:
            _refuse(turn, str(error))


def start_validators(turn: AgentTurn) -> bool:
    """Start the input's validators, and return whether there are any left to run."""
    state, agent = turn.state, turn.agent
    function = agent.instructor if state.brief.awaits_instructions else agent.function
    if state.input_checked:
        return False
    accepts = with_users_code(_accepts(turn))
    parameter = with_users_code(function.input if function else None)
    if accepts and parameter and accepts.annotation == parameter.annotation:
        accepts = None
    if not (accepts or parameter):
        return False
    name = turn.next_effect()
    turn.record(e.FunctionStarted(name, validating=True))
    turn.effects[name] = CheckInput(
        state.order.input, accepts, parameter, dict(state.validated), turn.seconds_left
    )
    return True


def validators_ended(turn: AgentTurn, outcome: Outcome) -> None:
    result, effect, seconds = outcome.result, outcome.effect, outcome.seconds
    if isinstance(result, Checked) and result.error is None:
        turn.blobs |= result.blobs
        turn.record(e.FunctionStopped(effect, seconds, (), result.value, result.marks))
        return
    turn.record(e.FunctionStopped(effect, seconds))
    if isinstance(result, CutShort):
        turn.run_out_of_time()
    else:
        _refuse(turn, result.failure.message if isinstance(result, Raised) else result.error)


def _accepts(turn: AgentTurn) -> Shape | None:
    order, accepts = turn.state.order, turn.agent.spec.accepts
    if accepts is None or order.summary_tokens or order.review:
        return None
    return turn.agent.definition.shape(accepts)


def _refuse(turn: AgentTurn, why: str) -> None:
    turn.halt("bad_input", f"The input does not fit what {turn.agent.name} accepts: {why}")
