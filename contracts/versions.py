"""Format versions: how old and new processes share one store.

A message or entry is written at the lowest version that can carry it, and a process postpones
what is written at a version above its own. Nobody chooses that number: `stamped` works it out
from marks on the types. Whatever is added to a stored type carries one of these:

- `Annotated[T, Since(n)]` on a field that an older process must not overlook;
- `Annotated[T, Since(n, values=(...))]` on a field, or a dict, that has gained these values;
- `Annotated[T, IGNORABLE]` on a field without which an older process does what it always did;
- `__format_version__ = n` on a new message body, event or step.

A field counts only when it differs from its default. tests/release/test_formats.py fails on an
addition that has no mark.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from msgspec.structs import fields, replace

from callboard.contracts.base import Frozen, Json
from callboard.contracts.errors import CallboardError

VERSION = 2
"""The highest version that this release reads."""
FIRST_VERSION = 1
"""Statuses and signals stay at this version, since the first release cannot list a later one."""


@dataclass(frozen=True)
class Since:
    version: int
    values: tuple[str, ...] = ()


IGNORABLE = Since(0)


class Versioned(Frozen, frozen=True, kw_only=True):
    """A message or entry. Both fields are filled in when it is sealed."""

    version: int = 0
    optional: tuple[str, ...] = ()
    """The names of the fields in it that a reader may skip if it does not know them."""


class TooNewError(CallboardError):
    """Written by a later release, in a form that this one cannot read in full."""

    def __init__(self, version: int, unknown_field: str | None = None) -> None:
        if unknown_field:
            cause = f"It has the field `{unknown_field[:200]}`, which this release does not know."
        else:
            cause = f"It has format version {version}, and this release reads up to {VERSION}."
        super().__init__("too_new", f"{cause} Upgrade callboard here; nothing has been lost.")
        self.needs = max(version, VERSION + 1)


V = TypeVar("V", bound=Versioned)
_CONTAINERS = (tuple, list, dict)


def stamped(value: V) -> V:
    """Return the message or entry with the lowest version that can carry what it holds."""
    versions, optional = {value.version, FIRST_VERSION}, set()
    parts: list[Any] = [value]
    for part in parts:  # The list grows as nested parts are found.
        if stamp := _stamp_of(part.__class__):
            version, marked, nested = stamp
            versions.add(version)
            for name, default, mark in marked:
                if (inner := getattr(part, name)) == default:
                    continue
                if mark is IGNORABLE:
                    optional.add(name)
                elif not mark.values or any(map(mark.values.__contains__, _held_by(inner))):
                    versions.add(mark.version)
            for name, default in nested:
                if (inner := getattr(part, name)) != default:
                    parts += inner if type(inner) is tuple else (inner,)
        elif isinstance(part, _CONTAINERS):
            parts += part.values() if isinstance(part, dict) else part
    return replace(value, version=max(versions), optional=tuple(sorted(optional)))


def _held_by(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else (value,)


def unknown_fields(written: Json, decoded: object, optional: tuple[str, ...]) -> Iterator[str]:
    """Yield the path of each field that was written, is not optional, and was lost in decoding."""
    parts: list[tuple[object, Json, object]] = []
    if isinstance(decoded, Frozen) and isinstance(written, dict):
        known = {*decoded.__struct_fields__, decoded.__struct_config__.tag_field, *optional}
        yield from (name for name in written if name not in known)
        names = written.keys() & _nested_fields(type(decoded))
        parts = [(name, written[name], getattr(decoded, name)) for name in sorted(names)]
    elif isinstance(decoded, dict) and isinstance(written, dict):
        parts = [(key, part, decoded.get(key)) for key, part in written.items()]
    elif isinstance(decoded, tuple | list) and isinstance(written, list):
        parts = [(n, part, decoded[n]) for n, part in enumerate(written)]
    for name, part, value in parts:
        yield from (f"{name}.{path}" for path in unknown_fields(part, value, optional))


def marks_of(kind: type[Frozen], field: str) -> tuple[Since, ...]:
    hint = _hints(kind)[field]
    extras = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
    return tuple(extra for extra in extras if isinstance(extra, Since))


@cache
def _hints(kind: type[Frozen]) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _structs_in(hint: Any) -> Iterator[type[Frozen]]:
    if isinstance(hint, type) and issubclass(hint, Frozen):
        yield hint
    for inner in get_args(hint):
        yield from _structs_in(inner)


@cache
def _nested_fields(kind: type[Frozen]) -> frozenset[str]:
    return frozenset(field.name for field in fields(kind) if any(_structs_in(field.type)))


class _Stamp(NamedTuple):
    """What `stamped` checks in one type, worked out once so that it never walks users' values."""

    version: int
    marked: list[tuple[str, object, Since]]
    """Each mark, with its field's name and default."""
    nested: list[tuple[str, object]]
    """The name and default of each field that may hold a type with marks of its own."""


@cache
def _stamp_of(kind: type) -> _Stamp | None:
    """Return None for a type that cannot affect the version."""
    if not issubclass(kind, Frozen):
        return None
    stamp = _Stamp(kind.__format_version__, [], [])
    for field in fields(kind):
        factory = field.default_factory
        default = field.default if factory is msgspec.NODEFAULT else factory()
        stamp.marked.extend((field.name, default, mark) for mark in marks_of(kind, field.name))
        if any(map(_stamp_of, _structs_in(field.type))):
            stamp.nested.append((field.name, default))
    return stamp if stamp.version > FIRST_VERSION or stamp.marked or stamp.nested else None
