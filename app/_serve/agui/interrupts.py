"""A question as an interrupt, and the reply to an interrupt as a decision."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from ag_ui import core as ui
from msgspec import UNSET

from callboard._tasks.access import HELD_BACK
from callboard._tasks.service import Verdict
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Question

_EDITS = {"tool": "editedArgs", "gate": "value", "unknown_outcome": "value"}
"""For each kind of question that is approved or not, the key of a value that may go with that."""
_REASONS = {"question": "input_required", "signal": "callboard:signal"}
_SHOWN = ("kind", "task", "step", "reason", "agent", "tool", "arguments", "signal")


class Decision(NamedTuple):
    verdict: Verdict
    value: Any = UNSET
    reason: str = ""


def interrupt_of(question: Question, call: str | None, *, may_decide: bool) -> ui.Interrupt:
    reason = _REASONS.get(question.kind, "confirmation")
    may_decide = may_decide and not question.signal
    shown = _SHOWN + HELD_BACK if may_decide and not question.agent else _SHOWN
    facts = {name: value for name in shown if (value := getattr(question, name)) is not None}
    waits = "" if may_decide or question.signal else " This waits for someone who may decide."
    expiry = question.expires_at
    return ui.Interrupt(
        id=question.id,
        reason="tool_call" if call and question.kind == "tool" else reason,
        message=question.question + waits,
        tool_call_id=call,
        response_schema=None if question.signal else _schema_of(question),
        expires_at=datetime.fromtimestamp(expiry, UTC).isoformat() if expiry else None,
        metadata={"callboard": {**facts, "mayDecide": may_decide}},
    )


def _schema_of(question: Question) -> dict[str, Any]:
    if question.kind == "question":
        return question.schema or {}
    edit = dict(question.schema or ({"type": "object"} if question.kind == "tool" else {}))
    # A schema's references start from the root, so its definitions move there.
    root: dict[str, Any] = {key: edit.pop(key) for key in ("$defs", "definitions") if key in edit}
    fields = {"approved": {"type": "boolean"}, _EDITS[question.kind]: edit}
    fields["reason"] = {"type": "string"}
    if question.kind == "unknown_outcome":
        fields["retry"] = {"type": "boolean"}
    return {"type": "object", "properties": fields, "required": ["approved"], **root}


def check_passed_by(wait: Question, entry: ui.ResumeEntry) -> None:
    """A reply to a wait only follows the task again, so a payload would be lost."""
    if entry.status == "resolved" and entry.payload is not None:
        cure = f"Send it with POST /v1/tasks/ID/signals/{wait.signal}, and resume with no payload."
        raise CallboardError("bad_decision", f"{wait.id} waits for a signal. {cure}")


def decision_of(question: Question, entry: ui.ResumeEntry) -> Decision:
    payload = entry.payload
    if entry.status == "cancelled":
        return Decision("reject")
    if question.kind == "question":
        return Decision("approve", UNSET if payload is None else payload)
    fields = {"approved": payload} if isinstance(payload, bool) else payload
    known = _schema_of(question)["properties"]
    # A misspelt edit must not approve the call as it stands.
    if not isinstance(fields, dict) or "approved" not in fields or fields.keys() - known:
        raise _misfit(question, f"It has `approved`, and no keys but {', '.join(known)}")
    given = fields["approved"], fields.get("retry") or False, fields.get("reason") or ""
    try:
        approved, retry, reason = msgspec.convert(given, tuple[bool, bool, str])
    except msgspec.ValidationError:
        raise _misfit(question, "`approved` is true or false, and `reason` is text") from None
    if approved and retry:
        raise _misfit(question, "`retry` goes with `approved: false`")
    if approved:
        return Decision("approve", fields.get(_EDITS[question.kind], UNSET), reason)
    return Decision("retry" if retry else "reject", reason=reason)


def _misfit(question: Question, rule: str) -> CallboardError:
    message = f"The payload for {question.id} does not fit its responseSchema. {rule}."
    return CallboardError("bad_decision", message)
