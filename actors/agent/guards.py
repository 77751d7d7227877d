"""Output guards. An output that fits its schema is only a draft until they have passed it."""

from callboard.actors.agent import outputs
from callboard.actors.agent.effects import CutShort, Raised, Returned, RunGuards
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.context import Validation
from callboard.actors.runtime.turn import Outcome
from callboard.contracts.events import assignment as e

MAX_REFUSALS = 2


def start(turn: AgentTurn) -> bool:
    """Start the guards if a draft waits for them, and return whether one does."""
    state, draft = turn.state, turn.state.draft
    if draft is None:
        return False
    name = turn.next_effect()
    turn.record(e.GuardsStarted(name))
    turn.effects[name] = RunGuards(
        state.brief.guards,
        draft.output,
        turn.call_context(Validation(state.validated | draft.validated)),
        turn.seconds_left,
        turn.agent.output_shape(state.order),
    )
    return True


def ended(turn: AgentTurn, outcome: Outcome) -> None:
    turn.record(e.FunctionStopped(outcome.effect, outcome.seconds))
    state, name = turn.state, turn.agent.name
    if state.halted:
        return
    match outcome.result:
        case Returned(output, blobs, marks=marks):
            turn.blobs |= blobs
            outputs.release(turn, output, marks)
        case Raised(failure, did_nothing=True):
            may_retry = state.brief.model and state.steps < turn.agent.spec.max_steps
            if may_retry and state.refusals < MAX_REFUSALS:
                correction = f"That reply was refused: {failure.message} Answer again."
                turn.record(e.ReplyRefused(correction, by_guard=True))
            else:
                turn.halt("output_refused", f"A guard refused {name}'s output: {failure.message}")
        case Raised(failure):
            turn.halt(failure.code, f"The guard on {name}'s output failed. {failure.message}")
        case CutShort():
            turn.run_out_of_time()
