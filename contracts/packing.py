"""Moves large values out of a message, entry or status into blobs, and back.

The payload keeps a signed list of where each blob belongs, so nothing in a user's value can be
mistaken for a reference.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import copy
from functools import cache
from typing import Any, TypeVar, get_type_hints

import msgspec
from msgspec.structs import force_setattr

from callboard.contracts.base import Frozen, Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.large import LARGE_BYTES, decode_shared
from callboard.contracts.values import blob_name
from callboard.contracts.versions import VERSION, TooNewError, Versioned, stamped, unknown_fields

INLINE_PAYLOAD_BYTES = 32 * 1024
INLINE_VALUE_BYTES = 8 * 1024
MAX_PAYLOAD_BYTES = 256 * 1024

T = TypeVar("T")
Path = tuple[str | int, ...]
encode = msgspec.json.Encoder().encode
_NULL = msgspec.Raw(b"null")
_EMPTY = {b"[": b"[]", b"{": b"{}", b'"': b'""'}
_UNCHECKED = (
    Json,
    Json | msgspec.UnsetType,
    list[Json],
    dict[str, Json],
    dict[str, Json] | None,
    str,
)


class Moved(Frozen, frozen=True):
    at: Path
    blob: str


class Preamble(Frozen, frozen=True):
    """The fields that every version of every payload has."""

    version: int
    task: str = ""
    blobs: tuple[Moved, ...] = ()


class _Version(Frozen, frozen=True):
    version: int


_versions, _preambles = msgspec.json.Decoder(_Version), msgspec.json.Decoder(Preamble)


def read_preamble(payload: bytes) -> Preamble:
    """Return the preamble, or raise TooNewError before reading a later version's fields."""
    first = payload.startswith(b'{"version":1,')
    if not first and (version := _versions.decode(payload).version) > VERSION:
        raise TooNewError(version)
    return _preambles.decode(payload)


def pack(
    value: Frozen,
    blobs: dict[str, bytes],
    apart: Collection[Path] = (),
    *,
    may_be_huge: bool = False,
) -> bytes:
    """Return the payload to sign, and add to `blobs` what must be stored before it.

    `may_be_huge` gives the same payload more slowly, without encoding a value once for each use.
    The fields in `apart` become blobs however small they are.
    """
    value = stamped(value) if isinstance(value, Versioned) else value
    if not (may_be_huge or apart) and len(payload := encode(value)) <= INLINE_PAYLOAD_BYTES:
        return payload
    mover = _Mover(apart)
    rest = encode(mover.without_large_values(value, ()))
    moved_bytes = sum(len(mover.blobs[each.blob]) - len(_NULL) for each in mover.moved)
    if len(rest) + moved_bytes <= INLINE_PAYLOAD_BYTES and not apart:
        return encode(value)
    if len(rest) + len(moved := encode(mover.moved)) > MAX_PAYLOAD_BYTES:
        # Too many small parts: the whole payload becomes one blob.
        whole, preamble = blob_name(payload := encode(value)), _preambles.decode(rest)
        blobs[whole] = payload
        return encode(Preamble(preamble.version, preamble.task, (Moved((), whole),)))
    blobs |= mover.blobs
    return b'%b,"blobs":%b}' % (rest[:-1], moved)


class _Mover:
    def __init__(self, apart: Collection[Path]) -> None:
        self._apart = apart
        self.moved: list[Moved] = []
        self.blobs: dict[str, bytes] = {}
        self._names: dict[int, str] = {}
        """The blob of each value, by its identity."""

    def without_large_values(self, value: object, path: Path) -> object:
        """Copy our own structs and tuples. Whatever else is in them can hold users' values."""
        if path in self._apart:
            self.moved.append(Moved(path, name := blob_name(data := encode(value))))
            self.blobs[name] = data
            return _NULL
        if isinstance(value, msgspec.Struct):
            copied = copy(value)
            for field in value.__struct_fields__:
                before, inner = len(self.moved), getattr(value, field)
                inner = self.without_large_values(inner, (*path, field))
                if len(self.moved) > before:
                    force_setattr(copied, field, inner)
            return copied
        if isinstance(value, tuple):
            return [self.without_large_values(each, (*path, n)) for n, each in enumerate(value)]
        if id(value) not in self._names:
            is_fixed = value is msgspec.UNSET or path == ("task",)
            if is_fixed or len(data := encode(value)) <= INLINE_VALUE_BYTES:
                return value
            self._names[id(value)] = name = blob_name(data)
            self.blobs[name] = data
        self.moved.append(Moved(path, self._names[id(value)]))
        return _NULL


def unpack(
    payload: bytes, preamble: Preamble, blobs: Mapping[str, bytes], decoder: msgspec.json.Decoder[T]
) -> tuple[T, str | None]:
    """Return the value, and the path of a field in it that this release cannot skip or read."""
    if not preamble.blobs:
        return _decoded(payload, decoder)
    names = dict.fromkeys(moved.blob for moved in preamble.blobs)
    blobs = {name: checked_blob(name, blobs.get(name)) for name in names}
    large = [m for m in preamble.blobs if m.at and _stand_in(blobs[m.blob])]
    if large:
        # Users' large values are decoded apart, once each, and then put in their places.
        stand_ins = {m.blob: _stand_in(blobs[m.blob]) for m in large}
        with suppress(msgspec.ValidationError):
            value, unknown = _decoded(
                _with_blobs(payload, preamble, {**blobs, **stand_ins}), decoder
            )
            holders = [_holder_of_json(value, moved.at) for moved in large]
            if all(holder is not None for holder in holders):
                # A status's values are handed to users' code, which may change them.
                decode = decode_shared if isinstance(value, Versioned) else msgspec.json.decode
                values = {name: decode(blobs[name]) for name in stand_ins}
                for holder, moved in zip(holders, large, strict=True):
                    force_setattr(holder, str(moved.at[-1]), values[moved.blob])
                return value, unknown
    return _decoded(_with_blobs(payload, preamble, blobs), decoder)


def _stand_in(data: bytes) -> bytes:
    """Return an empty value of the same kind as large JSON, and nothing for any other."""
    return _EMPTY.get(data[:1], b"") if len(data) >= LARGE_BYTES else b""


def _holder_of_json(value: Any, path: Path) -> Any:
    """Return the struct whose field the path names, if decoding would not check what is in it."""
    for part in path[:-1]:
        if isinstance(value, tuple) and isinstance(part, int):
            value = value[part]
        elif isinstance(value, Frozen) and part in value.__struct_fields__:
            value = getattr(value, str(part))
        else:
            return None
    return value if isinstance(value, Frozen) and path[-1] in _json_fields(type(value)) else None


@cache
def _json_fields(kind: type[Frozen]) -> set[str]:
    return {name for name, hint in get_type_hints(kind).items() if hint in _UNCHECKED}


def _decoded(payload: bytes, decoder: msgspec.json.Decoder[T]) -> tuple[T, str | None]:
    value = decoder.decode(payload)
    # Encoding again is quick, and usually shows that nothing was lost.
    if not isinstance(value, Versioned) or (again := encode(value)) == payload:
        return value, None
    written = msgspec.json.decode(payload)
    written.pop("blobs", None)
    if written == msgspec.json.decode(again):  # The bytes differ only as 600 and 600.0 do.
        return value, None
    return value, next(unknown_fields(written, value, value.optional), None)


def _with_blobs(payload: bytes, preamble: Preamble, blobs: Mapping[str, bytes]) -> bytes:
    whole = msgspec.json.decode(payload)
    for moved in preamble.blobs:
        if not moved.at:
            return blobs[moved.blob]
        _place(whole, moved.at, msgspec.Raw(blobs[moved.blob]))
    del whole["blobs"]
    return encode(whole)


def checked_blob(name: str, data: bytes | None) -> bytes:
    if data is None or blob_name(data) != name:
        fault = "missing" if data is None else "altered"
        raise CallboardError("bad_blob", f"Blob {name} is {fault}. Restore it from a backup.")
    return data


def _place(whole: Json, path: Path, value: object) -> None:
    for part in path[:-1]:
        whole = whole[part]
    whole[path[-1]] = value
