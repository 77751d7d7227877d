"""Keeps large values within a process's memory.

Parsed JSON takes up to 25 times the room of its text, and a task's input is in a request, a
journal, each assignment and each listener's events. So a value's parsed size has a limit of its
own, and a process keeps one copy of a large list or object, which everything in it shares.
Users' code never gets that copy: `deepcopy` makes an ordinary value of it.
"""

import hashlib
from copy import deepcopy
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError

LARGE_BYTES = 2**20
MAX_PARSED_BYTES = 512 * 2**20
VALUE_BYTES, OBJECT_BYTES, LIST_BYTES, STRING_BYTES = 40, 160, 64, 16
"""Roughly what CPython takes for each value, and besides for each object, list, and text or key."""
T = TypeVar("T")
_KEEP = id(object)
"""A key in the memo of `deepcopy` that no value being copied can have."""


class _SharedList(list[Json]):
    def __deepcopy__(self, memo: dict[object, object]) -> Json:
        return self if _KEEP in memo else _copied(self)


class _SharedDict(dict[str, Json]):
    def __deepcopy__(self, memo: dict[object, object]) -> Json:
        return self if _KEEP in memo else _copied(self)


_in_use: WeakValueDictionary[bytes, Any] = WeakValueDictionary()


def _copied(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _copied(part) for key, part in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value


def copy_of_state(state: T) -> T:
    """Like `deepcopy`, but large values stay shared, since an actor never changes one."""
    return deepcopy(state, {_KEEP: object})


def is_large(value: Json) -> bool:
    """Whether a value that was read from the store is large, without encoding it."""
    return isinstance(value, _SharedList | _SharedDict) or (
        isinstance(value, str) and len(value) >= LARGE_BYTES
    )


def unshared(value: Json) -> Json:
    return _copied(value) if isinstance(value, _SharedList | _SharedDict) else value


def decode_shared(data: bytes) -> Json:
    """Decode JSON. The result must not be changed."""
    if len(data) < LARGE_BYTES:
        return msgspec.json.decode(data)
    key = hashlib.sha256(data).digest()
    return _in_use.get(key) or _registered(key, msgspec.json.decode(data))


def share(value: Json) -> Json:
    """Take over a value that has just been parsed, so that checking it makes no second copy."""
    if type(value) in (list, dict) and len(data := msgspec.json.encode(value)) >= LARGE_BYTES:
        return _registered(hashlib.sha256(data).digest(), value)
    return value


def _registered(key: bytes, value: Json) -> Json:
    if not isinstance(value, list | dict):
        return value
    # Only a subclass can be referred to weakly.
    shared = _SharedList(value) if isinstance(value, list) else _SharedDict(value)
    return _in_use.setdefault(key, shared)


def check_parsed_size(data: bytes, what: str) -> None:
    """Raise if the JSON would take too much memory, without parsing it."""
    # Counting inside the strings too is quicker, and can only count too much.
    if len(data) < LARGE_BYTES or _weight(data) <= MAX_PARSED_BYTES:
        return
    if (size := parsed_size(data)) > MAX_PARSED_BYTES:
        raise CallboardError(
            "too_large",
            f"{what} has so many small values that it would take about {size // 2**20:,} MiB "
            f"once parsed, and the limit is {MAX_PARSED_BYTES // 2**20} MiB. Split it, or keep "
            "the data in a file or database and pass its name.",
        )


def parsed_size(data: bytes) -> int:
    """Estimate the memory that JSON takes once parsed, besides the characters of its strings."""
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    size = quotes = 0
    for start in range(0, len(data), LARGE_BYTES):
        parts = data[start : start + LARGE_BYTES].split(b'"')
        size += _weight(b"".join(parts[quotes % 2 :: 2]))
        quotes += len(parts) - 1
    return size + quotes // 2 * STRING_BYTES


def _weight(data: bytes) -> int:
    size = data.count(b",") * VALUE_BYTES + data.count(b'"') // 2 * STRING_BYTES
    return size + data.count(b"{") * OBJECT_BYTES + data.count(b"[") * LIST_BYTES
