"""Builds a request body, and works out from a server's rejection what to leave out of it."""

import re
from collections.abc import Set

import msgspec

from callboard.actors.models.adapter import (
    PROVIDER_TOOLS,
    OptionRules,
    PreparedRequest,
    Unsupported,
)
from callboard.actors.models.base import SummaryRequest
from callboard.actors.models.failures import ErrorResponse
from callboard.actors.models.output import can_be_strict, needs_wrapping, wrapped
from callboard.contracts.base import Json
from callboard.contracts.models import ModelRequest
from callboard.contracts.team import ModelSpec

MESSAGE_FIELDS = frozenset({"role", "content", "tool_calls", "tool_call_id", "name"})
CALL_FIELDS = frozenset({"id", "type", "function"})
_WITH_TOOLS = "with tools"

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
"""Never sent: `prepare` sets each itself, or it would allow more output than was budgeted."""

# This does not match a wrong value ("must be at most 2"), which the user must correct.
_NOT_SUPPORTED = re.compile(
    r"unsupported|(not|n't) (\w+ )?(support|allow|permit|recogni|accept|availab)|unavailable"
    r"|unknown|unrecogni|unexpected|extra.(input|field|forbidden)|additional propert"
    r"|deprecated|cannot (both )?be (used|set|specified|combined)|only (allowed|supported)",
    re.IGNORECASE,
)
_ABOUT_FORMAT = re.compile(r"response.?(format|schema|mime)|json.(schema|object|mode)|grammar")
_ABOUT_THIS_SCHEMA = re.compile(r"invalid (json )?schema|schema (is|must|has|contains) (?!not su)")
_ABOUT_TOOLS = re.compile(r"\btools?\b|function.call")
_REQUIRED = ("model", "messages", "tools")
_UNAMBIGUOUS_NAMES = ("temperature", "seed", "logprobs")


def _is_provider_tool(tool: Json) -> bool:
    """A `function` or `custom` tool is run by the caller, which would have no code for it."""
    return isinstance(tool, dict) and tool.get("type") not in ("function", "custom")


OPTIONS = OptionRules(
    _RESERVED_OPTIONS, _LIMITS, _ONLY_WITH_TOOLS, "response_format", _is_provider_tool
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


def _other_limit_name(name: str) -> str:
    return _LIMITS[name == _LIMITS[0]]


def _limit_name(spec: ModelSpec, unsupported: Set[Unsupported]) -> str:
    # Prefer max_tokens: servers without it say so, but some ignore max_completion_tokens silently.
    first = _LIMITS[_LIMITS[1] in spec.options]
    return _other_limit_name(first) if Unsupported("limit", first) in unsupported else first


def _limit(request: ModelRequest, spec: ModelSpec) -> int:
    asked = (spec.options.get(name) for name in _LIMITS)
    return min([request.max_output_tokens, *(n for n in asked if type(n) is int and n > 0)])


def _without_fields(messages: list[dict[str, Json]], unsupported: Set[Unsupported]) -> list[Json]:
    names = {feature.name for feature in unsupported if feature.kind == "field"}
    return [_without(names, message) for message in messages] if names else messages


def _without(names: Set[str], item: dict[str, Json]) -> dict[str, Json]:
    kept = {key: value for key, value in item.items() if key not in names}
    if kept.get("tool_calls"):
        kept["tool_calls"] = [_without(names, call) for call in kept["tool_calls"]]
    return kept


def _with_schema(
    body: dict[str, Json],
    limit_name: str,
    schema: dict[str, Json],
    unsupported: Set[Unsupported],
    schema_in_prompt: bool,
) -> PreparedRequest:
    schema_text = _text(schema)
    scopes = ("", schema_text, _WITH_TOOLS if "tools" in body else "")
    rejected = {name for kind, name, scope in unsupported if kind == "format" and scope in scopes}
    body.pop("response_format", None)
    if {"json_schema", "json_object"} <= rejected:
        _add_schema_to_prompt(body, schema)
        return PreparedRequest(body, limit_name, None, schema_text)
    if is_wrapped := needs_wrapping(schema):
        schema = wrapped(schema)
    if schema_in_prompt or "json_schema" in rejected:
        _add_schema_to_prompt(body, schema)
    if "json_schema" in rejected:
        body["response_format"] = {"type": "json_object"}
        return PreparedRequest(body, limit_name, "json_object", schema_text, is_wrapped)
    described: dict[str, Json] = {"name": "output", "schema": schema}
    if strict := "strict" not in rejected and can_be_strict(schema):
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


def unsupported_in(error: ErrorResponse, sent: PreparedRequest) -> Unsupported | None:
    text = f"'{error.param}' {error.text}"
    if "response_format" in sent.body and _ABOUT_FORMAT.search(text.lower()):
        return _rejected_format(text.lower(), sent)
    named = [(at, part) for part in _optional(sent, text) if (at := _mention_end(part.name, text))]
    if named and _NOT_SUPPORTED.search(f"{error.labels} {error.text}"):
        return min(named, key=lambda found: found[0])[1]
    return PROVIDER_TOOLS if _blames_provider_tools(text.lower(), sent) else None


def describe(feature: Unsupported) -> str:
    match feature:
        case Unsupported("limit", name):
            return f"renamed {name} to {_other_limit_name(name)}"
        case Unsupported("parameter", name):
            return f"dropped the parameter {name}"
        case Unsupported("field", name):
            return f"dropped {name} from earlier messages"
    return f"stepped down from the response format {feature.name}"


def _rejected_format(text: str, sent: PreparedRequest) -> Unsupported:
    if sent.format is None:
        return Unsupported("parameter", "response_format")
    if _ABOUT_THIS_SCHEMA.search(text) and sent.format != "json_object":
        return Unsupported("format", sent.format, sent.schema_text)
    name = "json_schema" if sent.format == "strict" and "strict" not in text else sent.format
    with_tools = "tools" in sent.body and _ABOUT_TOOLS.search(text)
    return Unsupported("format", name, _WITH_TOOLS if with_tools else "")


def _blames_provider_tools(text: str, sent: PreparedRequest) -> bool:
    """Servers report an unknown tool type as a wrong value, so any mention of it counts."""
    hosted = [tool for tool in sent.body.get("tools", ()) if _is_provider_tool(tool)]
    kinds = [str(tool["type"]).lower() for tool in hosted if tool.get("type")]
    return bool(hosted and (_ABOUT_TOOLS.search(text) or any(kind in text for kind in kinds)))


def _optional(sent: PreparedRequest, text: str) -> list[Unsupported]:
    """The parameters and message fields that could be dropped or renamed, the likelier first."""
    parameters = [
        Unsupported("limit" if name == sent.limit_name else "parameter", name)
        for name in sent.body
        if name not in _REQUIRED
    ]
    names: set[str] = set()
    for message in sent.body["messages"]:
        names |= message.keys() - MESSAGE_FIELDS
        for call in message.get("tool_calls") or ():
            names |= call.keys() - CALL_FIELDS
    fields = [Unsupported("field", name) for name in sorted(names)]
    return fields + parameters if "messages" in text else parameters + fields


def _mention_end(name: str, text: str) -> int | None:
    """Where the name's first mention ends. A plain word such as `user` must be marked as a name."""
    as_a_name = r"""(?:['"`.]|: |(?:parameter|argument|field|property) )"""
    before = r"\b" if "_" in name or name in _UNAMBIGUOUS_NAMES else as_a_name
    found = re.search(rf"{before}{re.escape(name)}\b", text)
    return found.end() if found else None
