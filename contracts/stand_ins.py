"""Plainer values that stand in for those which neither msgspec nor pydantic can write as JSON.

A library's types are known by their module and methods, so that no library is imported. An object
of any other class is refused: its attributes may hold secrets, and its `repr` may be abbreviated.
"""

import dataclasses
import os
from collections import UserString
from collections.abc import Iterable, Iterator, Mapping
from datetime import tzinfo
from itertools import islice
from numbers import Number
from types import SimpleNamespace
from typing import Any

import msgspec

from callboard.contracts.large import MAX_PARSED_BYTES, VALUE_BYTES

TOO_MANY_ITEMS = MAX_PARSED_BYTES // VALUE_BYTES + 2
"""A list this long is refused as too large, so an endless iterator is read no further."""
_EXPORTS = ("tolist", "to_dicts", "to_pylist", "to_list", "as_py")
"""How arrays, and the tables and columns of Polars and Arrow, give Python's own values."""


class Drained:
    """What an iterator gave, which can be read again. It ends with the iterator's error, if any."""

    def __init__(self, items: list[object], error: Exception | None = None) -> None:
        self.items, self.error = items, error

    def __iter__(self) -> Iterator[object]:
        yield from self.items
        if self.error:
            raise self.error


def listed(items: Iterable[object]) -> list[object]:
    return list(islice(items, TOO_MANY_ITEMS))


def stand_in(value: Any) -> object:
    """Return the value one level plainer, or raise TypeError. It may block."""
    kind = type(value)
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "pandas" in libraries:
        return _from_pandas(value)
    if "numpy" in libraries and hasattr(kind, "tolist"):
        return _from_numpy(value)
    if "numpy" in libraries and hasattr(kind, "itemsize"):  # A dtype, as in a table's `dtypes`
        return str(value)
    if export := next((name for name in _EXPORTS if hasattr(kind, name)), None):
        return getattr(value, export)()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Number | tzinfo | UserString) or "ipaddress" in libraries:
        return str(value)
    if (row := _row(value)) is not None:
        return row
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if (fields := fields_of(value)) is not None:
        return fields
    if isinstance(value, Iterable):
        return listed(value)
    raise TypeError(f"a {kind.__name__} is not a JSON value")


def fields_of(value: Any) -> dict[str, object] | None:
    """The attributes of a dataclass, an attrs class or a msgspec struct. None for anything else."""
    kind, names = type(value), None
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__ if not field.name.startswith("_")]
    elif isinstance(value, msgspec.Struct):
        names = list(value.__struct_fields__)
    return None if names is None else {n: getattr(value, n) for n in names if hasattr(value, n)}


def keyed(pairs: Iterable[tuple[Any, object]]) -> dict[object, object]:
    """Keep every value: of two columns called `id`, as after a join, the second is `id_2`."""
    found: dict[object, object] = {}
    for name, value in pairs:
        key, count = name, 1
        while key in found:
            key = f"{name}_{(count := count + 1)}"
        found[key] = value
    return found


def _row(value: Any) -> dict[object, object] | None:
    kind = type(value)
    if isinstance(value, Iterator):  # A result set has `keys` too, and is a list of rows.
        return None
    if isinstance(value, Mapping) or (hasattr(kind, "keys") and hasattr(kind, "items")):
        return keyed(value.items())
    if hasattr(kind, "_mapping") and hasattr(kind, "_fields"):  # SQLAlchemy's Row
        return keyed(zip(value._fields, value, strict=True))
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
        names = list(value.keys())
        repeats = len(set(names)) < len(names)
        return keyed(zip(names, value if repeats else (value[n] for n in names), strict=True))
    if mapper := getattr(kind, "__mapper__", None):  # An object of SQLAlchemy's ORM
        return {column.key: getattr(value, column.key) for column in mapper.column_attrs}
    return None


def _from_numpy(value: Any) -> object:
    kind, names = value.dtype.kind, value.dtype.names
    if value.ndim and (names or kind in "mM"):
        return list(value)
    if names:
        return {name: value[name] for name in names}
    if kind in "mM":  # `tolist` would give nanoseconds as a bare number.
        return None if value != value else str(value)
    return (value.astype(float) if value.dtype.char == "g" else value).tolist()


def _from_pandas(value: Any) -> object:
    kind = type(value)
    if hasattr(kind, "itertuples"):
        table = value if _is_numbered(value) else value.reset_index(allow_duplicates=True)
        names, rows = list(table.columns), table.itertuples(index=False, name=None)
        return [keyed(zip(names, map(_cell, row), strict=True)) for row in rows]
    if hasattr(kind, "to_dict") and not _is_numbered(value):
        if not value.index.is_unique:
            return _from_pandas(value.to_frame("value" if value.name is None else value.name))
        return {_cell(label): _cell(cell) for label, cell in value.items()}
    if isinstance(value, Iterable):
        return list(map(_cell, value))
    return None if _cell(value) is None else str(value)


def _is_numbered(table: Any) -> bool:
    """Whether its index only counts the rows, and so says nothing."""
    return table.index.names == [None] and list(table.index) == list(range(len(table)))


def _cell(value: object) -> object:
    return None if type(value).__name__ in ("NAType", "NaTType") else value
