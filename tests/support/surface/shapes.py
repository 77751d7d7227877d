"""The paths of the fields in JSON that callboard writes, such as `tasks[].faults[].code`."""

import dataclasses
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import inspect as types

from callboard import Result
from support.surface.items import Item, NotCoveredError

USERS = "my_"
"""Starts the names that the runs choose. An object with such a key is a map, shown as `*`."""
ALWAYS = "always there"
_EMPTY = "an empty list"
"""Marks, in `of`, an item that was seen with nothing in it, and so may hide fields."""


def shapes(samples: Iterable[tuple[str, object]]) -> list[Item]:
    """Each sample is the name of an output, and one value of it."""
    found = [item for name, value in samples for item in _of_value(f"{name} ", value)]
    items = {}
    for path, traits, _ in found:
        items[path.strip()] = tuple(sorted({*items.get(path.strip(), ()), *traits}))
    filled = {item.name for item in found if item.of != _EMPTY}
    if empty := sorted({item.name for item in found} - filled):
        raise NotCoveredError(f"Add a run in which these lists are not empty: {', '.join(empty)}.")
    return [Item(name, traits) for name, traits in items.items()]


def _below(path: str, key: str) -> str:
    return f"{path}{key}" if path.endswith(" ") else f"{path}.{key}"


def _of_value(path: str, value: object) -> Iterator[Item]:
    if isinstance(value, Result):
        # Many commands print one. Its fields are listed once, under its name.
        yield Item(path, ("Result",))
        yield from _of_type("json Result ", types.type_info(Result))
    elif isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(value):
        # A type tells what one value cannot: the fields inside an empty list or a null.
        yield from _of_type(path, types.type_info(type(value)))
    else:
        yield Item(path)
    if isinstance(value, dict):
        is_map = any(key.startswith(USERS) for key in value)
        for key, each in value.items():
            yield from _of_value(_below(path, "*" if is_map else key), each)
    elif isinstance(value, list | tuple):
        yield Item(f"{path}[]", of="" if value else _EMPTY)
        for each in value:
            yield from _of_value(f"{path}[]", each)


def _of_type(path: str, kind: types.Type, traits=(), above=()) -> Iterator[Item]:
    yield Item(path, traits)
    match kind:
        case types.StructType() | types.DataclassType() if kind.cls not in above:
            omits = isinstance(kind, types.StructType) and kind.cls.__struct_config__.omit_defaults
            for field in kind.fields:
                always = field.required or not (omits or field.default is msgspec.UNSET)
                inner = _below(path, field.encode_name)
                yield from _of_type(inner, field.type, (ALWAYS,) * always, (*above, kind.cls))
        case types.UnionType():
            for each in kind.types:
                yield from _of_type(path, each, traits, above)
        case types.CollectionType():
            yield from _of_type(f"{path}[]", kind.item_type, (), above)
        case types.TupleType():
            for place, each in enumerate(kind.item_types):
                yield from _of_type(f"{path}[{place}]", each, (), above)
        case types.DictType():
            yield from _of_type(_below(path, "*"), kind.value_type, (), above)
        case types.LiteralType():
            yield from (Item(f"{path} = {value}") for value in kind.values)
