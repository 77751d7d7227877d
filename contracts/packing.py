"""Moves large values out of a message, entry or status into blobs, and back.

The payload keeps a signed list of where each blob belongs, so nothing in a user's value can be
mistaken for a reference.
"""

from collections.abc import Iterator, Mapping
from typing import TypeVar

import msgspec

from callboard.contracts.base import Frozen, Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import blob_name
from callboard.contracts.versions import VERSION, TooNewError, Versioned, stamped, unknown_fields

INLINE_PAYLOAD_BYTES = 32 * 1024
INLINE_VALUE_BYTES = 8 * 1024
MAX_PAYLOAD_BYTES = 256 * 1024

T = TypeVar("T")
Path = tuple[str | int, ...]
encode = msgspec.json.Encoder().encode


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


def pack(value: Frozen, blobs: dict[str, bytes]) -> bytes:
    """Return the payload to sign, and add to `blobs` what must be stored before it."""
    value = stamped(value) if isinstance(value, Versioned) else value
    payload = encode(value)
    if len(payload) <= INLINE_PAYLOAD_BYTES:
        return payload
    rest = msgspec.json.decode(payload)
    moved = []

    def move(path: Path, data: bytes) -> None:
        name = blob_name(data)
        blobs[name] = data
        moved.append(Moved(path, name))
        _place(rest, path, None)

    for path, leaf in _leaves(value, ()):
        if path != ("task",) and len(data := encode(leaf)) > INLINE_VALUE_BYTES:
            move(path, data)
    if len(encode(rest)) + len(encode(moved)) > MAX_PAYLOAD_BYTES:
        # Too many small parts: the whole payload becomes one blob.
        whole = blob_name(payload)
        blobs[whole] = payload
        return encode(Preamble(rest["version"], rest["task"], (Moved((), whole),)))
    return encode({**rest, "blobs": moved})


def unpack(
    payload: bytes, preamble: Preamble, blobs: Mapping[str, bytes], decoder: msgspec.json.Decoder[T]
) -> tuple[T, str | None]:
    """Return the value, and the path of a field in it that this release cannot skip or read."""
    if preamble.blobs:
        payload = _with_blobs(payload, preamble, blobs)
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
        data = checked_blob(moved.blob, blobs.get(moved.blob))
        if not moved.at:
            return data
        _place(whole, moved.at, msgspec.Raw(data))
    del whole["blobs"]
    return encode(whole)


def checked_blob(name: str, data: bytes | None) -> bytes:
    if data is None or blob_name(data) != name:
        fault = "missing" if data is None else "altered"
        raise CallboardError("bad_blob", f"Blob {name} is {fault}. Restore it from a backup.")
    return data


def _leaves(value: object, path: Path) -> Iterator[tuple[Path, object]]:
    """Yield the fields that can hold users' values: all but our own structs and tuples."""
    if isinstance(value, msgspec.Struct):
        for field in value.__struct_fields__:
            if (inner := getattr(value, field)) is not msgspec.UNSET:
                yield from _leaves(inner, (*path, field))
    elif isinstance(value, tuple):
        for index, inner in enumerate(value):
            yield from _leaves(inner, (*path, index))
    else:
        yield path, value


def _place(whole: Json, path: Path, value: object) -> None:
    for part in path[:-1]:
        whole = whole[part]
    whole[path[-1]] = value
