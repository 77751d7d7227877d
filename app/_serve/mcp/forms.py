"""A question as an elicitation's form, and a filled form as a decision. There is no I/O here.

A form is flat, so a value that is not text is typed as JSON. No field has a default, so a form that
is sent back untouched approves nothing.
"""

import re
from typing import Any, NamedTuple

import mcp_types as types
import msgspec
from msgspec import UNSET

from callboard import _words as words
from callboard._tasks.service import Verdict
from callboard.contracts.base import Json
from callboard.contracts.decisions import precedes_undo
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Question

_HIDING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""These could hide or reorder a part of what a person approves."""
_VALUES = {
    "tool": "To approve with other arguments, give them all",
    "gate": "To approve another value in its place, give that",
    "unknown_outcome": "If it is done, give what the call returned",
    "question": "Your answer",
}


class Decision(NamedTuple):
    verdict: Verdict
    value: Any = UNSET
    reason: str = ""


def form_of(question: Question, fault: str = "") -> types.ElicitRequestFormParams:
    """`fault` says what was wrong with the last reply."""
    is_context = question.kind != "gate" and bool(question.input)
    facts = {
        "Why": question.reason or None,
        "Arguments": question.arguments,
        "The agent's input": words.brief(question.input, 2000) if is_context else None,
        "Value": question.input if question.kind == "gate" else None,
        "Confidence": question.confidence,
        "Alternatives": question.alternatives or None,
        "Your last reply was not accepted": fault or None,
    }
    # What is approved is never shortened.
    lines = [f"{name}: {words.in_full(fact)}" for name, fact in facts.items() if fact is not None]
    message = "\n".join([question.question, *lines]).replace("\r\n", "\n")
    fields = _fields(question)
    return types.ElicitRequestFormParams(
        message=_HIDING.sub(lambda found: ascii(found[0])[1:-1], message),
        requested_schema={"type": "object", "properties": fields, "required": [*fields][:1]},
    )


def decision_of(question: Question, reply: types.ElicitResult) -> Decision | None:
    """Return None if the question stays open. Raises `bad_decision` if the form is misfilled."""
    if reply.action != "accept":
        # Whoever declines to say whether a call took effect has not said that its step failed.
        refuses = reply.action == "decline" and question.kind != "unknown_outcome"
        return Decision("reject") if refuses else None
    filled = {name: each for name, each in (reply.content or {}).items() if not _is_blank(each)}
    if question.kind == "question":
        if not filled:
            raise _misfit("Fill in `answer`")
        # An answer may be any JSON, so whatever else the client collected goes to the agent too.
        is_plain = filled.keys() == {"answer"}
        return Decision("approve", _value(question, filled["answer"]) if is_plain else filled)
    # A misspelt edit must not approve the call as it stands.
    if unknown := filled.keys() - _fields(question).keys():
        raise _misfit(f"The form has no field {min(unknown)[:64]!r}")
    choices, choice = _choices(question), filled.get("decision")
    if not isinstance(choice, str) or choice not in choices:
        raise _misfit(f"Choose a `decision`: {', '.join(choices)}")
    if "value" in filled and choices[choice] != "approve":
        raise _misfit(f"`value` goes only with the decision {next(iter(choices))}")
    value = _value(question, filled["value"]) if "value" in filled else UNSET
    return Decision(choices[choice], value, str(filled.get("reason", "")))


def _fields(question: Question) -> dict[str, Json]:
    """The first is required."""
    hint = _VALUES[question.kind] + ("." if _takes_text(question) else ", as JSON.")
    value = {"type": "string", "description": hint}
    if question.kind == "question":
        return {"answer": value}
    decision = {"type": "string", "enum": list(_choices(question))}
    return {"decision": decision, "value": value, "reason": {"type": "string"}}


def _choices(question: Question) -> dict[str, Verdict]:
    if question.kind != "unknown_outcome":
        return {"approve": "approve", "reject": "reject"}
    again = "not done" if precedes_undo(question) else "try again"
    return {"done": "approve", again: "retry", "reject": "reject"}


def _takes_text(question: Question) -> bool:
    if question.kind in ("tool", "gate"):
        return question.kind == "gate" and isinstance(question.input, str)
    return question.schema is None or question.schema.get("type") == "string"


def _value(question: Question, given: Json) -> Json:
    if _takes_text(question) or not isinstance(given, str):
        return given
    try:
        return msgspec.json.decode(given)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _misfit(f"The value must be JSON ({error})") from None


def _is_blank(given: Json) -> bool:
    return given is None or (isinstance(given, str) and not given.strip())


def _misfit(rule: str) -> CallboardError:
    return CallboardError("bad_decision", f"{rule}.")
