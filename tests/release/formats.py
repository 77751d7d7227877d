"""Lists every field, tag and value that can be stored, by its stored name.

formats.txt is that list as of the last release. At a release, and at no other time, run this file
to rewrite it.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import inspect

from callboard.contracts.entries import Entry
from callboard.contracts.messages import AgentMessage
from callboard.contracts.signals import Signal
from callboard.contracts.status import Status
from callboard.contracts.versions import IGNORABLE, VERSION, Since, marks_of

FILE = Path(__file__).with_name("formats.txt")
ROOTS = {"message": AgentMessage, "entry": Entry, "status": Status, "signal": Signal}


def released() -> tuple[int, set[str]]:
    heading, *lines = FILE.read_text().splitlines()
    return int(heading.rpartition(" ")[2]), set(lines)


def stored(roots=ROOTS) -> Iterator[tuple[str, tuple[Since, ...]]]:
    """Each line of the list, with the marks on it and on whatever holds it."""
    for name, kind in roots.items():
        yield from _lines(name, inspect.type_info(kind), ())


def _lines(path, info, marks):
    match info:
        case inspect.StructType():
            yield from _struct(path, info, marks)
        case inspect.UnionType(types=types):
            for each in types:
                yield from _lines(path, each, marks)
        case inspect.LiteralType(values=values):
            for value in values:
                own = tuple(mark for mark in marks if not mark.values or value in mark.values)
                yield f"{path} = {value}", own
        case inspect.CollectionType(item_type=item) | inspect.DictType(value_type=item):
            yield from _lines(f"{path}[]", item, marks)
        case _:
            yield f"{path}: {type(info).__name__.removesuffix('Type').lower()}", marks


def _struct(path, info, marks):
    if info.cls.__format_version__ > 1:
        marks = (*marks, Since(info.cls.__format_version__))
    if info.tag:
        yield f"{path} <{info.tag}>", marks
        path = f"<{info.tag}>"
    for field in info.fields:
        if info.cls in (AgentMessage, Entry) and field.name in ("version", "optional"):
            continue
        inner, own = f"{path}.{field.encode_name}", (*marks, *marks_of(info.cls, field.name))
        if not field.required:
            yield f"{inner} {_default(field)}", tuple(mark for mark in own if not mark.values)
        yield from _lines(inner, field.type, own)


def _default(field):
    factory = field.default_factory
    default = field.default if factory is msgspec.NODEFAULT else factory()
    if default is msgspec.NODEFAULT or isinstance(default, msgspec.Struct | msgspec.UnsetType):
        return "may be left out"
    return f"defaults to {msgspec.json.encode(default).decode()}"


def unmarked(version, lines, roots=ROOTS) -> list[str]:
    """The additions that a process of the last release would misread."""
    return sorted(
        {
            line
            for line, marks in stored(roots)
            if line not in lines
            and not any(mark is IGNORABLE or version < mark.version <= VERSION for mark in marks)
        }
    )


if __name__ == "__main__":
    lines = sorted({line for line, _ in stored()})
    heading = f"# What the last release stores. It reads format version {VERSION}"
    FILE.write_text("\n".join([heading, *lines, ""]))
