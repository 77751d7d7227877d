"""An assignment's output: checked against its schema, and handed back."""

from callboard.actors.agent.turn import AgentTurn
from callboard.actors.agent.validation import Checked
from callboard.actors.tools.shapes import REPORT
from callboard.contracts.base import Json
from callboard.contracts.events.assignment import OutputDrafted
from callboard.contracts.files import marks_held
from callboard.contracts.values import REF, as_text


def checked(turn: AgentTurn, output: Json, validated: Checked | None) -> Json:
    """Return the output or raise ValueError. `validated` is the result of users' validators."""
    order = turn.state.order
    if validated and validated.error is not None:
        raise ValueError(validated.error)
    if validated:
        turn.blobs |= validated.blobs
        return validated.value
    if order.review and isinstance(output, bool):
        output = {"approve": output}
    if shape := turn.agent.output_shape(order):
        output = shape.check(output)
    if _is_report(turn) and (invented := [r for r in output["refs"] if not _has_seen(turn, r)]):
        raise ValueError(
            f"These refs were never given to you or produced by you: {', '.join(invented)}. "
            "List only those that were"
        )
    return output


def deliver(turn: AgentTurn, output: Json, marks: dict[str, str]) -> None:
    if turn.state.brief.guards:
        turn.record(OutputDrafted(output, marks_held(output, marks)))
    else:
        release(turn, output, marks)


def release(turn: AgentTurn, output: Json, marks: dict[str, str]) -> None:
    for matter in output["unresolved"] if _is_report(turn) else ():
        turn.note("unresolved", matter)
    turn.complete(output, marks)


def _is_report(turn: AgentTurn) -> bool:
    return turn.agent.output_of(turn.state.order) == REPORT


def _has_seen(turn: AgentTurn, ref: str) -> bool:
    """A ref may also be a path, URL or id, if it was in the input or in a call that succeeded."""
    state = turn.state
    if REF.fullmatch(ref) or ref.startswith("ref:"):
        return ref in state.refs
    worked = [c for c in state.calls.values() if c.result and not c.result.failure]
    seen = [
        state.order.input,
        *(part for c in worked if c.result for part in (c.arguments, c.result.output)),
    ]
    return bool(ref) and any(ref in as_text(value) for value in seen)
