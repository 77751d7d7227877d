"""The built-in `sql_query`. SQL is never inspected here: the database itself refuses to write.

Each call has a connection of its own, so nothing that one query does to its session reaches
the next, or another task.
"""

import asyncio
import json
import math
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from callboard.actors.definition import Definition
from callboard.actors.threads import in_thread
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.database import PostgresAddress, bad_tool, is_postgres, require
from callboard.actors.tools.python import bind_function
from callboard.bus.sqlite.database import APPLICATION_ID
from callboard.contracts.base import Json
from callboard.contracts.errors import ToolError

DEFAULT_ROWS = 200
DEFAULT_SECONDS = 30.0
MAX_SQL_CHARACTERS = 100_000
MAX_VALUE_CHARACTERS = 10_000
MAX_RESULT_CHARACTERS = 200_000
_MAX_SCHEMA_CHARACTERS = 6_000
_SQLITE_LIMITS = {
    sqlite3.SQLITE_LIMIT_ATTACHED: 0,
    sqlite3.SQLITE_LIMIT_COLUMN: 250,
    sqlite3.SQLITE_LIMIT_LENGTH: 2**20,
    sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 1000,
}
_SQLITE_ACTIONS = {
    *(sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE),
    # Virtual tables prepare these even to be read. The read-only file refuses to run them.
    *(sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE),
}
_SQLITE_PRAGMAS = {
    *("table_list", "table_info", "table_xinfo", "foreign_key_list"),
    *("index_list", "index_info", "index_xinfo", "data_version"),
}
_SQLITE_UNSAFE_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
_SQLITE_OUTAGES = ("SQLITE_BUSY", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_CORRUPT")
_POSTGRES_NUMBERS_AND_BOOLEAN = {16, 20, 21, 23, 700, 701, 1700}
_ONLY_READS = "This tool runs one SELECT statement, and cannot change anything."

Rows: TypeAlias = tuple[list[str], Iterable[Sequence[object]]]


@dataclass
class Call:
    """One query, as both its thread and the event loop see it."""

    sql: str
    seconds: float
    unwanted: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)
    connected: bool = False


class Database(Protocol):
    title: str
    engine_url: str

    def connect(self) -> Any: ...

    def select(self, connection: Any, call: Call) -> AbstractContextManager[Rows]:
        """Rows are fetched as they are read. Raises ToolError, or ConnectionError in an outage."""


@dataclass
class Sqlite:
    path: Path
    title = "SQLite"
    engine_url = "sqlite://"

    def connect(self) -> sqlite3.Connection:
        try:
            connection = sqlite3.connect(
                f"{self.path.as_uri()}?mode=ro", uri=True, isolation_level=None, timeout=2
            )
            connection.execute("PRAGMA query_only = ON")
            # Loads the schema before the limits apply, which a wide table would not meet.
            connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()
        except sqlite3.Error as error:
            raise ConnectionError(f"Cannot read {self.path.name}: {error}.") from None
        connection.text_factory = lambda data: data.decode(errors="replace")
        return connection

    def is_a_store(self) -> bool:
        """`--bus` can put a team's store anywhere, so it is known by its mark."""
        with closing(self.connect()) as connection:
            return bool(connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID)

    @contextmanager
    def select(self, connection: sqlite3.Connection, call: Call) -> Iterator[Rows]:
        for limit, value in _SQLITE_LIMITS.items():
            connection.setlimit(limit, value)
        connection.set_authorizer(_authorize)
        connection.set_progress_handler(call.unwanted.is_set, 1000)
        try:
            with closing(connection.execute(call.sql)) as cursor:
                if cursor.description is None:
                    raise ToolError(_ONLY_READS)
                yield [column[0] for column in cursor.description], cursor
        except sqlite3.Error as error:
            kind = getattr(error, "sqlite_errorname", "")
            if kind.startswith(_SQLITE_OUTAGES):
                raise ConnectionError(f"Cannot read {self.path.name}: {error}.") from None
            hint = f" {_ONLY_READS}" if kind in ("SQLITE_AUTH", "SQLITE_READONLY") else ""
            raise ToolError(f"SQLite refused: {str(error).rstrip('.')}.{hint}") from None


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_PRAGMA:
        allowed = (first or "").lower() in _SQLITE_PRAGMAS
    elif action == sqlite3.SQLITE_FUNCTION:
        allowed = (second or "").lower() not in _SQLITE_UNSAFE_FUNCTIONS
    else:
        allowed = action in _SQLITE_ACTIONS
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


@dataclass
class Postgres:
    address: PostgresAddress
    title = "PostgreSQL"
    engine_url = "postgresql+psycopg://"

    def connect(self) -> Any:
        connection = self.address.connect()
        connection.read_only = True
        return connection

    @contextmanager
    def select(self, connection: Any, call: Call) -> Iterator[Rows]:
        import psycopg

        threading.Thread(target=_cancel_when_unwanted, args=(connection, call), daemon=True).start()
        try:
            # After a first query, a transaction can no longer be made writable. The server's
            # own time limit is for when this process dies.
            milliseconds = str(min(math.ceil(call.seconds * 1000) + 1000, 2**31 - 1))
            connection.execute("SELECT set_config('statement_timeout', %s, true)", [milliseconds])
            # A cursor can be declared for exactly one query: not for COMMIT, SET, COPY or DO.
            with connection.cursor("described") as cursor:
                columns = cursor.execute(call.sql).description or []
            with connection.cursor("fetched") as cursor:
                cursor.itersize = 16
                cursor.execute(_clipped(call.sql, [column.type_code for column in columns]))
                yield [column.name for column in columns], cursor
        except psycopg.Error as error:
            cause = (error.diag.message_primary or str(error)).rstrip(".")
            if connection.broken:
                raise ConnectionError(f"Lost the connection to PostgreSQL: {cause}.") from None
            hint = error.diag.message_hint or _ONLY_READS
            raise ToolError(f"PostgreSQL refused: {cause}. {hint}") from None


def _clipped(sql: str, types: list[int]) -> str:
    """The query, with values cut short at the server, since one can be a gigabyte."""
    names = [f"c{n}" for n in range(len(types))]
    values = [
        name
        if kind in _POSTGRES_NUMBERS_AND_BOOLEAN
        else f"left({name}::text, {MAX_VALUE_CHARACTERS + 1})"
        for name, kind in zip(names, types, strict=True)
    ]
    body = sql.rstrip("; \t\r\n")
    return f"SELECT {', '.join(values)} FROM ({body}\n) AS result ({', '.join(names)})"


def _cancel_when_unwanted(connection: Any, call: Call) -> None:
    import psycopg

    # Again and again, because a request that arrives between two fetches has no effect.
    while not call.ended.wait(0.05):
        if call.unwanted.is_set():
            with suppress(psycopg.Error):
                connection.cancel_safe(timeout=5)


def table_of(
    columns: list[str], rows: Iterable[Sequence[object]], max_rows: int
) -> dict[str, Json]:
    """The result, read no further than it fits. `cut` says what was left out."""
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
        # Money must not be rounded: it is a number only where that loses nothing.
        exact = value.is_finite() and Decimal(str(float(value))) == value
        return float(value) if exact else str(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class Reader:
    def __init__(self, database: Database) -> None:
        from sqlalchemy import NullPool, create_engine

        self.database = database
        self._engine = create_engine(
            database.engine_url, creator=database.connect, poolclass=NullPool
        )

    def tables(self) -> dict[str, list[str]]:
        """The tables and views of the default schema, with their columns."""
        from sqlalchemy import inspect
        from sqlalchemy.exc import DBAPIError

        with self._engine.connect() as connection:
            inspector, tables = inspect(connection), dict[str, list[str]]()
            quote = connection.dialect.identifier_preparer.quote
            for name in sorted([*inspector.get_table_names(), *inspector.get_view_names()]):
                tables[quote(name)] = []
                # Past this, they would not be shown. A broken view must not hide the others.
                if len(str(tables)) < _MAX_SCHEMA_CHARACTERS:
                    with suppress(DBAPIError):
                        tables[quote(name)] = _columns(inspector, name, quote)
            return tables

    async def query(self, sql: str, max_rows: int, seconds: float) -> dict[str, Json]:
        if len(sql) > MAX_SQL_CHARACTERS or "\0" in sql:
            raise ToolError(f"Give up to {MAX_SQL_CHARACTERS:,} characters of SQL, without NUL.")
        call = Call(sql, seconds)
        try:
            # Just ahead of the agent's own timer, for which a slow query would be an outage.
            async with asyncio.timeout(seconds - min(0.25, seconds / 10)):
                return await in_thread(lambda: self._read(call, max_rows))
        except TimeoutError:
            if not call.connected:
                raise ConnectionError(f"The database did not answer in {seconds:g} s.") from None
            message = f"The query was stopped at its limit of {seconds:g} s. Ask for less."
            raise ToolError(message, code="timeout") from None
        finally:
            call.unwanted.set()

    def _read(self, call: Call, max_rows: int) -> dict[str, Json]:
        try:
            # Closing rolls back.
            with closing(self._engine.raw_connection()) as connection:
                call.connected = True
                with self.database.select(connection.driver_connection, call) as (columns, rows):
                    return table_of(columns, rows, max_rows)
        finally:
            call.ended.set()


def _columns(inspector: Any, table: str, quote: Callable[[str], str]) -> list[str]:
    return [
        f"{quote(column['name'])} {column['type']}".removesuffix(" NULL")
        for column in inspector.get_columns(table)
    ]


def _describe(tables: dict[str, list[str]]) -> str:
    lines = [
        f"{name}({', '.join(columns)})" if columns else name for name, columns in tables.items()
    ]
    listed = "\n".join(lines)
    if len(listed) > 2 * _MAX_SCHEMA_CHARACTERS:
        listed = listed[: 2 * _MAX_SCHEMA_CHARACTERS] + "…\nThe catalog lists the rest."
    return f"Tables:\n{listed}" if tables else "Its default schema has no tables."


def _sqlite_file(name: str, url: str, definition: Definition) -> Path:
    if "://" in url and not url.startswith("sqlite:///"):
        raise bad_tool(
            name,
            "can keep only SQLite and PostgreSQL read-only. "
            "Give as its url a file's path, sqlite:///path or postgresql://host/database.",
        )
    if "://" not in url and ("=" in url or "@" in url) and not (definition.base / url).is_file():
        # Perhaps a connection string of another form, so it is not repeated.
        raise bad_tool(name, "has a url that is neither a file nor postgresql://host/database.")
    path = (definition.base / url.removeprefix("sqlite:///")).resolve()
    if path.is_relative_to(definition.home.resolve()) or ".callboard" in path.parts:
        raise _own_store(name)
    if not path.is_file():
        raise bad_tool(name, f"finds no database at {path}. Its url is relative to the team file.")
    return path


def _own_store(name: str) -> Exception:
    return bad_tool(name, "may not read a team's own store, which holds every task's record.")


def _open(name: str, definition: Definition) -> tuple[Reader, str]:
    url = definition.tool_spec(name).url or ""
    require("sql", f"The tool '{name}'", "sqlalchemy", *(["psycopg"] if is_postgres(url) else []))
    from sqlalchemy.exc import DBAPIError

    reader = Reader(
        Postgres(PostgresAddress.parse(name, url))
        if is_postgres(url)
        else Sqlite(_sqlite_file(name, url, definition))
    )
    try:
        if isinstance(reader.database, Sqlite) and reader.database.is_a_store():
            raise _own_store(name)
        tables = reader.tables()
    except (ConnectionError, DBAPIError) as error:
        cause = getattr(error, "orig", error)
        raise bad_tool(name, f"cannot list its tables. Check its url. {cause}") from None
    return reader, _describe(tables)


async def open_sql_query(name: str, definition: Definition, _: AsyncExitStack) -> list[BoundTool]:
    spec = definition.tool_spec(name)
    reader, tables = await in_thread(lambda: _open(name, definition))
    max_rows = spec.max_rows or DEFAULT_ROWS

    async def sql_query(sql: str) -> dict[str, Json]:
        return await reader.query(sql, max_rows, spec.timeout or DEFAULT_SECONDS)

    description = (
        f"{spec.description or 'Query a database.'} Give one SELECT statement for "
        f"{reader.database.title}. It is read-only, and returns up to {max_rows} rows. {tables}"
    )
    return [bind_function(name, sql_query, description)]
