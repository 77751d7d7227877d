"""Spares a long conversation from encoding and hashing all of its messages again for each call."""

import hashlib
from collections.abc import Iterable

from msgspec import Raw, json

from callboard.contracts.base import Json

_AFTER_MESSAGES = b'],"max_output_tokens":'


class RepeatedMessage(dict[str, Json]):
    """A message that every later prompt repeats, with its JSON. It must not be changed."""

    __slots__ = ("encoded", "fields")

    def __init__(self, message: dict[str, Json]) -> None:
        super().__init__(message)
        self.encoded = Raw(json.encode(message))
        self.fields = frozenset(message).union(*message.get("tool_calls") or ())
        """Its own keys, and those of its tool calls."""


def ready_to_encode(messages: Iterable[dict[str, Json]]) -> list[Json]:
    """Return a list that has the same JSON as the messages."""
    return [each.encoded if type(each) is RepeatedMessage else each for each in messages]


class PromptHasher:
    """Gives a prompt's SHA-256. If it extends the one before, only the new part is hashed."""

    __slots__ = ("_hash", "_hashed")

    def __init__(self) -> None:
        self._hash, self._hashed = hashlib.sha256(), memoryview(b"")

    def __deepcopy__(self, memo: object) -> "PromptHasher":
        return self  # Its results do not depend on what it has seen.

    def hexdigest(self, prompt: bytes) -> str:
        if not prompt.startswith(self._hashed):
            self._hash, self._hashed = hashlib.sha256(), memoryview(b"")
        view, known = memoryview(prompt), len(self._hashed)
        end = max(prompt.rfind(_AFTER_MESSAGES), known)
        self._hash.update(view[known:end])
        self._hashed, whole = view[:end], self._hash.copy()
        whole.update(view[end:])
        return whole.hexdigest()
