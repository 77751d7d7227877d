"""What the agent needs of a model."""

from collections.abc import Callable
from typing import Protocol

from callboard.contracts.base import Json
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest


class SummaryRequest(ModelRequest, frozen=True):
    """A request to summarise a text. It gets no provider tools, since they could act on the text.

    It is a subclass because a new field would change the request digests in stored records.
    """


class AnswerRequest(ModelRequest, frozen=True):
    """A request for an answer that fits the schema, after one that did not."""


class CallRequest(ModelRequest, frozen=True):
    """A request whose reply should be a tool call, since an answer would be sent back."""


class GuestRequest(ModelRequest, frozen=True):
    """A request through `context.openai()`. It gets only the tools that it asks for."""

    options: dict[str, Json] = {}
    """Such as `temperature` and `tool_choice`, as chat completions names them."""


class ModelClient(Protocol):
    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> ModelReply | ModelFault:
        """Make at most one billed call. Raises only if cancelled. `on_text` gets streamed text."""

    async def close(self) -> None: ...
