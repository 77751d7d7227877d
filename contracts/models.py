"""Model requests and replies, independent of the provider."""

from typing import Literal

from callboard.contracts.base import Frozen, Json


class ToolOffer(Frozen, frozen=True):
    name: str
    description: str
    parameters: dict[str, Json]


class ModelRequest(Frozen, frozen=True):
    messages: list[dict[str, Json]]
    """In the chat-completions shape, with our own call ids and any stored `extra` fields."""
    max_output_tokens: int
    tools: tuple[ToolOffer, ...] = ()
    output_schema: dict[str, Json] | None = None


class ToolCall(Frozen, frozen=True):
    name: str
    arguments: Json
    """A JSON object, or the model's raw text if that was not one."""
    extra: dict[str, Json] = {}
    """The provider's own fields on the call, to be sent back with it."""


class ModelReply(Frozen, frozen=True):
    text: str = ""
    """The content, without any leading reasoning."""
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    """The output limit ended the reply."""
    input_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    """The server reported no usage, so the counts are ours."""
    extra: dict[str, Json] = {}
    """The provider's own fields on the message, to be sent back with it."""
    repairs: tuple[str, ...] = ()
    """The repairs made to the request or the reply, kept for the record."""


FaultKind = Literal["transient", "exhausted", "refused", "overflow", "bad_output", "rejected"]


class ModelFault(Frozen, frozen=True):
    """A model call that gave no reply.

    `transient` can succeed later, `exhausted` is an account out of credit, `refused` is a content
    filter, `overflow` a prompt that is too long, `bad_output` a reply that the server could not
    parse, and `rejected` an invalid request: a bad key, model or parameter.
    """

    kind: FaultKind
    message: str
    retry_after_seconds: float | None = None
    maybe_billed: bool = False
    """The server may have done the work, so the call counts against budgets in full."""


FAULT_CODES = {
    "transient": "model_unavailable",
    "exhausted": "quota_exhausted",
    "refused": "content_refused",
    "bad_output": "invalid_output",
    "rejected": "model_rejected",
    "overflow": "context_overflow",
}
"""The error code for each kind of ModelFault."""
