"""An assignment's instructions, where they depend on it. They are worked out once, and recorded."""

from callboard.actors.agent.effects import CutShort, Raised, Returned, WriteInstructions
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.context import Validation
from callboard.actors.expressions import render
from callboard.actors.runtime.turn import Outcome
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import assignment as e
from callboard.contracts.team import TEMPLATE_NAMES, InstructionsSpec
from callboard.contracts.values import as_text


def start(turn: AgentTurn) -> bool:
    """Fill in the template, or start the function. Return whether the model call must wait."""
    state, source = turn.state, turn.agent.spec.instructions
    if not state.brief.awaits_instructions:
        return False
    if isinstance(source, InstructionsSpec) and source.python is not None:
        name, input = turn.next_effect(), state.order.input
        turn.record(e.InstructionsRequested(name))
        context = turn.call_context(Validation(dict(state.validated), input, state.input))
        turn.effects[name] = WriteInstructions(input, context, turn.seconds_left)
        return True
    try:
        turn.record(e.Instructed(source if isinstance(source, str) else _filled_in(turn, source)))
    except CallboardError as error:
        turn.halt(error.code, f"The instructions of {turn.agent.name} failed. {error.message}")
    return False


def _filled_in(turn: AgentTurn, source: InstructionsSpec) -> str:
    order = turn.state.order
    names = dict(
        zip(TEMPLATE_NAMES, (order.input, order.metadata, order.tenant, turn.task), strict=True)
    )
    return as_text(render(source.template, names))


def ended(turn: AgentTurn, outcome: Outcome) -> None:
    turn.record(e.FunctionStopped(outcome.effect, outcome.seconds))
    match outcome.result:
        case Returned(text, blobs, refs):
            turn.blobs |= blobs
            turn.record(e.Instructed(text, refs))
        case Raised(failure, outage):
            if outage:
                turn.observe(f"agent:{turn.agent.name}", "failed")
            message = f"The instructions of {turn.agent.name} failed. {failure.message}"
            turn.halt(failure.code, message)
        case CutShort():
            turn.run_out_of_time()
