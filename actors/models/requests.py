"""Writes the body of a call, leaving out whatever the server has refused before."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from callboard.actors.models.schemas import can_be_strict, needs_wrapping, wrapped
from callboard.contracts.base import Json
from callboard.contracts.models import ModelRequest
from callboard.contracts.team import ModelSpec

MESSAGE_FIELDS = frozenset({"role", "content", "tool_calls", "tool_call_id", "name"})
CALL_FIELDS = frozenset({"id", "type", "function"})
WITH_TOOLS = "with tools"

LIMITS = ("max_tokens", "max_completion_tokens")
ONLY_WITH_TOOLS = ("tool_choice", "parallel_tool_calls")
RESERVED_OPTIONS = {
    "model": "Set the model's `name`.",
    "messages": "Give the agent `instructions`.",
    **dict.fromkeys(("stream", "stream_options"), "Set the model's own `stream`."),
    **dict.fromkeys(("n", "best_of"), "For several answers, use a `parallel` step."),
    **dict.fromkeys(
        ("max_new_tokens", "max_output_tokens", "n_predict", "num_predict"),
        "Set the model's own `max_output_tokens`.",
    ),
}
"""Never sent, each with what to do instead. They are ours, or would buy unreserved output."""


class SummaryRequest(ModelRequest, frozen=True):
    """A request to condense a text. It gets none of the provider's tools, which could act on it.

    A type and not a field, because records hold the digest of each request's fields.
    """


class Refusal(NamedTuple):
    """Something that a server does not take."""

    kind: Literal["limit", "parameter", "field", "format"]
    name: str
    scope: str = ""
    """A format may be refused always, only WITH_TOOLS, or only for the schema with this text."""


PROVIDER_TOOLS = Refusal("parameter", "options.tools")


@dataclass(frozen=True)
class Draft:
    body: dict[str, Json]
    limit_name: str
    format: str | None = None
    """How the output schema is asked for: `strict`, `json_schema`, `json_object`, or in words."""
    schema_text: str = ""
    is_wrapped: bool = False


def draft(
    request: ModelRequest, spec: ModelSpec, refusals: Set[Refusal], *, tell_schema: bool
) -> Draft:
    """`tell_schema` is for a server that may enforce a schema without showing it to the model."""
    written_here = {*RESERVED_OPTIONS, *LIMITS, "tools"}
    body = {name: value for name, value in spec.options.items() if name not in written_here}
    body["model"] = spec.name or spec.local
    body["messages"] = _without_fields(request.messages, refusals)
    limit_name = _limit_name(spec, refusals)
    body[limit_name] = _limit(request, spec)
    is_summary = isinstance(request, SummaryRequest)
    theirs = [] if is_summary or PROVIDER_TOOLS in refusals else provider_tools(spec)
    _add_tools(body, request, theirs)
    if is_summary:
        body.pop("response_format", None)
    if spec.stream and Refusal("parameter", "stream") not in refusals:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    for refusal in refusals:
        if refusal.kind == "parameter":
            body.pop(refusal.name, None)
    if request.output_schema is None:
        return Draft(body, limit_name)
    return _with_schema(body, limit_name, request.output_schema, refusals, tell_schema)


def provider_tools(spec: ModelSpec) -> list[Json]:
    """The entries of `options.tools` that the server runs itself. A local model has none."""
    listed = spec.options.get("tools")
    if spec.local or not isinstance(listed, list | tuple):
        return []
    return [tool for tool in listed if is_provider_tool(tool)]


def is_provider_tool(tool: Json) -> bool:
    """A `function` or `custom` tool is for the caller to run, and we would have no code for it."""
    return isinstance(tool, dict) and tool.get("type") not in ("function", "custom")


def _add_tools(body: dict[str, Json], request: ModelRequest, theirs: list[Json]) -> None:
    ours = [
        {"type": "function", "function": msgspec.structs.asdict(tool)} for tool in request.tools
    ]
    if not ours and not theirs:
        for name in ONLY_WITH_TOOLS:
            body.pop(name, None)
        return
    body["tools"] = [*ours, *theirs]
    # Agents share a model, so the choice may name a function of another agent.
    match body.get("tool_choice"):
        case {"type": "function" | "allowed_tools"} if not ours:
            del body["tool_choice"]


def other_limit_name(name: str) -> str:
    return LIMITS[name == LIMITS[0]]


def _limit_name(spec: ModelSpec, refusals: Set[Refusal]) -> str:
    # The old name goes first: servers that dislike it say so, but some ignore the new one.
    first = LIMITS[LIMITS[1] in spec.options]
    return other_limit_name(first) if Refusal("limit", first) in refusals else first


def _limit(request: ModelRequest, spec: ModelSpec) -> int:
    asked = (spec.options.get(name) for name in LIMITS)
    return min([request.max_output_tokens, *(n for n in asked if type(n) is int and n > 0)])


def _without_fields(messages: list[dict[str, Json]], refusals: Set[Refusal]) -> list[Json]:
    names = {refusal.name for refusal in refusals if refusal.kind == "field"}

    def cleaned(item: dict[str, Json]) -> dict[str, Json]:
        kept = {key: value for key, value in item.items() if key not in names}
        if kept.get("tool_calls"):
            kept["tool_calls"] = [cleaned(call) for call in kept["tool_calls"]]
        return kept

    return [cleaned(message) for message in messages] if names else messages


def _with_schema(
    body: dict[str, Json],
    limit_name: str,
    schema: dict[str, Json],
    refusals: Set[Refusal],
    tell: bool,
) -> Draft:
    schema_text = _text(schema)
    scopes = ("", schema_text, WITH_TOOLS if "tools" in body else "")
    refused = {name for kind, name, scope in refusals if kind == "format" and scope in scopes}
    body.pop("response_format", None)
    if {"json_schema", "json_object"} <= refused:
        _tell(body, schema)
        return Draft(body, limit_name, None, schema_text)
    if is_wrapped := needs_wrapping(schema):
        schema = wrapped(schema)
    if tell or "json_schema" in refused:
        _tell(body, schema)
    if "json_schema" in refused:
        body["response_format"] = {"type": "json_object"}
        return Draft(body, limit_name, "json_object", schema_text, is_wrapped)
    described: dict[str, Json] = {"name": "output", "schema": schema}
    if strict := "strict" not in refused and can_be_strict(schema):
        described["strict"] = True
    body["response_format"] = {"type": "json_schema", "json_schema": described}
    return Draft(body, limit_name, "strict" if strict else "json_schema", schema_text, is_wrapped)


def _tell(body: dict[str, Json], schema: dict[str, Json]) -> None:
    """Adds the schema to the system message: many chat templates allow only one."""
    verb = "Give your final answer as" if "tools" in body else "Reply with"
    demand = f"{verb} JSON that fits this schema: {_text(schema)}"
    match body["messages"]:
        case [{"role": "system", "content": str(content)} as first, *rest]:
            body["messages"] = [{**first, "content": f"{content}\n\n{demand}"}, *rest]
        case messages:
            body["messages"] = [{"role": "system", "content": demand}, *messages]


def _text(value: Json) -> str:
    return msgspec.json.encode(value).decode()
