"""An assignment's output: checked against its schema, and handed back."""

from callboard.actors.agent.shift import Shift
from callboard.actors.agent.validation import Checked
from callboard.actors.tools.shapes import REPORT
from callboard.contracts.base import Json
from callboard.contracts.values import REF, as_text


def checked(shift: Shift, output: Json, validated: Checked | None) -> Json:
    """Raises ValueError with what is wrong. `validated` is from users' validators, if any ran."""
    order = shift.state.order
    if validated and validated.error is not None:
        raise ValueError(validated.error)
    if validated:
        return validated.value
    if order.review and isinstance(output, bool):
        output = {"approve": output}
    if shape := shift.kit.output_shape(order):
        output = shape.check(output)
    if _is_report(shift) and (invented := [r for r in output["refs"] if not _has_seen(shift, r)]):
        raise ValueError(
            f"These refs were never given to you or produced by you: {', '.join(invented)}. "
            "List only those that were"
        )
    return output


def deliver(shift: Shift, output: Json, marks: dict[str, str]) -> None:
    for matter in output["unresolved"] if _is_report(shift) else ():
        shift.note("unresolved", matter)
    shift.complete(output, marks)


def _is_report(shift: Shift) -> bool:
    return shift.kit.output_of(shift.state.order) == REPORT


def _has_seen(shift: Shift, ref: str) -> bool:
    """A ref may also be a path, URL or id, if it was in the input or in a call that succeeded."""
    state = shift.state
    if REF.fullmatch(ref) or ref.startswith("ref:"):
        return ref in state.refs
    worked = [c for c in state.calls.values() if c.result and not c.result.failure]
    seen = [
        state.order.input,
        *(part for c in worked if c.result for part in (c.arguments, c.result.output)),
    ]
    return bool(ref) and any(ref in as_text(value) for value in seen)
