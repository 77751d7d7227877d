"""Parses a completion, or assembles one from its stream."""

import re
from dataclasses import dataclass, field

import msgspec

from callboard.actors.models import parsing
from callboard.actors.models.chat.requests import CALL_FIELDS, MESSAGE_FIELDS
from callboard.actors.models.failures import CallFailure, TransportFailure
from callboard.actors.models.output import ReasoningFilter, is_json
from callboard.actors.models.parsing import as_object, failed_reply, objects_in
from callboard.contracts.base import Json
from callboard.contracts.models import ModelReply, ToolCall

_NOT_ECHOED = MESSAGE_FIELDS | {"refusal", "annotations", "audio", "function_call", "index"}
_NOT_ECHOED |= {"files", "sealed"}  # These keys of a message are ours.
_CALL_NOT_ECHOED = CALL_FIELDS | {"index", "name", "arguments"}
_CUT_OFF = ("length", "max_tokens", "model_length")
_FILTERED = ("content_filter", "safety", "refusal")
_FAILED = ("error", "abort", "malformed", "insufficient", *_FILTERED)
_COMES_IN_PIECES = re.compile(r"reasoning(_content|_text)?|thinking|refusal|text|summary")


def read_reply(completion: Json, request_bytes: int, output_limit: int) -> ModelReply | CallFailure:
    choice = _first_choice(completion)
    message, finish = choice.get("message"), str(choice.get("finish_reason") or "").lower()
    counts = parsing.openai_counts(as_object(as_object(completion).get("usage")))
    if refusal := as_object(message).get("refusal"):
        return failed_reply(200, f"the model declined: {refusal}", "content_filter", counts)
    if finish in _FILTERED:
        return failed_reply(200, f"the reply ended with {finish!r}", "content_filter", counts)
    if any(word in finish for word in _FAILED):
        return failed_reply(502, f"the reply ended with {finish!r}", "", counts)
    if not isinstance(message, dict):
        return TransportFailure("garbled", "it holds no message")
    repairs, cut_off, extra = list[str](), finish in _CUT_OFF, _extra(message, _NOT_ECHOED)
    # These details refer to the calls by the provider's ids, so those must go back too.
    known = _CALL_NOT_ECHOED - {"id"} if "reasoning_details" in extra else _CALL_NOT_ECHOED
    listed = [call for call in _calls_in(message) if _is_a_call(call)]
    calls = tuple(_call(call, cut_off, known, repairs) for call in listed)
    return parsing.reply_of(
        _text_of(message.get("content")),
        counts,
        (request_bytes, output_limit),
        [value for key, value in message.items() if value and key != "role"],
        calls=calls,
        cut_off=cut_off,
        extra=extra,
        service_tier=str(completion.get("service_tier") or ""),
        repairs=tuple(repairs),
        citations=parsing.citations_in(objects_in(message.get("annotations"))),
    )


def error_in(completion: Json) -> Json:
    if isinstance(completion, list) and completion:
        completion = completion[0]
    top = as_object(completion)
    if "error" in (top.get("object"), top.get("type")):
        return top
    return top.get("error") or _first_choice(top).get("error")


def _first_choice(completion: Json) -> dict[str, Json]:
    choices = as_object(completion).get("choices")
    return as_object(choices[0]) if isinstance(choices, list) and choices else {}


def _text_of(content: Json) -> str:
    if isinstance(content, list):
        parts = (part for part in map(as_object, content) if part.get("type", "text") == "text")
        return "".join(_text_of(part.get("text")) for part in parts)
    if isinstance(content, dict):
        return msgspec.json.encode(content).decode()
    return "" if content is None else str(content)


def _calls_in(message: dict[str, Json]) -> list[dict[str, Json]]:
    calls = message.get("tool_calls") or message.get("function_call")
    return objects_in(calls if isinstance(calls, list) else [calls]) if calls else []


def _function_of(call: dict[str, Json]) -> dict[str, Json]:
    return as_object(call.get("function")) or call


def _is_a_call(call: dict[str, Json]) -> bool:
    """Some servers send an empty `function_call` beside the text."""
    return bool(_function_of(call).get("name") or _function_of(call).get("arguments"))


def _call(
    call: dict[str, Json], cut_off: bool, known: frozenset[str], repairs: list[str]
) -> ToolCall:
    function = _function_of(call)
    written = _text_of(function.get("name"))
    name = written.partition("<|")[0].strip()
    if name != written:
        repairs.append(f"cut the tool name {written!r} to {name!r}")
    return parsing.tool_call(name, function.get("arguments"), cut_off, _extra(call, known))


def _extra(item: dict[str, Json], known: frozenset[str]) -> dict[str, Json]:
    return {k: v for k, v in item.items() if k not in known and v not in (None, [], {})}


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
        self._tier: Json = None
        self._filter = ReasoningFilter()

    def add(self, chunk: Json) -> str:
        top, choice = as_object(chunk), _first_choice(chunk)
        groq, self._tier = as_object(top.get("x_groq")), top.get("service_tier") or self._tier
        self._usage |= as_object(top.get("usage") or choice.get("usage") or groq.get("usage"))
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        delta = as_object(choice.get("delta"))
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
        return {"choices": [choice], "usage": self._usage, "service_tier": self._tier}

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
        last, new = as_object(blocks[-1] if blocks else None), as_object(block)
        same = all(last.get(key) == new.get(key) for key in ("index", "type"))
        if "index" in new and same and any(map(_COMES_IN_PIECES.fullmatch, last)):
            _merge(last, new)
        else:
            blocks.append(block)
