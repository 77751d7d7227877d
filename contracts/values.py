"""Users' values: their limits, digests, references and safe forms."""

import hashlib
import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.large import check_parsed_size, decode_shared

MAX_VALUE_BYTES = 64 * 2**20
MAX_VALUE_DEPTH = 64
MAX_ID_CHARACTERS = 1024

REF = re.compile(r"ref:[0-9a-f]{32}")
_PLAIN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_CONTAINERS = (dict, list)
_sorted = msgspec.json.Encoder(order="sorted")


def plain(value: object, what: str, files: object = None) -> Json:
    """Return the value as it will read back from the store, which must not be changed.

    An error calls it `what`.
    """
    try:
        data = msgspec.json.encode(value, enc_hook=partial(_jsonable, files))
        # The two quotes around a string do not count towards the limit.
        if len(data) - 2 > MAX_VALUE_BYTES:
            raise CallboardError(
                "too_large",
                f"{what} is {len(data):,} bytes as JSON, and the limit is 64 MiB. "
                "Keep the data in a file or database and pass its name.",
            )
        check_parsed_size(data, what)
        stored = value if type(value) is str else decode_shared(data)
    except RecursionError:
        raise _too_deep(what) from None
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise CallboardError(
            "not_json",
            f"{what} cannot be stored as JSON: {error}. "
            "Use valid Unicode text, numbers, lists, dicts, dataclasses or pydantic models.",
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


def _jsonable(files: object, value: object) -> Json:
    from pydantic_core import to_jsonable_python

    if isinstance(value, tuple | frozenset):  # msgspec passes these here only as dict keys.
        raise TypeError(f"a {type(value).__name__} cannot be an object's key")
    return to_jsonable_python(value, context=files, fallback=partial(file_as_json, files))


def file_as_json(files: object, value: Any) -> Json:
    """Serialise a `File` where pydantic has no schema for it."""
    if not hasattr(type(value), "__file_json__"):
        raise TypeError(f"a {type(value).__name__} is not a JSON value")
    return value.__file_json__(files)


def as_text(value: Json) -> str:
    """Return text unchanged, and anything else as JSON."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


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
