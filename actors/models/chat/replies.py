"""Reads a completion leniently: any field may be absent, null or of an unusual type."""

import math

import msgspec

from callboard.actors.models.chat.requests import CALL_FIELDS, MESSAGE_FIELDS
from callboard.actors.models.failures import CallFailure, ErrorResponse, TransportFailure
from callboard.actors.models.output import without_reasoning
from callboard.contracts.base import Json
from callboard.contracts.models import ModelReply, ToolCall

_BYTES_PER_TOKEN = 3  # English has more, so the token estimate errs on the high side.
_NOT_ECHOED = MESSAGE_FIELDS | {"refusal", "annotations", "audio", "function_call", "index"}
_CALL_NOT_ECHOED = CALL_FIELDS | {"index", "name", "arguments"}
_CUT_OFF = ("length", "max_tokens", "model_length")
_FAILED = ("error", "abort", "content_filter", "safety", "refusal", "malformed", "insufficient")


def read_reply(completion: Json, request_bytes: int, output_limit: int) -> ModelReply | CallFailure:
    choice = first_choice(completion)
    message = choice.get("message")
    finish = str(choice.get("finish_reason") or "").lower()
    if failure := _failure(finish, fields(message).get("refusal")):
        return failure
    if not isinstance(message, dict):
        return TransportFailure("garbled", "it holds no message")
    repairs: list[str] = []
    cut_off = finish in _CUT_OFF
    content = text_of(message.get("content"))
    if (text := without_reasoning(content)) != content:
        repairs.append("removed reasoning from the text")
    calls = tuple(_call(call, cut_off, repairs) for call in calls_in(message))
    read, written = _usage(fields(completion.get("usage")))
    return ModelReply(
        text,
        calls,
        cut_off,
        input_tokens=read or math.ceil(request_bytes / _BYTES_PER_TOKEN),
        output_tokens=written or (output_limit if cut_off else _estimate(message, output_limit)),
        estimated=not (read and written),
        extra=_extra(message, _NOT_ECHOED),
        repairs=tuple(repairs),
    )


def error_in(completion: Json) -> Json:
    if isinstance(completion, list) and completion:
        completion = completion[0]
    top = fields(completion)
    if "error" in (top.get("object"), top.get("type")):
        return top
    return top.get("error") or first_choice(top).get("error")


def fields(value: Json) -> dict[str, Json]:
    return value if isinstance(value, dict) else {}


def first_choice(completion: Json) -> dict[str, Json]:
    choices = fields(completion).get("choices")
    return fields(choices[0]) if isinstance(choices, list) and choices else {}


def text_of(content: Json) -> str:
    if isinstance(content, list):
        parts = (part for part in map(fields, content) if part.get("type", "text") == "text")
        return "".join(text_of(part.get("text")) for part in parts)
    if isinstance(content, dict):
        return msgspec.json.encode(content).decode()
    return "" if content is None else str(content)


def calls_in(message: dict[str, Json]) -> list[dict[str, Json]]:
    calls = message.get("tool_calls") or message.get("function_call")
    if not calls:
        return []
    listed = calls if isinstance(calls, list) else [calls]
    return [call for call in listed if isinstance(call, dict)]


def function_of(call: dict[str, Json]) -> dict[str, Json]:
    return fields(call.get("function")) or call


def _failure(finish: str, refusal: Json) -> ErrorResponse | None:
    if refusal:
        return ErrorResponse(
            200, f"the model declined: {refusal}", "content_filter", maybe_billed=True
        )
    if not any(word in finish for word in _FAILED):
        return None
    text = f"the reply ended with {finish!r}"
    if finish in ("content_filter", "safety", "refusal"):
        return ErrorResponse(200, text, "content_filter", maybe_billed=True)
    return ErrorResponse(502, text, maybe_billed=True)


def _call(call: dict[str, Json], cut_off: bool, repairs: list[str]) -> ToolCall:
    function = function_of(call)
    written = text_of(function.get("name"))
    name = written.partition("<|")[0].strip()
    if name != written:
        repairs.append(f"cut the tool name {written!r} to {name!r}")
    arguments = function.get("arguments")
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        # In a truncated reply, missing arguments must not pass for an empty object.
        arguments = "" if cut_off else {}
    return ToolCall(name, _arguments(arguments), _extra(call, _CALL_NOT_ECHOED))


def _arguments(written: Json) -> Json:
    value = written
    try:
        for _ in range(2):  # Some servers encode the arguments twice.
            if isinstance(value, str):
                value = msgspec.json.decode(value)
    except (msgspec.DecodeError, RecursionError):
        return written
    if value is None or isinstance(value, dict):
        return value or {}
    return written if isinstance(written, str) else msgspec.json.encode(written).decode()


def _extra(item: dict[str, Json], known: frozenset[str]) -> dict[str, Json]:
    return {k: v for k, v in item.items() if k not in known and v not in (None, [], {})}


def _usage(usage: dict[str, Json]) -> tuple[int, int]:
    """Input and output tokens, or zero if unknown. Some servers count reasoning separately."""
    read = _count(usage.get("prompt_tokens") or usage.get("input_tokens"))
    written = _count(usage.get("completion_tokens") or usage.get("output_tokens"))
    reasoning = _count(fields(usage.get("completion_tokens_details")).get("reasoning_tokens"))
    if reasoning > written:
        written += reasoning
    return read, max(written, _count(usage.get("total_tokens")) - read if read else 0)


def _count(value: Json) -> int:
    if isinstance(value, str) and value.isdecimal() and len(value) < 10:
        return int(value)
    return int(value) if isinstance(value, int | float) and 0 < value < 1e9 else 0


def _estimate(message: dict[str, Json], output_limit: int) -> int:
    written = sum(len(msgspec.json.encode(v)) for k, v in message.items() if v and k != "role")
    return min(output_limit, written // _BYTES_PER_TOKEN + 1)
