"""Assembles a stream's chunks into the completion that an unstreamed call would return."""

import re
from dataclasses import dataclass, field

from callboard.actors.models.chat.replies import (
    calls_in,
    fields,
    first_choice,
    function_of,
    text_of,
)
from callboard.actors.models.output import ReasoningFilter, is_json
from callboard.contracts.base import Json

_COMES_IN_PIECES = re.compile(r"reasoning(_content|_text)?|thinking|refusal|text|summary")


@dataclass
class _Call:
    index: Json
    id: Json
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: dict[str, Json] = field(default_factory=dict)

    def whole(self) -> dict[str, Json]:
        return {**self.extra, "function": {"name": self.name, "arguments": "".join(self.pieces)}}


class StreamedCompletion:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._calls: list[_Call] = []
        self._extra: dict[str, Json] = {}
        self._usage: dict[str, Json] = {}
        self._finish_reason: Json = None
        self._filter = ReasoningFilter()

    def add(self, chunk: Json) -> str:
        choice = first_choice(chunk)
        self._usage |= fields(fields(chunk).get("usage") or choice.get("usage"))
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        delta = fields(choice.get("delta"))
        for call in calls_in(delta):
            self._add_to_call(call)
        _merge(self._extra, delta, skip=("content", "tool_calls", "function_call"))
        piece = text_of(delta.get("content"))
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
        function = function_of(delta)
        name, arguments = text_of(function.get("name")), text_of(function.get("arguments"))
        call = self._continued_by(delta.get("index"), delta.get("id"), name)
        if call is None:
            self._calls.append(call := _Call(delta.get("index"), delta.get("id")))
        if name != call.name:
            call.name += name
        call.pieces.append(arguments)
        _merge(call.extra, delta, skip=("function", "name", "arguments"))

    def _continued_by(self, index: Json, call_id: Json, name: str) -> _Call | None:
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
        last, new = fields(blocks[-1] if blocks else None), fields(block)
        same = all(last.get(key) == new.get(key) for key in ("index", "type"))
        if "index" in new and same and any(map(_COMES_IN_PIECES.fullmatch, last)):
            _merge(last, new)
        else:
            blocks.append(block)
