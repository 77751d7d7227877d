"""The built-in `sql_query`. SQL is never inspected here: the database itself refuses to write.

Each call has a connection of its own, so nothing that one query does to its session reaches
the next, or another task.
"""

import asyncio
from contextlib import AsyncExitStack, closing
from pathlib import Path

from callboard.actors.definition import Definition
from callboard.actors.threads import in_thread
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.builtin import bad_tool, own_limit_seconds, require
from callboard.actors.tools.postgres import PostgresAddress, is_postgres
from callboard.actors.tools.python import bind_function
from callboard.actors.tools.sql.base import Call, Database
from callboard.actors.tools.sql.postgres import Postgres
from callboard.actors.tools.sql.results import table_of
from callboard.actors.tools.sql.sqlite import Sqlite
from callboard.actors.tools.sql.tables import describe_tables
from callboard.contracts.base import Json
from callboard.contracts.errors import ToolError

DEFAULT_ROWS = 200
DEFAULT_SECONDS = 30.0
MAX_SQL_CHARACTERS = 100_000


async def open_sql_query(name: str, definition: Definition, _: AsyncExitStack) -> list[BoundTool]:
    spec = definition.tool_spec(name)
    database, tables = await in_thread(lambda: _open(name, definition))
    max_rows, seconds = spec.max_rows or DEFAULT_ROWS, own_limit_seconds(spec, DEFAULT_SECONDS)

    async def sql_query(sql: str) -> dict[str, Json]:
        return await _query(database, Call(sql, seconds), max_rows)

    description = (
        f"{spec.description or 'Query a database.'} Give one SELECT statement for "
        f"{database.title}. It is read-only, and returns up to {max_rows} rows. {tables}"
    )
    return [bind_function(name, sql_query, description)]


async def _query(database: Database, call: Call, max_rows: int) -> dict[str, Json]:
    if len(call.sql) > MAX_SQL_CHARACTERS or "\0" in call.sql:
        raise ToolError(f"Give up to {MAX_SQL_CHARACTERS:,} characters of SQL, without NUL.")
    try:
        async with asyncio.timeout(call.seconds):
            return await in_thread(lambda: _read(database, call, max_rows))
    except TimeoutError:
        if not call.connected:
            raise ConnectionError(f"The database did not answer in {call.seconds:g} s.") from None
        message = f"The query was stopped at its limit of {call.seconds:g} s. Ask for less."
        raise ToolError(message, code="timeout") from None
    finally:
        call.unwanted.set()


def _read(database: Database, call: Call, max_rows: int) -> dict[str, Json]:
    # Closing rolls back.
    with closing(database.connect()) as connection:
        call.connected = True
        try:
            with database.select(connection, call) as (columns, rows):
                return table_of(columns, rows, max_rows)
        finally:
            call.ended.set()


def _open(name: str, definition: Definition) -> tuple[Database, str]:
    url = definition.tool_spec(name).url or ""
    require(name, "sql", "sqlalchemy", *(["psycopg"] if is_postgres(url) else []))
    database = (
        Postgres(PostgresAddress.parse(name, url))
        if is_postgres(url)
        else Sqlite(_sqlite_file(name, url, definition))
    )
    try:
        if isinstance(database, Sqlite) and database.is_a_store():
            raise _own_store(name)
        return database, describe_tables(database)
    except ConnectionError as error:
        raise bad_tool(name, f"cannot list its tables. Check its url. {error}") from None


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
