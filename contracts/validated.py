"""Validation marks: which values of a task have already passed which validators.

A value travels between steps as JSON. Validating that JSON again would apply a validator that
converts, such as from euros to cents, a second time. So each validated object gets a *mark*, which
travels with the task, and marked JSON is rebuilt without the validators.
"""

from collections.abc import Mapping
from typing import Annotated, TypeAlias

from callboard.contracts.base import Json
from callboard.contracts.values import digest
from callboard.contracts.versions import IGNORABLE, Since

FILE = "file"
"""The tag of a stored file that its holder was really given."""
Marks: TypeAlias = Annotated[dict[str, str], IGNORABLE, Since(2, values=(FILE,))]
"""Each key is a value's digest followed by a tag for the validators, and maps to that tag."""


def mark(value: Json, tag: str) -> dict[str, str]:
    return {digest(value) + tag: tag}


def revoked(value: Json, tag: str) -> dict[str, str]:
    """Return what cancels the value's mark when it is merged into a task's marks."""
    return {digest(value) + tag: ""}


def has_mark(value: Json, tag: str, marks: Mapping[str, str]) -> bool:
    return marks.get(digest(value) + tag) == tag


def is_marked(value: Json, marks: Mapping[str, str]) -> bool:
    return any(has_mark(value, tag, marks) for tag in set(marks.values()))


def marks_in(value: Json, known: Mapping[str, str]) -> dict[str, str]:
    """Return those of the known marks that are for this value or an object or list inside it."""
    found: dict[str, str] = {}
    pending, tags = [value] if known else [], sorted(set(known.values()))
    while pending:
        key = digest(part := pending.pop())
        found |= {key + tag: tag for tag in tags if known.get(key + tag) == tag}
        parts = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        pending += [inner for inner in parts if isinstance(inner, dict | list)]
    return found
