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

_LIMITS = ("max_tokens", "max_completion_tokens")
# Options cannot set these: they are ours, or would buy more output than was reserved.
_RESERVED = frozenset({
    *("model", "messages", "tools", "stream", "stream_options", "n", "best_of", *_LIMITS),
    *("max_new_tokens", "max_output_tokens", "n_predict", "num_predict"),
})  # fmt: skip
_ONLY_WITH_TOOLS = ("tool_choice", "parallel_tool_calls")


class Refusal(NamedTuple):
    """Something that a server does not take."""

    kind: Literal["limit", "parameter", "field", "format"]
    name: str
    scope: str = ""
    """A format may be refused always, only WITH_TOOLS, or only for the schema with this text."""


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
    body = {name: value for name, value in spec.options.items() if name not in _RESERVED}
    body["model"] = spec.name or spec.local
    body["messages"] = _without_fields(request.messages, refusals)
    limit_name = _limit_name(spec, refusals)
    body[limit_name] = _limit(request, spec)
    if request.tools:
        body["tools"] = [
            {"type": "function", "function": msgspec.structs.asdict(tool)} for tool in request.tools
        ]
    else:
        for name in _ONLY_WITH_TOOLS:
            body.pop(name, None)
    if spec.stream and Refusal("parameter", "stream") not in refusals:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    for refusal in refusals:
        if refusal.kind == "parameter":
            body.pop(refusal.name, None)
    if request.output_schema is None:
        return Draft(body, limit_name)
    return _with_schema(body, limit_name, request.output_schema, refusals, tell_schema)


def other_limit_name(name: str) -> str:
    return _LIMITS[name == _LIMITS[0]]


def _limit_name(spec: ModelSpec, refusals: Set[Refusal]) -> str:
    # The old name goes first: servers that dislike it say so, but some ignore the new one.
    first = _LIMITS[_LIMITS[1] in spec.options]
    return other_limit_name(first) if Refusal("limit", first) in refusals else first


def _limit(request: ModelRequest, spec: ModelSpec) -> int:
    asked = (spec.options.get(name) for name in _LIMITS)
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
