"""Ordinary values that JSON does not have are stored whole."""

import array
import collections
import datetime
import enum
import ipaddress
import json
import sqlite3
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from types import MappingProxyType, SimpleNamespace
from typing import Any

import attrs
import msgspec
import numpy as np
import pandas as pd
import pytest
import sqlalchemy
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr
from sqlalchemy import orm

from callboard.contracts.errors import CallboardError
from callboard.contracts.values import checked_name, plain, well_formed, well_formed_json

repeatable = settings(derandomize=True, deadline=None, database=None)
any_text = st.text(st.sampled_from('a\\u"\0é😀\ud83d\ude00\udcffd8'), max_size=8)
DAY = datetime.date(2030, 1, 2)


class Scan(BaseModel):
    data: bytes = Field(serialization_alias="bytes")
    key: SecretStr = SecretStr("hidden")


class Box(BaseModel):
    held: Any


@dataclass
class Line:
    held: Any


@attrs.define
class Slotted:
    held: Any


class Colour(enum.Enum):
    RED = "red"


class Record:
    """Has keys and items, as asyncpg's rows do, and is no Mapping."""

    def keys(self):
        return iter(["id"])

    def items(self):
        return iter([("id", 7)])


def joined_row():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute("select 1 as id, 2 as id, x'6162' as data").fetchone()


CASES = {
    "view": ({"a": 1}.items(), [["a", 1]]),
    "range": (range(2), [0, 1]),
    "deque": (collections.deque([1]), [1]),
    "array": (array.array("i", [1]), [1]),
    "proxy": (MappingProxyType({1: DAY}), {"1": "2030-01-02"}),
    "chain": (collections.ChainMap({"a": 1}, {"a": 2}), {"a": 1}),
    "user string": (collections.UserString("ab"), "ab"),
    "namespace": (SimpleNamespace(a=1), {"a": 1}),
    "named tuple": (collections.namedtuple("Pair", "a b")(1, 2), [1, 2]),
    "fraction": (Fraction(1, 3), "1/3"),
    "decimal": (Decimal("1.10"), "1.10"),
    "path": (PurePosixPath("/a\udcff"), "/a\ufffd"),
    "network": (ipaddress.ip_network("10.0.0.0/8"), "10.0.0.0/8"),
    "zone": (datetime.UTC, "UTC"),
    "not a number": ([float("nan"), float("inf")], [None, None]),
    "large": (2**200, 2**200),
    "huge": (10**5000, "1" + "0" * 5000),
    "keys": (
        {(1, "a"): 1, None: 2, True: 3, Colour.RED: 4},
        {'[1,"a"]': 1, "null": 2, "true": 3, "red": 4},
    ),
    "alike keys": ({chr(0xD800): 1, chr(0xD801): 2}, {"\ufffd": 1, "\ufffd_2": 2}),
    "bytes in a model": (Scan(data=b"\xff"), {"bytes": "/w==", "key": "**********"}),
    "text in a model": (Scan(data=b"ab"), {"bytes": "ab", "key": "**********"}),
    "row": (joined_row(), {"id": 1, "id_2": 2, "data": "YWI="}),
    "record": (Record(), {"id": 7}),
    "scalars": (
        [np.int8(1), np.float32(0.5), np.True_, np.str_("a"), np.longdouble(2)],
        [1, 0.5, True, "a", 2.0],
    ),
    "matrix": (np.array([[1, np.nan]]), [[1.0, None]]),
    "long array": (np.arange(5000), list(range(5000))),
    "times": (np.array(["2030-01-02", "NaT"], "M8[ns]"), ["2030-01-02T00:00:00.000000000", None]),
    "structured": (np.array([(1, "a")], [("n", "i4"), ("s", "U1")]), [{"n": 1, "s": "a"}]),
    "masked": (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
    "numpy keys": ({np.int64(1): 2}, {"1": 2}),
    "table": (pd.DataFrame({"n": range(500)}), [{"n": n} for n in range(500)]),
    "gaps": (
        pd.DataFrame({"n": pd.array([1, None]), "at": pd.to_datetime(["2030-01-02", None])}),
        [{"n": 1, "at": "2030-01-02T00:00:00"}, {"n": None, "at": None}],
    ),
    "grouped": (
        pd.DataFrame({"k": ["a", "a"], "n": [1, 2]}).groupby("k").sum(),
        [{"k": "a", "n": 3}],
    ),
    "alike columns": (pd.DataFrame([[1, 2]], columns=["n", "n"]), [{"n": 1, "n_2": 2}]),
    "types": (pd.DataFrame({"n": [1]}).dtypes, {"n": "int64"}),
    "series": (pd.Series([1, 2]), [1, 2]),
    "counts": (pd.Series(["a", "a"]).value_counts(), {"a": 2}),
    "alike labels": (pd.Series([1, 2], ["a", "a"]), [{"index": "a", "value": n} for n in (1, 2)]),
    "index": (pd.Index(["a"]), ["a"]),
    "pandas scalars": ([pd.NA, pd.NaT, pd.Period("2030-01")], [None, None, "2030-01"]),
}


@pytest.mark.parametrize("name", CASES)
def test_an_ordinary_value_is_stored_whole(name):
    value, stored = CASES[name]
    assert plain(value, "It") == stored
    assert plain(["\ud800", Line(value)], "It") == ["\ufffd", {"held": stored}]


@pytest.mark.parametrize("holder", [Box, Line, Slotted])
@pytest.mark.parametrize(
    "name", ["view", "path", "huge", "alike keys", "matrix", "gaps", "pandas scalars", "record"]
)
def test_it_may_be_inside_an_object(holder, name):
    value, stored = CASES[name]
    assert plain(holder(held=value), "It") == {"held": stored}


def test_sqlalchemy_gives_its_columns():
    class Base(orm.DeclarativeBase): ...

    class Order(Base):
        __tablename__ = "orders"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)

    with sqlalchemy.create_engine("sqlite://").connect() as database:
        rows = [database.execute(sqlalchemy.text("select 7 as id")) for _ in range(3)]
        value = [rows[0], rows[1].all(), rows[2].mappings().all(), [Order(id=7)]]
        assert plain(value, "It") == [[{"id": 7}]] * 4


def test_an_iterator_is_not_spent_on_a_first_attempt():
    assert plain([iter([1]), "\ud800", iter(["\ud800"])], "It") == [[1], "\ufffd", ["\ufffd"]]


def test_no_data_library_is_imported():
    code = (
        "import sys; from callboard.contracts.values import plain; plain({1: 2}.keys(), '');"
        "print({'numpy', 'pandas', 'sqlalchemy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


leaves = st.none() | st.integers() | st.floats() | st.text() | st.binary() | st.timedeltas()
values = st.recursive(
    leaves | st.dates() | st.decimals(),
    lambda inner: (
        st.tuples(inner, inner) | st.dictionaries(st.text(), inner, max_size=3) | inner.map(Line)
    ),
    max_leaves=8,
)


@pytest.mark.full
@repeatable
@given(values, any_text)
def test_an_odd_part_changes_nothing_beside_it(value, text):
    usual = msgspec.json.decode(msgspec.json.encode(value))
    assert plain([value, {text: text}], "It") == [usual, {well_formed(text): well_formed(text)}]


@repeatable
@given(any_text)
def test_any_text_in_json_can_be_read(text):
    assert msgspec.json.decode(well_formed_json(json.dumps(text).encode())) == well_formed(text)


def test_only_lone_surrogates_are_replaced():
    assert plain("a\0\ud83d\ude00\ude00", "It") == "a\0😀\ufffd"


def test_a_name_is_never_changed():
    with pytest.raises(CallboardError, match="lone surrogate"):
        checked_name("a\ud800", "The id")
