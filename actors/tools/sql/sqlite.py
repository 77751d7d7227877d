"""A SQLite file that can only be read."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from callboard.actors.tools.sql.base import ONLY_READS, Query, Rows
from callboard.bus.sqlite.database import APPLICATION_ID
from callboard.contracts.errors import ToolError

_LIMITS = {
    sqlite3.SQLITE_LIMIT_ATTACHED: 0,
    sqlite3.SQLITE_LIMIT_COLUMN: 250,
    sqlite3.SQLITE_LIMIT_LENGTH: 2**20,
    sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 1000,
}
_ACTIONS = {
    *(sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE),
    # Virtual tables prepare these even to be read. The read-only file refuses to run them.
    *(sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE),
}
_PRAGMAS = {
    *("table_list", "table_info", "table_xinfo", "foreign_key_list"),
    *("index_list", "index_info", "index_xinfo", "data_version"),
}
_UNSAFE_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
_OUTAGES = ("SQLITE_BUSY", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_CORRUPT")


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
            # Load the schema before the limits apply, since a wide table would exceed them.
            connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()
        except sqlite3.Error as error:
            raise ConnectionError(f"Cannot read {self.path.name}: {error}.") from None
        connection.text_factory = lambda data: data.decode(errors="replace")
        return connection

    def is_a_store(self) -> bool:
        """`--bus` can put a team's store anywhere, so it is recognised by its application id."""
        with closing(self.connect()) as connection:
            return bool(connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID)

    @contextmanager
    def select(self, connection: sqlite3.Connection, query: Query) -> Iterator[Rows]:
        for limit, value in _LIMITS.items():
            connection.setlimit(limit, value)
        connection.set_authorizer(_authorize)
        connection.set_progress_handler(query.cancelled.is_set, 1000)
        try:
            with closing(connection.execute(query.sql)) as cursor:
                if cursor.description is None:
                    raise ToolError(ONLY_READS)
                yield [column[0] for column in cursor.description], cursor
        except sqlite3.Error as error:
            kind = getattr(error, "sqlite_errorname", "")
            if kind.startswith(_OUTAGES):
                raise ConnectionError(f"Cannot read {self.path.name}: {error}.") from None
            hint = f" {ONLY_READS}" if kind in ("SQLITE_AUTH", "SQLITE_READONLY") else ""
            raise ToolError(f"SQLite refused: {str(error).rstrip('.')}.{hint}") from None


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_PRAGMA:
        allowed = (first or "").lower() in _PRAGMAS
    elif action == sqlite3.SQLITE_FUNCTION:
        allowed = (second or "").lower() not in _UNSAFE_FUNCTIONS
    else:
        allowed = action in _ACTIONS
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY
