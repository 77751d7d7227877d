"""A PostgreSQL database that can only be read."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from callboard.actors.tools.postgres import PostgresAddress
from callboard.actors.tools.sql.base import MAX_VALUE_CHARACTERS, ONLY_READS, Query, Rows
from callboard.contracts.errors import ToolError

_NUMBERS_AND_BOOLEAN = {16, 20, 21, 23, 700, 701, 1700}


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
    def select(self, connection: Any, query: Query) -> Iterator[Rows]:
        import psycopg

        threading.Thread(
            target=_forward_cancellation, args=(connection, query), daemon=True
        ).start()
        try:
            # After a first query, a transaction can no longer be made writable. The server's
            # own time limit stops the query if this process dies.
            milliseconds = str(min(math.ceil(query.seconds * 1000) + 1000, 2**31 - 1))
            connection.execute("SELECT set_config('statement_timeout', %s, true)", [milliseconds])
            # A cursor can be declared for exactly one query: not for COMMIT, SET, COPY or DO.
            with connection.cursor("described") as cursor:
                columns = cursor.execute(query.sql).description or []
            with connection.cursor("fetched") as cursor:
                cursor.itersize = 16
                cursor.execute(_clipped(query.sql, [column.type_code for column in columns]))
                yield [column.name for column in columns], cursor
        except psycopg.Error as error:
            cause = (error.diag.message_primary or str(error)).rstrip(".")
            if connection.broken:
                raise ConnectionError(f"Lost the connection to PostgreSQL: {cause}.") from None
            hint = error.diag.message_hint or ONLY_READS
            raise ToolError(f"PostgreSQL refused: {cause}. {hint}") from None


def _clipped(sql: str, types: list[int]) -> str:
    """The query, with values cut short at the server, since one can be a gigabyte."""
    names = [f"c{n}" for n in range(len(types))]
    values = [
        name if kind in _NUMBERS_AND_BOOLEAN else f"left({name}::text, {MAX_VALUE_CHARACTERS + 1})"
        for name, kind in zip(names, types, strict=True)
    ]
    body = sql.rstrip("; \t\r\n")
    return f"SELECT {', '.join(values)} FROM ({body}\n) AS result ({', '.join(names)})"


def _forward_cancellation(connection: Any, query: Query) -> None:
    import psycopg

    # Repeated, because a cancel request that arrives between two fetches has no effect.
    while not query.ended.wait(0.05):
        if query.cancelled.is_set():
            with suppress(psycopg.Error):
                connection.cancel_safe(timeout=5)
