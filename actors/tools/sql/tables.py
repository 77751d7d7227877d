"""A database's tables and columns, as the model is told of them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from callboard.actors.tools.sql.base import Database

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
