"""Handles the router's grant for a call, in which a person may have edited the arguments."""

from functools import partial

from callboard.actors.agent import calls
from callboard.actors.agent.state import Call
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.tools.base import Shape
from callboard.actors.tools.validators import field_tag
from callboard.contracts.base import Json
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import ActionEnded, Grant
from callboard.contracts.validated import is_marked, mark


def granted(turn: AgentTurn, grant: Grant) -> None:
    call = turn.state.open_calls.get(grant.call)
    if not call or call.phase != "sent":
        return
    offer, made, approved = turn.state.offer_for(call), call.made, grant.arguments
    assert offer
    shape = turn.agent.parameters(offer)
    asked = made.checked if shape.runs_users_code else _as_asked(shape, call)
    if approved == asked:
        turn.record(e.CallGranted(call.id, made.arguments))
    elif shape.runs_users_code and asked is None:
        turn.record(e.CallGranted(call.id, approved, checked=approved))
    elif shape.runs_users_code:
        marks = dict(grant.validated)
        edited = _with_edits(made.arguments, asked, approved, call.marks, marks)
        turn.record(e.CallGranted(call.id, edited, edited=True, validated=marks))
    elif calls.checked_arguments(turn, call, offer, approved) is None:
        turn.to_router(ActionEnded(call.id, call.grants + 1, "skipped"))
    else:
        edited = _without_defaults(made.arguments, asked, approved)
        turn.record(e.CallGranted(call.id, edited, edited=True, validated=grant.validated))


def _as_asked(shape: Shape, call: Call) -> Json:
    try:
        return shape.check(call.made.arguments)
    except ValueError:  # The tool has changed while the call waited.
        return None


def _without_defaults(given: Json, shown: Json, edited: Json) -> Json:
    """Leave out the defaults that a person was shown and did not change, as the model did."""
    if all(isinstance(each, list) for each in (given, shown, edited)) and len(given) == len(edited):
        return list(map(_without_defaults, given, shown, edited))
    if not all(isinstance(each, dict) for each in (given, shown, edited)):
        return edited
    return {
        key: _without_defaults(given.get(key), shown.get(key), part)
        for key, part in edited.items()
        if key in given or key not in shown or part != shown[key]
    }


def _with_edits(
    given: Json, shown: Json, edited: Json, known: dict[str, str], marks: dict[str, str]
) -> Json:
    """Put a person's edits into the arguments as they were given.

    The person saw them validated, and what they left alone must not be validated on top of that.
    So it is taken from `given`. Where that has no raw value for it, it gets a mark in `marks`.
    """
    if edited == shown:
        return given
    merge = partial(_with_edits, known=known, marks=marks)
    if all(isinstance(each, dict) for each in (given, shown, edited)):
        is_raw = given != shown or not is_marked(given, known)
        for key, part in edited.items():
            if key in shown and part == shown[key] and not (is_raw and key in given):
                marks |= mark(part, field_tag(key))
        return {
            key: merge(given[key], shown[key], part) if key in given and key in shown else part
            for key, part in edited.items()
        }
    if all(isinstance(each, list) for each in (given, shown, edited)) and len(given) == len(shown):
        if len(edited) == len(shown):
            return list(map(merge, given, shown, edited))
        return [given[shown.index(item)] if item in shown else item for item in edited]
    return edited
