"""A model's output: finding the JSON in its text, and removing its reasoning."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.values import well_formed_json

_OPENING_TAGS = ("<think>", "<thinking>", "<thought>", "<reasoning>")
_FENCED = re.compile(r"^[ \t]*```[\w-]*[ \t]*\r?\n(.*?)```[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_BRACKET = re.compile(r"[{\[]")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}\[\]]', re.DOTALL)
_STARTS_LIKE_JSON = re.compile(r"""\{\s*["']|\[\s*(?:["{\[]|-?[\d.]+\s*,)""")
_CALL_MARKUP = re.compile(r"<tool_call>|<function[=_ ]|\[TOOL_CALLS\]|<\|python_tag\|>|<invoke ")
_MAX_CANDIDATES = 1000


def find_json(text: str) -> Json:
    """The JSON value in a reply, ignoring any reasoning, code fence or prose around it.

    Of several, the last fenced one wins, or else the longest. A part of a broken value is never
    taken for the whole. Raises ValueError, with a message for the model.
    """
    text = without_reasoning(text).strip()
    if not text:
        raise ValueError("The reply is empty, where JSON was expected.")
    with suppress(ValueError):
        return _decode(text)
    with suppress(ValueError):
        if fenced := _FENCED.findall(text):
            return _decode(fenced[-1])
    for candidate in sorted(_bracketed(text), key=len)[::-1]:
        try:
            return _decode(candidate)
        except ValueError as error:
            if _STARTS_LIKE_JSON.match(candidate):
                raise ValueError(f"The reply is not valid JSON: {error}.") from None
    raise ValueError("The reply holds no JSON.")


def holds_several_values(text: str) -> bool:
    """Whether `find_json` has to choose between objects or lists."""
    return sum(map(is_json, _bracketed(without_reasoning(text)))) > 1


def looks_like_tool_call(text: str, tool_names: Iterable[str]) -> bool:
    """Whether the text is an attempt to call one of these tools, rather than an answer."""
    names = "|".join(re.escape(name) for name in tool_names if name in text)
    if not names:
        return False
    if _CALL_MARKUP.search(text):
        return True
    if re.match(rf"""[\s`]*(?:functions\.)?(?:{names})(?:\s*\{{|\((?:[{{"')]|\w+=))""", text):
        return True
    names_a_tool = re.search(rf'"(?:name|tool|tool_name|function)"\s*:\s*"(?:{names})"', text)
    return bool(names_a_tool and re.search(r'"(?:arguments|parameters|args|input)"\s*:', text))


def without_reasoning(text: str) -> str:
    """Remove leading reasoning. Its opening tag is absent if the chat template supplied it."""
    if "<" not in text:
        return text
    start = text.lstrip()
    if start.startswith(_OPENING_TAGS):
        return start.partition(_closing_tag(start))[2].lstrip()
    before, closing, after = text.partition("</think>")
    if not closing or "<think>" in before or before.endswith(("`", "'")):
        return text
    return text if _is_inside_json(text, closing) else after.lstrip()


def _is_inside_json(text: str, tag: str) -> bool:
    """Whether the first such tag is part of a whole JSON value, and so of one of its strings."""
    at = text.index(tag)
    parts = (text, *_FENCED.findall(text), *_bracketed(text))
    return any(tag in part and text.index(part) <= at and is_json(part) for part in parts)


class ReasoningFilter:
    """Buffers streamed text until it is known not to be tagged reasoning, which is dropped."""

    def __init__(self) -> None:
        self._buffer = ""
        self._awaited_tag = ""
        self._answering = False

    def feed(self, piece: str) -> str:
        if self._answering:
            return piece
        self._buffer += piece
        start = self._buffer.lstrip()
        if self._awaited_tag:
            _, closed, after = self._buffer.partition(self._awaited_tag)
            self._buffer = self._buffer[-len(self._awaited_tag) :]
            if closed:
                self._buffer = self._awaited_tag
                self._answering = bool(after.strip())
            return after.lstrip()
        if start.startswith(_OPENING_TAGS):
            self._awaited_tag = _closing_tag(start)
            return self.feed("")
        self._answering = not any(tag.startswith(start) for tag in _OPENING_TAGS)
        return self._buffer if self._answering else ""


def _closing_tag(text: str) -> str:
    return "</" + text[1 : text.index(">") + 1]


def _bracketed(text: str) -> Iterator[str]:
    """The outermost bracketed spans. One that opens like JSON and never closes runs to the end."""
    position = 0
    for _ in range(_MAX_CANDIDATES):
        if not (opening := _BRACKET.search(text, position)):
            return
        start = opening.start()
        position = _end_of_span(text, start)
        yield text[start:position]


def _end_of_span(text: str, start: int) -> int:
    if not _STARTS_LIKE_JSON.match(text, start):
        # This may be prose, whose brackets and quotes need not balance.
        following = _BRACKET.search(text, start + 1)
        closing = text.find("}" if text[start] == "{" else "]", start)
        if closing < 0 or (following and following.start() < closing and text[start] == "["):
            return start + 1
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text, start):
        depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(token[0], 0)
        if depth == 0:
            return token.end()
    return len(text)


def _decode(text: str) -> Json:
    try:
        # json allows a raw line break in a string. msgspec then rejects what cannot be stored.
        data = json.dumps(json.loads(text, strict=False), allow_nan=False).encode()
        return msgspec.json.decode(well_formed_json(data))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def is_json(text: str) -> bool:
    try:
        _decode(text)
    except ValueError:
        return False
    return True
