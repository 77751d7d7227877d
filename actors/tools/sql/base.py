"""What `sql_query` needs of a database, and how rows and tables are shown to a model."""

import json
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Protocol, TypeAlias

from callboard.contracts.base import Json

ONLY_READS = "This tool runs one SELECT statement, and cannot change anything."

Rows: TypeAlias = tuple[list[str], Iterable[Sequence[object]]]


@dataclass
class Query:
    """One query's state, shared by its thread and the event loop."""

    sql: str
    seconds: float
    cancelled: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)
    connected: bool = False


class Database(Protocol):
    title: str
    engine_url: str

    def connect(self) -> Any: ...

    def select(self, connection: Any, query: Query) -> AbstractContextManager[Rows]:
        """Rows are fetched as they are read. Raises ToolError, or ConnectionError in an outage."""


MAX_VALUE_CHARACTERS = 10_000
MAX_RESULT_CHARACTERS = 200_000


def table_of(
    columns: list[str], rows: Iterable[Sequence[object]], max_rows: int
) -> dict[str, Json]:
    """The rows as JSON, fetched only up to the limits. `cut` says what was left out."""
    kept: list[Json] = []
    cuts: dict[str, None] = {}
    room = MAX_RESULT_CHARACTERS
    for row in rows:
        if len(kept) == max_rows:
            cuts[f"There are more than these {max_rows} rows. Filter, aggregate or page."] = None
            break
        values = [_json_value(value) for value in row]
        for n, value in enumerate(values):
            if isinstance(value, str) and len(value) > MAX_VALUE_CHARACTERS:
                values[n] = value[:MAX_VALUE_CHARACTERS] + "…"
                cuts[f"Values were cut at {MAX_VALUE_CHARACTERS:,} characters."] = None
        room -= len(json.dumps(values, ensure_ascii=False))
        if room < 0:
            cuts[f"Only {len(kept)} rows fit in a result. Select fewer or shorter columns."] = None
            break
        kept.append(values)
    return {"columns": columns, "rows": kept, **({"cut": " ".join(cuts)} if cuts else {})}


def _json_value(value: object) -> Json:
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if isinstance(value, Decimal):
        # Money must not be rounded, so it becomes a float only if that is exact.
        exact = value.is_finite() and Decimal(str(float(value))) == value
        return float(value) if exact else str(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


_MAX_COLUMNS_CHARACTERS = 6_000
"""Tables that come after this much are listed by name alone."""
_MAX_CHARACTERS = 12_000


def describe_tables(database: Database) -> str:
    """The default schema's tables and views. Blocks, and raises ConnectionError."""
    from sqlalchemy import NullPool, create_engine, inspect
    from sqlalchemy.exc import DBAPIError

    engine = create_engine(database.engine_url, creator=database.connect, poolclass=NullPool)
    listed = ""
    try:
        with engine.connect() as connection:
            inspector, quote = inspect(connection), connection.dialect.identifier_preparer.quote
            for name in sorted([*inspector.get_table_names(), *inspector.get_view_names()]):
                listed += f"\n{quote(name)}"
                if len(listed) < _MAX_COLUMNS_CHARACTERS:
                    with suppress(DBAPIError):  # A broken view must not hide the others.
                        listed += f"({', '.join(_columns(inspector, name, quote))})"
    except DBAPIError as error:
        raise ConnectionError(str(error.orig)) from None
    if len(listed) > _MAX_CHARACTERS:
        listed = listed[:_MAX_CHARACTERS] + "…\nThe catalog lists the rest."
    return f"Tables:{listed}" if listed else "Its default schema has no tables."


def _columns(inspector: Any, table: str, quote: Callable[[str], str]) -> list[str]:
    return [
        f"{quote(column['name'])} {column['type']}".removesuffix(" NULL")
        for column in inspector.get_columns(table)
    ]
