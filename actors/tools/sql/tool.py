"""The built-in `sql_query`. SQL is never inspected here: the database itself refuses to write.

Each call has a connection of its own, so nothing that one query does to its session reaches
the next, or another task.
"""

import asyncio
from contextlib import closing
from pathlib import Path

from callboard.actors.threads import in_thread
from callboard.actors.tools.base import BoundTool, ToolKind, ToolSetup
from callboard.actors.tools.postgres import PostgresAddress, is_postgres
from callboard.actors.tools.python import bind_function
from callboard.actors.tools.sql.base import Database, Query, describe_tables, table_of
from callboard.actors.tools.sql.postgres import Postgres
from callboard.contracts.base import Json
from callboard.contracts.errors import ToolError

DEFAULT_ROWS = 200
DEFAULT_SECONDS = 30.0
MAX_SQL_CHARACTERS = 100_000
_OWN_STORE = "may not read a team's own store, which holds every task's record."


async def _open(setup: ToolSetup) -> list[BoundTool]:
    spec = setup.spec
    database, tables = await in_thread(lambda: _connect(setup))
    max_rows, seconds = spec.max_rows or DEFAULT_ROWS, setup.time_limit_seconds(DEFAULT_SECONDS)

    async def sql_query(sql: str) -> dict[str, Json]:
        return await _query(database, Query(sql, seconds), max_rows)

    description = (
        f"{spec.description or 'Query a database.'} Give one SELECT statement for "
        f"{database.title}. It is read-only, and returns up to {max_rows} rows. {tables}"
    )
    return [bind_function(setup.name, sql_query, description)]


SQL_QUERY = ToolKind("read", _open, required=("url",), optional=("max_rows",))


async def _query(database: Database, query: Query, max_rows: int) -> dict[str, Json]:
    if len(query.sql) > MAX_SQL_CHARACTERS or "\0" in query.sql:
        raise ToolError(f"Give up to {MAX_SQL_CHARACTERS:,} characters of SQL, without NUL.")
    try:
        async with asyncio.timeout(query.seconds):
            return await in_thread(lambda: _read(database, query, max_rows))
    except TimeoutError:
        if not query.connected:
            raise ConnectionError(f"The database did not answer in {query.seconds:g} s.") from None
        message = f"The query was stopped at its limit of {query.seconds:g} s. Ask for less."
        raise ToolError(message, code="timeout") from None
    finally:
        query.cancelled.set()


def _read(database: Database, query: Query, max_rows: int) -> dict[str, Json]:
    # Closing the connection rolls its transaction back.
    with closing(database.connect()) as connection:
        query.connected = True
        try:
            with database.select(connection, query) as (columns, rows):
                return table_of(columns, rows, max_rows)
        finally:
            query.ended.set()


def _connect(setup: ToolSetup) -> tuple[Database, str]:
    """The database and a description of its tables. Blocks."""
    from callboard.actors.tools.sql.sqlite import Sqlite

    url = setup.spec.url or ""
    setup.require("sql", "sqlalchemy", *(["psycopg"] if is_postgres(url) else []))
    database = (
        Postgres(PostgresAddress.parse(setup, url))
        if is_postgres(url)
        else Sqlite(_sqlite_file(setup, url))
    )
    try:
        if isinstance(database, Sqlite) and database.is_a_store():
            raise setup.error(_OWN_STORE)
        return database, describe_tables(database)
    except ConnectionError as error:
        raise setup.error(f"cannot list its tables. Check its url. {error}") from None


def _sqlite_file(setup: ToolSetup, url: str) -> Path:
    if "://" in url and not url.startswith("sqlite:///"):
        raise setup.error(
            "can keep only SQLite and PostgreSQL read-only. "
            "Give as its url a file's path, sqlite:///path or postgresql://host/database."
        )
    if "://" not in url and ("=" in url or "@" in url) and not (setup.team.base / url).is_file():
        # The url may be a connection string with a password, so the error does not quote it.
        raise setup.error("has a url that is neither a file nor postgresql://host/database.")
    path = (setup.team.base / url.removeprefix("sqlite:///")).resolve()
    if path.is_relative_to(setup.team.home.resolve()) or ".callboard" in path.parts:
        raise setup.error(_OWN_STORE)
    if not path.is_file():
        raise setup.error(f"finds no database at {path}. Its url is relative to the team file.")
    return path
