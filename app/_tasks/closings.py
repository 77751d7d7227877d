"""Finds who closed a question and how, from the task's requests and the router's receipts."""

from collections.abc import Sequence
from typing import Literal

from msgspec import UNSET, UnsetType

from callboard._tasks.requests import is_pending
from callboard.contracts.base import Frozen, Json
from callboard.contracts.errors import CallboardError, shortened
from callboard.contracts.messages import AgentMessage, Cancel, Decide
from callboard.contracts.status import Status
from callboard.contracts.values import as_text, one_line

_DEEDS = {
    "approve": "approved it",
    "reject": "rejected it",
    "retry": "said that the call did not take effect",
    "cancel": "cancelled the task",
}


class Closing(Frozen, frozen=True):
    """`withdrawn` is whatever no client is known to have done, such as a timeout."""

    decision: Literal["approve", "reject", "retry", "cancel", "withdrawn"]
    by: str | None = None
    at: float | None = None
    reason: str = ""
    value: Json | UnsetType = UNSET
    is_pending: bool = False
    """It is stored, and no router has applied it yet."""


def closing_of(question: str, status: Status, requests: Sequence[AgentMessage]) -> Closing | None:
    """Return None while the question is open. `requests` are all of the task's, in order."""
    asked = next((each for each in status.questions if each.id == question), None)
    for request in requests:
        body, pending = request.body, is_pending(request, status)
        if status.receipts.get(request.id) or (asked and not pending):
            continue
        who, when = request.sender, request.time
        if isinstance(body, Decide) and body.question == question:
            return Closing(body.decision, who, when, body.reason, body.value, pending)
        # A cancel that is pending cannot be what has already closed the question.
        if isinstance(body, Cancel) and (not asked.advisory if asked else not pending):
            later = (each.body for each in requests if not status.receipts.get(each.id))
            if not any(isinstance(each, Decide) and each.question == question for each in later):
                return Closing("cancel", who, when, body.reason, is_pending=pending)
    return None if asked else Closing("withdrawn")


def already_decided(id: str, closing: Closing | None) -> CallboardError:
    cause = "what was asked is decided, or withdrawn by a cancel or a timeout"
    if closing and closing.by:
        cause = f"{closing.by} {_DEEDS[closing.decision]}"
        if closing.value is not UNSET:
            cause += f", with the value {_quoted(closing.value)}"
        if closing.reason:
            cause += f", for the reason {_quoted(closing.reason)}"
    return CallboardError(
        "already_decided",
        f"Nothing is open under {id!r}: {cause}. "
        "The first decision stands, and none is kept for a later question.",
    )


def _quoted(value: Json) -> str:
    return f"'{one_line(shortened(as_text(value), 200))}'"
