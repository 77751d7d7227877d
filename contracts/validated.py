"""Validation marks: which values of a task have already passed the validators of which class."""

from collections.abc import Mapping
from typing import Annotated, TypeAlias

from callboard.contracts.base import Json
from callboard.contracts.values import digest
from callboard.contracts.versions import IGNORABLE

Marks: TypeAlias = Annotated[dict[str, str], IGNORABLE]
"""A class's name, by the digest of a value's JSON. Without one, a value is validated again."""


def marks_in(value: Json, known: Mapping[str, str]) -> dict[str, str]:
    """Return those of the known marks that are for this value or a part of it."""
    found, pending = {}, [value] if known else []
    while pending:
        part = pending.pop()
        if (key := digest(part)) in known:
            found[key] = known[key]
        parts = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        pending += [inner for inner in parts if isinstance(inner, dict | list)]
    return found
