"""Users' values: their limits, digests, references and safe forms."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from difflib import get_close_matches
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, shortened
from callboard.contracts.large import check_parsed_size, decode_shared
from callboard.contracts.stand_ins import Drained, keyed, listed, stand_in

MAX_VALUE_BYTES = 64 * 2**20
MAX_VALUE_DEPTH = 64
MAX_ID_CHARACTERS = 1024
REMAINS_CHARACTERS = 4000

REF = re.compile(r"ref:[0-9a-f]{32}")
_PLAIN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_REPLACEMENT = "\ufffd".encode()
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(rb"(?i)\\(?:ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][0-9a-f]{2})|\\)")
_CONTAINERS = (dict, list)
_sorted = msgspec.json.Encoder(order="sorted")


def plain(value: object, what: str, files: object = None) -> Json:
    """Return the value as it will read back from the store, which must not be changed.

    An error calls it `what`.
    """
    try:
        data = _encoded(value, files)
        # The two quotes around a string do not count towards the limit.
        if len(data) - 2 > MAX_VALUE_BYTES:
            raise CallboardError(
                "too_large",
                f"{what} is {len(data):,} bytes as JSON, and the limit is 64 MiB. "
                "Keep the data in a file or database and pass its name.",
            )
        check_parsed_size(data, what)
        is_same = type(value) is str and (value.isascii() or _REPLACEMENT not in data)
        stored = value if is_same else decode_shared(data)
    except RecursionError:
        raise _too_deep(what) from None
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise CallboardError(
            "not_json",
            f"{what} cannot be stored as JSON: {error}. "
            "Use text, numbers, lists, dicts, dataclasses or pydantic models.",
        ) from None
    level = [stored] if isinstance(stored, _CONTAINERS) else []
    for _ in range(MAX_VALUE_DEPTH + 1):
        if not level:
            return stored
        parts = (each.values() if isinstance(each, dict) else each for each in level)
        level = [part for part in chain.from_iterable(parts) if isinstance(part, _CONTAINERS)]
    raise _too_deep(what)


def _too_deep(what: str) -> CallboardError:
    return CallboardError(
        "too_deep", f"{what} is nested more than {MAX_VALUE_DEPTH} levels deep. Flatten it."
    )


def remains_of(value: object) -> str:
    """Return the start of a value that `plain` refuses, as JSON with `<Type>` for unknown parts."""
    with suppress(Exception):
        return shortened(_encoded(value, None, lossy=True).decode(), REMAINS_CHARACTERS)
    return f"<{type(value).__name__}>"


def _encoded(value: Any, files: object, depth: int = 0, *, lossy: bool = False) -> bytes:
    """Encode the value whole, or else part by part, so that only an odd part is rewritten."""
    with suppress(TypeError, ValueError):
        return msgspec.json.encode(value, enc_hook=partial(_jsonable, files))
    if depth > 2 * MAX_VALUE_DEPTH:  # A stand-in takes a level of its own.
        raise RecursionError

    def part(inner: object) -> msgspec.Raw:
        return msgspec.Raw(_encoded(inner, files, depth + 1, lossy=lossy))

    if isinstance(value, dict):
        keys = (as_text(msgspec.json.decode(part(key))) for key in value)
        return msgspec.json.encode(keyed(zip(keys, map(part, value.values()), strict=True)))
    if isinstance(value, list | tuple | set | frozenset):
        return msgspec.json.encode(list(map(part, value)))
    try:
        return bytes(part(_rewritten(value, files)))
    except TypeError:
        if not lossy:
            raise
        return msgspec.json.encode(f"<{type(value).__name__}>")


def _rewritten(value: Any, files: object) -> object:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, int):  # Python refuses to write or read a number of over 4,300 digits.
        return str(Decimal(value))
    if isinstance(value, bytes):
        return bytes(value)
    if isinstance(value, Iterator):
        return Drained(listed(value))
    if serializer := getattr(type(value), "__pydantic_serializer__", None):
        return serializer.to_python(value, by_alias=True, context=files, warnings=False)
    return file_as_json(files, value)


def _jsonable(files: object, value: object) -> object:
    from pydantic_core import to_jsonable_python

    # msgspec passes a tuple here only as a key. An iterator would be spent if a later part failed.
    if isinstance(value, tuple | frozenset | Iterator):
        raise TypeError(f"a {type(value).__name__} must be rewritten first")
    unknown: list[object] = []

    def fallback(part: object) -> object:
        if part is value and not isinstance(part, Drained):
            unknown.append(part)
            return None
        return file_as_json(files, part)

    written = to_jsonable_python(value, context=files, fallback=fallback)
    return file_as_json(files, value) if unknown else written


def file_as_json(files: object, value: Any) -> Any:
    """Serialise a `File`, or any other value, where pydantic has no schema for it."""
    return value.__file_json__(files) if hasattr(type(value), "__file_json__") else stand_in(value)


def well_formed(text: str) -> str:
    """Replace each lone surrogate with U+FFFD, since UTF-8 cannot hold one."""
    return str.encode(text, "utf-16", "surrogatepass").decode("utf-16", "replace")


def well_formed_json(data: bytes) -> bytes:
    """The same for JSON, which may hold a lone surrogate as an escape."""
    if not _SURROGATE.search(data):
        return data
    return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)


def checked_name(text: str, what: str) -> str:
    """Refuse a lone surrogate in an id or a name: replacing it could make two names one."""
    if well_formed(text) != text:
        raise CallboardError("not_json", f"{what} has a lone surrogate. Use valid Unicode text.")
    return str(plain(text, what))


def as_text(value: Json) -> str:
    """Return text unchanged, and anything else as JSON."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def json_in(text: str) -> Json:
    """Return what the text says as JSON, or else the text."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest(*values: Json) -> str:
    """Return a 128-bit hex digest that does not depend on the order of keys."""
    return sha256(_sorted.encode(values))[:32]


def blob_name(data: bytes) -> str:
    return sha256(data)[:32]


@lru_cache(maxsize=1024)
def key_of(identifier: str) -> str:
    """Return a task's or session's id as one token that is safe in a subject, path or URL."""
    if _PLAIN_ID.fullmatch(identifier):
        return identifier
    return "_" + sha256(identifier.encode())[:32]


def field_of(value: Json, path: str) -> Json:
    """Return the value at a dotted path, or None."""
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def suggestion(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest valid name, or else lists them all."""
    names = sorted(valid)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def one_line(text: str) -> str:
    """Escape unprintable characters, so that the text cannot forge a line or drive a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
