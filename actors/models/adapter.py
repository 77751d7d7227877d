"""What a wire protocol must supply. An adapter does no I/O.

It maps a ModelRequest to a request body, and a response body to a ModelReply. A stream is first
assembled into the body that would have come unstreamed, so one parser reads both.

Servers implement different subsets of a protocol. When one rejects a request, the adapter names the
unsupported feature, and the endpoint prepares the request again without it. The set of unsupported
features only grows, so concurrent calls can add to it in any order, and the resending ends.
"""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from callboard.actors.models.failures import CallFailure, ErrorResponse
from callboard.contracts.base import Json
from callboard.contracts.models import ModelReply, ModelRequest
from callboard.contracts.team import ModelSpec


class Unsupported(NamedTuple):
    """A feature of a request that a server rejects."""

    kind: Literal["limit", "ceiling", "parameter", "field", "format", "protocol", "schema"]
    name: str
    scope: str = ""
    """When a format is rejected: always (empty), with tools, or for the schema with this text."""


PROVIDER_TOOLS = Unsupported("parameter", "options.tools")
THIS_CALL = "this call"
"""The scope of a feature that other calls can still use, so that it is not remembered."""
SEALED = Unsupported("field", "sealed reasoning", THIS_CALL)
RICH_PARAMETERS = Unsupported("schema", "parameters")
"""Tools' schemas with references, or with any but the commonest keywords."""
NEEDS_RESPONSES = Unsupported("protocol", "responses")


class OutputFormat(NamedTuple):
    """How a request asks for its output schema."""

    mode: str | None = None
    """`strict`, `json_schema` or `json_object`. None if the server is not asked to enforce it."""
    schema: Json = None
    schema_text: str = ""
    is_wrapped: bool = False
    """The schema was put inside an object, which must be removed from the reply."""
    instruction: str = ""
    """To add to the system message."""


@dataclass(frozen=True)
class PreparedRequest:
    body: dict[str, Json]
    limit_name: str
    """The key of `body` that holds the output limit."""
    format: OutputFormat
    provider_tools: list[Json]


class StreamAssembler(Protocol):
    def add(self, chunk: Json) -> str:
        """Take the next event's decoded data, and return any new text to show."""

    def is_finished(self, saw_end_marker: bool) -> bool:
        """Whether the reply is complete, even if the connection breaks here."""

    def whole(self) -> dict[str, Json]:
        """The body that the server would have sent without streaming."""


class Provider(NamedTuple):
    """The service that a model with no `base_url` uses, and the variables that configure it."""

    base_url: str
    base_url_env: str
    key_env: str
    header_envs: Mapping[str, str]
    """The variable that holds each optional header, by the header's name."""
    env_url_suffix: str = ""
    """What the maker's SDK adds to `base_url_env`, and we count as part of a `base_url`."""


class OptionRules(NamedTuple):
    """Which of a model's `options` are not passed on as they are. The team file warns of them."""

    reserved: Mapping[str, str]
    """Options that are never sent, each with what to do instead."""
    output_limits: tuple[str, ...]
    only_with_tools: tuple[str, ...]
    output_format: str
    """The option that an agent's output schema replaces."""
    is_provider_tool: Callable[[Json], bool]

    def provider_tools(self, spec: ModelSpec) -> list[Json]:
        """The entries of `options.tools` that the server runs itself. A local model has none."""
        listed = spec.options.get("tools")
        if spec.local or not isinstance(listed, list | tuple):
            return []
        return [tool for tool in listed if self.is_provider_tool(tool)]


@dataclass(frozen=True)
class Adapter:
    provider: Provider
    path: str
    """What follows `base_url`."""
    headers: Callable[[str], Mapping[str, str]]
    """The protocol's headers, given the API key, which may be empty."""
    options: OptionRules
    prepare: Callable[[ModelRequest, ModelSpec, Set[Unsupported], bool], PreparedRequest]
    """The last argument is whether the server is an open one: neither the provider nor ours."""
    error_in: Callable[[Json], Json]
    """The error inside a body or stream event that came with status 200, if any."""
    new_stream: Callable[[], StreamAssembler]
    stream_end_marker: str | None
    """The data of the event that ends a stream, if the protocol has one that is not JSON."""
    read_reply: Callable[[Json, int, int], ModelReply | CallFailure]
    """Takes the body, then the request's bytes and output limit, to estimate unreported usage."""
    unsupported_in: Callable[[ErrorResponse, PreparedRequest], Unsupported | None]
    """The feature that a rejection blames, or None if changing the request would not help."""
