"""Model requests and replies, independent of the provider."""

from typing import Annotated, Literal

from callboard.contracts.base import Frozen, Json
from callboard.contracts.usage import Usage
from callboard.contracts.versions import IGNORABLE, Since


class ToolOffer(Frozen, frozen=True):
    name: str
    description: str
    parameters: dict[str, Json]


class ModelRequest(Frozen, frozen=True):
    messages: list[dict[str, Json]]
    """In the chat-completions shape, with our own call ids and any stored `extra` fields.

    This neutral form is hashed, and an adapter maps it to a protocol. Two keys are ours: `files`
    on a user's message, and `sealed` on an assistant's.
    """
    max_output_tokens: int
    tools: tuple[ToolOffer, ...] = ()
    output_schema: dict[str, Json] | None = None


class ToolCall(Frozen, frozen=True):
    name: str
    arguments: Json
    """A JSON object, or the model's raw text if that was not one."""
    extra: dict[str, Json] = {}
    """The provider's own fields on the call, to be sent back with it."""


class Sealed(Frozen, frozen=True):
    """A reply as its protocol gave it, reasoning included. Only its own model is sent it again."""

    api: str
    model: str
    items: list[Json]


class Citation(Frozen, frozen=True, omit_defaults=False):
    """A page that a provider's own tool, such as web search, gave as a source."""

    step: str
    url: str
    title: str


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
    cached_tokens: Annotated[int, IGNORABLE] = 0
    reasoning_tokens: Annotated[int, IGNORABLE] = 0
    other_usage: Annotated[dict[str, int], IGNORABLE] = {}
    """Whatever else is billed, such as cache writes and searches, by genai-prices' names."""
    usd: Annotated[float | None, IGNORABLE] = None
    """What the provider bills. If None, the call counts at the assignment's highest price."""
    service_tier: Annotated[str, IGNORABLE] = ""
    """The tier that served the call, if the server said so."""
    at_ceiling: Annotated[bool, IGNORABLE] = False
    """The server allows only a lower output limit than was asked for."""
    citations: Annotated[tuple[Citation, ...], IGNORABLE] = ()
    sealed: Annotated[Sealed | None, Since(2)] = None
    paused: Annotated[bool, Since(2)] = False
    """The provider's own tools are not done. The reply must be sent back for them to go on."""

    def usage(self, usd: float | None) -> Usage:
        tokens = self.input_tokens, self.output_tokens
        return Usage(1, *tokens, usd, self.cached_tokens, self.reasoning_tokens)


FaultKind = Literal["transient", "exhausted", "refused", "overflow", "bad_output", "rejected"]
FaultCause = Literal["unclear", "gateway", "down", "throttled", "denied"]
"""Whether the service is down, limits the rate or refuses the key. Unclear may be the input.

A `gateway` error is usually an outage, though one input can cause it too.
"""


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
    billed: Annotated[ModelReply | None, IGNORABLE] = None
    """The counts, with no content, if the server reported them, as it does for a refusal."""
    about_a_file: Annotated[bool, IGNORABLE] = False
    at_ceiling: Annotated[bool, IGNORABLE] = False
    starved: Annotated[bool, IGNORABLE] = False
    """The output limit was used up before any answer, which some servers report as an error."""
    cause: Annotated[FaultCause, IGNORABLE] = "unclear"
    queued_seconds: Annotated[float, IGNORABLE] = 0
    """The wait for the model's `concurrency` or rate limit, which is not working time."""


FAULT_CODES = {
    "transient": "model_unavailable",
    "exhausted": "quota_exhausted",
    "refused": "content_refused",
    "bad_output": "invalid_output",
    "rejected": "model_rejected",
    "overflow": "context_overflow",
}
"""The error code for each kind of ModelFault."""
