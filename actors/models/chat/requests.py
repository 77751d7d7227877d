"""Builds a request body, without the features that the server does not support."""

from collections.abc import Set

import msgspec

from callboard.actors.models.adapter import (
    PROVIDER_TOOLS,
    OptionRules,
    PreparedRequest,
    Unsupported,
)
from callboard.actors.models.base import SummaryRequest
from callboard.actors.models.schemas import can_be_strict, needs_wrapping, wrapped
from callboard.contracts.base import Json
from callboard.contracts.models import ModelRequest
from callboard.contracts.team import ModelSpec

MESSAGE_FIELDS = frozenset({"role", "content", "tool_calls", "tool_call_id", "name"})
CALL_FIELDS = frozenset({"id", "type", "function"})
WITH_TOOLS = "with tools"

_LIMITS = ("max_tokens", "max_completion_tokens")
_ONLY_WITH_TOOLS = ("tool_choice", "parallel_tool_calls")
_RESERVED_OPTIONS = {
    "model": "Set the model's `name`.",
    "messages": "Give the agent `instructions`.",
    **dict.fromkeys(("stream", "stream_options"), "Set the model's own `stream`."),
    **dict.fromkeys(("n", "best_of"), "For several answers, use a `parallel` step."),
    **dict.fromkeys(
        ("max_new_tokens", "max_output_tokens", "n_predict", "num_predict"),
        "Set the model's own `max_output_tokens`.",
    ),
}
"""This module sets these itself, or they would bill more output than the budget reserved."""


def is_provider_tool(tool: Json) -> bool:
    """A `function` or `custom` tool is run by the caller, which would have no code for it."""
    return isinstance(tool, dict) and tool.get("type") not in ("function", "custom")


OPTIONS = OptionRules(
    _RESERVED_OPTIONS, _LIMITS, _ONLY_WITH_TOOLS, "response_format", is_provider_tool
)


def prepare(
    request: ModelRequest, spec: ModelSpec, unsupported: Set[Unsupported], schema_in_prompt: bool
) -> PreparedRequest:
    set_below = {*_RESERVED_OPTIONS, *_LIMITS, "tools"}
    body = {name: value for name, value in spec.options.items() if name not in set_below}
    body["model"] = spec.name or spec.local
    body["messages"] = _without_fields(request.messages, unsupported)
    limit_name = _limit_name(spec, unsupported)
    body[limit_name] = _limit(request, spec)
    is_summary = isinstance(request, SummaryRequest)
    hosted = [] if is_summary or PROVIDER_TOOLS in unsupported else OPTIONS.provider_tools(spec)
    _add_tools(body, request, hosted)
    if is_summary:
        body.pop("response_format", None)
    if spec.stream and Unsupported("parameter", "stream") not in unsupported:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    for feature in unsupported:
        if feature.kind == "parameter":
            body.pop(feature.name, None)
    if request.output_schema is None:
        return PreparedRequest(body, limit_name)
    return _with_schema(body, limit_name, request.output_schema, unsupported, schema_in_prompt)


def _add_tools(body: dict[str, Json], request: ModelRequest, hosted: list[Json]) -> None:
    functions = [
        {"type": "function", "function": msgspec.structs.asdict(tool)} for tool in request.tools
    ]
    if not functions and not hosted:
        for name in _ONLY_WITH_TOOLS:
            body.pop(name, None)
        return
    body["tools"] = [*functions, *hosted]
    # Agents share a model, so tool_choice may name a function of another agent.
    match body.get("tool_choice"):
        case {"type": "function" | "allowed_tools"} if not functions:
            del body["tool_choice"]


def other_limit_name(name: str) -> str:
    return _LIMITS[name == _LIMITS[0]]


def _limit_name(spec: ModelSpec, unsupported: Set[Unsupported]) -> str:
    # Prefer max_tokens: servers without it say so, but some ignore max_completion_tokens silently.
    first = _LIMITS[_LIMITS[1] in spec.options]
    return other_limit_name(first) if Unsupported("limit", first) in unsupported else first


def _limit(request: ModelRequest, spec: ModelSpec) -> int:
    asked = (spec.options.get(name) for name in _LIMITS)
    return min([request.max_output_tokens, *(n for n in asked if type(n) is int and n > 0)])


def _without_fields(messages: list[dict[str, Json]], unsupported: Set[Unsupported]) -> list[Json]:
    names = {feature.name for feature in unsupported if feature.kind == "field"}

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
    unsupported: Set[Unsupported],
    schema_in_prompt: bool,
) -> PreparedRequest:
    schema_text = _text(schema)
    scopes = ("", schema_text, WITH_TOOLS if "tools" in body else "")
    refused = {name for kind, name, scope in unsupported if kind == "format" and scope in scopes}
    body.pop("response_format", None)
    if {"json_schema", "json_object"} <= refused:
        _add_schema_to_prompt(body, schema)
        return PreparedRequest(body, limit_name, None, schema_text)
    if is_wrapped := needs_wrapping(schema):
        schema = wrapped(schema)
    if schema_in_prompt or "json_schema" in refused:
        _add_schema_to_prompt(body, schema)
    if "json_schema" in refused:
        body["response_format"] = {"type": "json_object"}
        return PreparedRequest(body, limit_name, "json_object", schema_text, is_wrapped)
    described: dict[str, Json] = {"name": "output", "schema": schema}
    if strict := "strict" not in refused and can_be_strict(schema):
        described["strict"] = True
    body["response_format"] = {"type": "json_schema", "json_schema": described}
    return PreparedRequest(
        body, limit_name, "strict" if strict else "json_schema", schema_text, is_wrapped
    )


def _add_schema_to_prompt(body: dict[str, Json], schema: dict[str, Json]) -> None:
    """Append the schema to the system message, since many chat templates allow only one."""
    verb = "Give your final answer as" if "tools" in body else "Reply with"
    instruction = f"{verb} JSON that fits this schema: {_text(schema)}"
    match body["messages"]:
        case [{"role": "system", "content": str(content)} as first, *rest]:
            body["messages"] = [{**first, "content": f"{content}\n\n{instruction}"}, *rest]
        case messages:
            body["messages"] = [{"role": "system", "content": instruction}, *messages]


def _text(value: Json) -> str:
    return msgspec.json.encode(value).decode()
