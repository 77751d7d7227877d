"""Parses a completion or its stream. Any field may be absent, null or of an unusual type."""

import math
import re
from dataclasses import dataclass, field

import msgspec

from callboard.actors.models.chat.requests import CALL_FIELDS, MESSAGE_FIELDS
from callboard.actors.models.failures import CallFailure, ErrorResponse, TransportFailure
from callboard.actors.models.output import ReasoningFilter, is_json, without_reasoning
from callboard.contracts.base import Json
from callboard.contracts.models import ModelReply, ToolCall

_BYTES_PER_TOKEN = 3  # English has more, so the token estimate errs on the high side.
_NOT_ECHOED = MESSAGE_FIELDS | {"refusal", "annotations", "audio", "function_call", "index"}
_CALL_NOT_ECHOED = CALL_FIELDS | {"index", "name", "arguments"}
_CUT_OFF = ("length", "max_tokens", "model_length")
_FAILED = ("error", "abort", "content_filter", "safety", "refusal", "malformed", "insufficient")
_COMES_IN_PIECES = re.compile(r"reasoning(_content|_text)?|thinking|refusal|text|summary")


def read_reply(completion: Json, request_bytes: int, output_limit: int) -> ModelReply | CallFailure:
    choice = _first_choice(completion)
    message = choice.get("message")
    finish = str(choice.get("finish_reason") or "").lower()
    if failure := _failure(finish, _object(message).get("refusal")):
        return failure
    if not isinstance(message, dict):
        return TransportFailure("garbled", "it holds no message")
    repairs: list[str] = []
    cut_off = finish in _CUT_OFF
    content = _text_of(message.get("content"))
    if (text := without_reasoning(content)) != content:
        repairs.append("removed reasoning from the text")
    calls = tuple(_call(call, cut_off, repairs) for call in _calls_in(message))
    read, written = _usage(_object(completion.get("usage")))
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
    top = _object(completion)
    if "error" in (top.get("object"), top.get("type")):
        return top
    return top.get("error") or _first_choice(top).get("error")


def _object(value: Json) -> dict[str, Json]:
    return value if isinstance(value, dict) else {}


def _first_choice(completion: Json) -> dict[str, Json]:
    choices = _object(completion).get("choices")
    return _object(choices[0]) if isinstance(choices, list) and choices else {}


def _text_of(content: Json) -> str:
    if isinstance(content, list):
        parts = (part for part in map(_object, content) if part.get("type", "text") == "text")
        return "".join(_text_of(part.get("text")) for part in parts)
    if isinstance(content, dict):
        return msgspec.json.encode(content).decode()
    return "" if content is None else str(content)


def _calls_in(message: dict[str, Json]) -> list[dict[str, Json]]:
    calls = message.get("tool_calls") or message.get("function_call")
    if not calls:
        return []
    listed = calls if isinstance(calls, list) else [calls]
    return [call for call in listed if isinstance(call, dict)]


def _function_of(call: dict[str, Json]) -> dict[str, Json]:
    return _object(call.get("function")) or call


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
    function = _function_of(call)
    written = _text_of(function.get("name"))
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
    reasoning = _count(_object(usage.get("completion_tokens_details")).get("reasoning_tokens"))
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


@dataclass
class _PartialCall:
    index: Json
    id: Json
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: dict[str, Json] = field(default_factory=dict)

    def whole(self) -> dict[str, Json]:
        return {**self.extra, "function": {"name": self.name, "arguments": "".join(self.pieces)}}


class StreamedCompletion:
    """Assembles a stream's chunks into the completion that an unstreamed call would return."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._calls: list[_PartialCall] = []
        self._extra: dict[str, Json] = {}
        self._usage: dict[str, Json] = {}
        self._finish_reason: Json = None
        self._filter = ReasoningFilter()

    def add(self, chunk: Json) -> str:
        choice = _first_choice(chunk)
        self._usage |= _object(_object(chunk).get("usage") or choice.get("usage"))
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        delta = _object(choice.get("delta"))
        for call in _calls_in(delta):
            self._add_to_call(call)
        _merge(self._extra, delta, skip=("content", "tool_calls", "function_call"))
        piece = _text_of(delta.get("content"))
        self._pieces.append(piece)
        return self._filter.feed(piece)

    def is_finished(self, saw_end_marker: bool) -> bool:
        """`[DONE]` alone is not enough: gateways also send it after losing their upstream."""
        return bool(self._finish_reason or (saw_end_marker and self._usage))

    def whole(self) -> dict[str, Json]:
        calls = [call.whole() for call in self._calls]
        message = {**self._extra, "content": "".join(self._pieces), "tool_calls": calls}
        choice = {"message": message, "finish_reason": self._finish_reason}
        return {"choices": [choice], "usage": self._usage}

    def _add_to_call(self, delta: dict[str, Json]) -> None:
        function = _function_of(delta)
        name, arguments = _text_of(function.get("name")), _text_of(function.get("arguments"))
        call = self._continued_by(delta.get("index"), delta.get("id"), name)
        if call is None:
            self._calls.append(call := _PartialCall(delta.get("index"), delta.get("id")))
        if name != call.name:
            call.name += name
        call.pieces.append(arguments)
        _merge(call.extra, delta, skip=("function", "name", "arguments"))

    def _continued_by(self, index: Json, call_id: Json, name: str) -> _PartialCall | None:
        """The call that a delta continues. Index and id may each be absent, or equal for all."""
        calls = [call for call in reversed(self._calls) if index in (None, call.index)]
        if not calls:
            return None
        if not name:
            return next((call for call in calls if call_id and call.id == call_id), calls[0])
        last = calls[0]
        if call_id and last.id and call_id != last.id:
            return None
        if not last.name:
            return last
        if index is None and not call_id:
            return None
        # Some servers repeat the name with every piece, so only whole arguments end a call.
        return None if is_json("".join(last.pieces)) else last


def _merge(into: dict[str, Json], delta: dict[str, Json], skip: tuple[str, ...] = ()) -> None:
    for key, new in delta.items():
        old = into.get(key)
        if key in skip or new is None:
            continue
        if isinstance(old, str) and isinstance(new, str):
            into[key] = old + new if _COMES_IN_PIECES.fullmatch(key) else new or old
        elif isinstance(old, dict) and isinstance(new, dict):
            _merge(old, new)
        elif isinstance(old, list) and isinstance(new, list):
            _extend(old, new)
        else:
            into[key] = new


def _extend(blocks: list[Json], more: list[Json]) -> None:
    """Append blocks. A text block with the last block's index and type is merged into it."""
    for block in more:
        last, new = _object(blocks[-1] if blocks else None), _object(block)
        same = all(last.get(key) == new.get(key) for key in ("index", "type"))
        if "index" in new and same and any(map(_COMES_IN_PIECES.fullmatch, last)):
            _merge(last, new)
        else:
            blocks.append(block)
