"""Builds a Chat Completions request, whose messages are close to the neutral form."""

import re
from collections.abc import Set

from msgspec import json

from callboard.actors.models import bodies, rejections
from callboard.actors.models.adapter import (
    NEEDS_RESPONSES,
    OptionRules,
    PreparedRequest,
    Unsupported,
)
from callboard.actors.models.base import CallRequest, SummaryRequest
from callboard.actors.models.bodies import LIMITS, Body
from callboard.actors.models.failures import ErrorResponse
from callboard.actors.models.repeated import RepeatedMessage
from callboard.contracts.base import Json
from callboard.contracts.models import ModelRequest
from callboard.contracts.team import ModelSpec

MESSAGE_FIELDS = frozenset({"role", "content", "tool_calls", "tool_call_id", "name"})
CALL_FIELDS = frozenset({"id", "type", "function"})
_POINTS_TO_RESPONSES = re.compile(r"(?i)/responses\b|\bresponses (api|endpoint)")


def _is_provider_tool(tool: Json) -> bool:
    """A `function` or `custom` tool is run by the caller, which would have no code for it."""
    return isinstance(tool, dict) and tool.get("type") not in ("function", "custom")


OPTIONS = OptionRules(
    bodies.RESERVED_OPTIONS,
    LIMITS,
    ("tool_choice", "parallel_tool_calls"),
    "response_format",
    _is_provider_tool,
)


def prepare(
    request: ModelRequest, spec: ModelSpec, unsupported: Set[Unsupported], is_open_server: bool
) -> PreparedRequest:
    body = bodies.guest_options(request) | bodies.options_of(spec, OPTIONS)
    limit_name = _limit_name(spec, unsupported)
    body[limit_name] = bodies.output_limit(request, spec, unsupported)
    hosted = bodies.provider_tools(request, spec, OPTIONS, unsupported)
    tools = bodies.fitted_tools(request, unsupported, "parameters")
    functions = [{"type": "function", "function": tool} for tool in tools]
    if spec.local and isinstance(request, CallRequest):  # Some hosted models refuse to be forced.
        body["tool_choice"] = "required"
    bodies.add_tools(body, OPTIONS, functions, hosted)
    if request.output_schema is not None or isinstance(request, SummaryRequest):
        body.pop("response_format", None)
    if spec.stream and Unsupported("parameter", "stream") not in unsupported:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if request.tools and "openrouter.ai" in (spec.base_url or "") and "claude" in body["model"]:
        body.setdefault("cache_control", {"type": "ephemeral"})  # Claude caches only if asked.
    bodies.drop_unsupported(body, unsupported)
    format = bodies.output_format(request, "tools" in body, unsupported, is_open_server)
    if format.mode == "json_object":
        body["response_format"] = {"type": "json_object"}
    elif format.mode:
        strict = {"strict": True} if format.mode == "strict" else {}
        described = {"name": "output", "schema": format.schema, **strict}
        body["response_format"] = {"type": "json_schema", "json_schema": described}
    dropped = {"sealed", "files", *(each.name for each in unsupported if each.kind == "field")}
    messages = bodies.with_instruction(request.messages, format.instruction)
    body["messages"] = [
        each.encoded
        if type(each) is RepeatedMessage and dropped.isdisjoint(each.fields)
        else _message(each, dropped)
        for each in messages
    ]
    return PreparedRequest(body, limit_name, format, hosted)


def _limit_name(spec: ModelSpec, unsupported: Set[Unsupported]) -> str:
    # Prefer max_tokens: servers without it say so, but some ignore max_completion_tokens silently.
    first = LIMITS[LIMITS[1] in spec.options]
    is_rejected = Unsupported("limit", first) in unsupported
    return rejections.other_limit_name(first) if is_rejected else first


def _message(message: Body, dropped: set[str]) -> Body:
    kept = {key: value for key, value in message.items() if key not in dropped}
    if kept.get("tool_calls"):
        kept["tool_calls"] = [_message(call, dropped) for call in kept["tool_calls"]]
    if files := message.get("files"):
        texts = [bodies.file_text(file) for file in files]
        text = "\n\n".join([message["content"], *filter(None, texts)])
        parts = [_part(file) for file, own in zip(files, texts, strict=True) if own is None]
        # A server without vision may take only a string.
        kept["content"] = [*parts, {"type": "text", "text": text}] if parts else text
    return kept


def _part(file: Body) -> Body:
    if bodies.is_image(file):
        return {"type": "image_url", "image_url": {"url": bodies.data_url(file)}}
    return {"type": "file", "file": {"filename": file["name"], "file_data": bodies.data_url(file)}}


def unsupported_in(error: ErrorResponse, sent: PreparedRequest) -> Unsupported | None:
    if _POINTS_TO_RESPONSES.search(error.text):
        return NEEDS_RESPONSES
    fields: set[str] = set()
    for message in json.decode(json.encode(sent.body["messages"])):  # Some are encoded already.
        fields |= message.keys() - MESSAGE_FIELDS
        for call in message.get("tool_calls") or ():
            fields |= call.keys() - CALL_FIELDS
    return rejections.unsupported_in(error, sent, fields)
