"""The words of a script: what a model replies, and what a person decides."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import UNSET

from callboard.contracts.models import ModelFault, ModelReply, ModelRequest, ToolCall
from callboard.contracts.packing import encode
from callboard.contracts.values import as_text, plain


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A reply that calls a tool or delegate. A list of these is one reply with several."""
    return ToolCall(tool, plain(arguments, "The arguments"))


def outage(retry_after: float | None = None) -> ModelFault:
    """A call that fails in a way that is retried, as an HTTP 503 is."""
    return ModelFault("transient", "The scripted model is down.", retry_after)


def reply_from(reply: object, request: ModelRequest) -> ModelReply | ModelFault:
    """Usage is a token for every four bytes, so that budgets have something to count."""
    if isinstance(reply, ModelFault):
        return reply
    items = reply if isinstance(reply, list) else [reply]
    calls = tuple(item for item in items if isinstance(item, ToolCall))
    text = "" if calls else as_text(plain(reply, "A scripted reply"))
    written = min(len(encode(calls or text)) // 4, request.max_output_tokens)
    return ModelReply(text, calls, input_tokens=len(encode(request)) // 4, output_tokens=written)


@dataclass(frozen=True)
class Decision:
    verdict: Literal["approve", "reject", "retry"]
    value: Any = UNSET
    reason: str = ""


def approve(value: Any = UNSET) -> Decision:
    """Optionally with an edit, an answer, or the result of a call whose outcome is unknown."""
    return Decision("approve", value)


def reject(reason: str = "") -> Decision:
    return Decision("reject", reason=reason)


def retry() -> Decision:
    """Runs a call whose outcome is unknown again."""
    return Decision("retry")
