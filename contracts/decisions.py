"""Checks that a decision fits its question. Clients check first, and the router again."""

from msgspec import UNSET

from callboard.contracts.errors import Failure
from callboard.contracts.messages import Decide
from callboard.contracts.status import Question

EDIT_AFTER_APPROVAL = (
    "Others have approved these arguments, so they cannot be edited. Approve or reject."
)


def objection(question: Question, decision: Decide) -> Failure | None:
    fault = _fault(question, decision)
    return Failure("bad_decision", fault, question.step) if fault else None


def precedes_undo(question: Question) -> bool:
    """Whether it asks if there is a call to undo. Then `retry` says no, and runs nothing."""
    return question.step == f"undo {question.tool}"


def _fault(question: Question, decision: Decide) -> str | None:
    kind, value = question.kind, decision.value
    if kind == "signal":
        cure = f"Send it with `callboard signal ID {question.signal}`, or cancel the task."
        return f"This waits for a signal, and not for a decision. {cure}"
    if decision.decision == "retry" and kind != "unknown_outcome":
        return "Only a call whose outcome is unknown can be retried. Approve or reject this."
    if decision.decision != "approve":
        return None
    if value is UNSET:
        give_up = "leave it as it is" if precedes_undo(question) else "fail the step"
        return {
            "question": "This needs an answer. Give it as the value (--value), or reject it.",
            "unknown_outcome": "Give the call's result as the value (--value) if it took effect, "
            f"retry (--retry) if it did not, or reject to {give_up}.",
        }.get(kind)
    if question.approved_by:
        return EDIT_AFTER_APPROVAL
    if kind == "tool" and not isinstance(value, dict):
        return "The value for a tool call is its edited arguments, as a JSON object."
    if question.schema is not None:
        from jsonschema import Draft202012Validator
        from referencing import Registry

        # An empty registry, so that a schema cannot make this fetch anything.
        for error in Draft202012Validator(question.schema, registry=Registry()).iter_errors(value):
            return f"The value does not fit the schema at {error.json_path}: {error.message[:300]}"
    return None
