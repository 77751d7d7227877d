"""Spares a long conversation from encoding and hashing all of its messages again for each call."""

import hashlib
from collections.abc import Sequence

from msgspec import Raw, json
from msgspec.structs import replace

from callboard.contracts.base import Json
from callboard.contracts.models import ModelRequest
from callboard.contracts.values import sha256

_BEFORE_MESSAGES = b'{"messages":['


class RepeatedMessage(dict[str, Json]):
    """A message that every later prompt repeats, with its JSON. It must not be changed."""

    __slots__ = ("encoded", "fields")

    def __init__(self, message: dict[str, Json]) -> None:
        super().__init__(message)
        self.encoded = Raw(json.encode(message))
        self.fields = frozenset(message).union(*message.get("tool_calls") or ())
        """Its own keys, and those of its tool calls."""


class PromptHasher:
    """Measures the JSON of a request. If it extends the one before, only the new part is hashed."""

    __slots__ = ("_hash", "_hashed", "_size")

    def __init__(self) -> None:
        self._forget()

    def __deepcopy__(self, memo: object) -> "PromptHasher":
        return self  # Its results do not depend on what it has seen.

    def _forget(self) -> None:
        self._hash, self._size = hashlib.sha256(_BEFORE_MESSAGES), len(_BEFORE_MESSAGES)
        self._hashed: Sequence[Raw] = ()

    def measure(self, request: ModelRequest) -> tuple[str, int]:
        """Return its SHA-256, and its size in bytes."""
        if not request.messages or type(request.messages[-1]) is not RepeatedMessage:
            prompt = json.encode(request)
            return sha256(prompt), len(prompt)
        messages = [
            each.encoded if type(each) is RepeatedMessage else Raw(json.encode(each))
            for each in request.messages
        ]
        if messages[: len(self._hashed)] != self._hashed:
            self._forget()
        for at in range(len(self._hashed), len(messages)):
            self._hash.update(piece := b",%b" % messages[at] if at else messages[at])
            self._size += len(piece)
        self._hashed, whole = messages, self._hash.copy()
        rest = json.encode(replace(request, messages=[])).removeprefix(_BEFORE_MESSAGES)
        whole.update(rest)
        return whole.hexdigest(), self._size + len(rest)
