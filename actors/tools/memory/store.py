"""Where passages and their vectors are kept: SQLite with sqlite-vec, or PostgreSQL with pgvector.

Both run the same statements. Every method blocks, and is one transaction on its own connection.
A passage's id comes from its content, so any write can be repeated, or raced by another process.
Every format keeps `name` and `format` in `callboard_collections`, so any release can read those.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from callboard.actors.tools.memory.embeddings import Vector
from callboard.actors.tools.memory.notes import Passage
from callboard.actors.tools.postgres import PostgresAddress
from callboard.contracts.errors import ToolError

FORMAT_VERSION = 1
WAIT_MILLISECONDS = 30_000
Run: TypeAlias = Callable[[str, Sequence[Any]], list[Any]]
_TABLES = (
    """CREATE TABLE IF NOT EXISTS callboard_collections (
        name text PRIMARY KEY, format integer NOT NULL,
        model text NOT NULL, dimensions integer NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS callboard_passages (
        collection text NOT NULL, id text NOT NULL, source text, text text NOT NULL,
        embedding {vector} NOT NULL, PRIMARY KEY (collection, id))""",
)


class Store(ABC):
    _vector: str
    """SQL that makes a vector of a JSON parameter."""
    _distance: str
    """The function for cosine distance."""

    @abstractmethod
    def _transaction(self, *, writes: bool = False) -> AbstractContextManager[Run]:
        """Raises ConnectionError for any failure of the database."""

    @abstractmethod
    def prepare(self) -> None:
        """Create the tables if they are missing."""

    def exists(self, collection: str, model: str) -> bool:
        """Whether it exists. Raises if a later release or another embedding model made it."""
        with self._transaction() as run:
            return _check(run, collection, model)

    def missing(self, collection: str, passages: list[Passage]) -> list[Passage]:
        held = "SELECT 1 FROM callboard_passages WHERE collection = ? AND id = ?"
        with self._transaction() as run:
            return [each for each in passages if not run(held, [collection, each.id])]

    def note_ids(self, collection: str) -> set[str]:
        notes = "SELECT id FROM callboard_passages WHERE collection = ? AND source IS NOT NULL"
        with self._transaction() as run:
            return {id for (id,) in run(notes, [collection])}

    def remembered(self, collection: str) -> tuple[Passage, ...]:
        sql = "SELECT text FROM callboard_passages WHERE collection = ? AND source IS NULL"
        with self._transaction() as run:
            _check_format(run, collection)
            return tuple(Passage(text) for (text,) in sorted(run(sql, [collection])))

    def add(
        self, collection: str, model: str, passages: list[Passage], vectors: list[Vector]
    ) -> None:
        with self._transaction(writes=True) as run:
            run(
                "INSERT INTO callboard_collections VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
                [collection, FORMAT_VERSION, model, len(vectors[0])],
            )
            _check(run, collection, model, len(vectors[0]))
            # Rows are written in order of id, so that two writers cannot deadlock.
            for passage, vector in sorted(
                zip(passages, vectors, strict=True), key=lambda p: p[0].id
            ):
                run(
                    f"INSERT INTO callboard_passages VALUES (?, ?, ?, ?, {self._vector}) "
                    "ON CONFLICT DO NOTHING",
                    [collection, passage.id, passage.source, passage.text, json.dumps(vector)],
                )

    def remove(self, collection: str, ids: Collection[str]) -> None:
        with self._transaction(writes=True) as run:
            for id in sorted(ids):
                run(
                    "DELETE FROM callboard_passages WHERE collection = ? AND id = ?",
                    [collection, id],
                )

    def ending_in(self, suffix: str) -> list[str]:
        """Return the collections whose names end so."""
        sql = "SELECT name FROM callboard_collections WHERE substr(name, length(name) - ? + 1) = ?"
        with self._transaction() as run:
            return [name for (name,) in run(sql, [len(suffix), suffix])]

    def drop(self, collections: Collection[str]) -> bool:
        """Delete these collections, and return whether there were any."""
        found = False
        with self._transaction(writes=True) as run:
            for name in sorted(collections):
                _check_format(run, name)
                run("DELETE FROM callboard_passages WHERE collection = ?", [name])
                found |= bool(
                    run("DELETE FROM callboard_collections WHERE name = ? RETURNING 1", [name])
                )
        return found

    def nearest(
        self, collection: str, notes_of: str, model: str, vector: Vector, count: int
    ) -> list[tuple[Passage, float]]:
        """Search one collection, and the notes of another or the same. The search is exact.

        The closest passages come first, each with its cosine similarity.
        """
        with self._transaction() as run:
            for each in {collection, notes_of}:
                _check(run, each, model, len(vector))
            rows = run(
                f"SELECT text, source, {self._distance}(embedding, {self._vector}) AS distance "
                "FROM callboard_passages "
                "WHERE collection = ? OR (collection = ? AND source IS NOT NULL) "
                "ORDER BY distance, id LIMIT ?",
                [json.dumps(vector), collection, notes_of, count],
            )
        return [(Passage(text, source), 1 - distance) for text, source, distance in rows]


def _check(run: Run, collection: str, model: str, dimensions: int | None = None) -> bool:
    _check_format(run, collection)
    rows = run("SELECT model, dimensions FROM callboard_collections WHERE name = ?", [collection])
    for its_model, its_dimensions in rows:
        if its_model != model or dimensions not in (None, its_dimensions):
            now = f"{model} ({dimensions} dimensions)" if dimensions else model
            raise ToolError(
                f"The collection '{collection}' was embedded with {its_model} ({its_dimensions} "
                f"dimensions), and cannot be compared with {now}. "
                "Set `embeddings` back, or name a new `collection`.",
                code="embeddings_mismatch",
            )
    return bool(rows)


def _check_format(run: Run, collection: str) -> None:
    for (version,) in run("SELECT format FROM callboard_collections WHERE name = ?", [collection]):
        if version > FORMAT_VERSION:
            raise ToolError(
                f"The collection '{collection}' has format {version}, and this release reads up "
                f"to {FORMAT_VERSION}. Upgrade callboard. The collection is unchanged.",
                code="store_too_new",
            )


class SqliteStore(Store):
    """Uses APSW, because many builds of Python's own sqlite3 cannot load an extension."""

    _vector, _distance = "vec_f32(?)", "vec_distance_cosine"

    def __init__(self, path: Path) -> None:
        self._path = path

    def prepare(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._transaction(writes=True) as run:
            for table in _TABLES:
                run(table.format(vector="blob"), [])

    def drop(self, collections: Collection[str]) -> bool:
        """Rewrite the file too, since deleted rows stay in it, as after an interrupted drop."""
        import apsw

        found = super().drop(collections)
        try:
            with closing(apsw.Connection(str(self._path))) as connection:
                connection.set_busy_timeout(WAIT_MILLISECONDS)
                if found or connection.pragma("freelist_count"):
                    connection.execute("VACUUM")
        except apsw.Error as error:
            raise ConnectionError(f"Cannot use {self._path}: {error}.") from None
        return found

    @contextmanager
    def _transaction(self, *, writes: bool = False) -> Iterator[Run]:
        import apsw
        import sqlite_vec  # type: ignore[import-untyped]

        try:
            with closing(apsw.Connection(str(self._path))) as connection:
                connection.set_busy_timeout(WAIT_MILLISECONDS)
                connection.enable_load_extension(True)
                connection.load_extension(sqlite_vec.loadable_path())
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield lambda sql, values: connection.execute(sql, values).fetchall()
                connection.execute("COMMIT")
        except apsw.Error as error:
            raise ConnectionError(f"Cannot use {self._path}: {error}.") from None


class PostgresStore(Store):
    _vector, _distance = "?::vector", "cosine_distance"

    def __init__(self, address: PostgresAddress) -> None:
        self._address = address

    def prepare(self) -> None:
        with self._transaction(writes=True) as run:
            # Checking first lets a role without the CREATE privilege use existing tables.
            if run("SELECT to_regclass('callboard_passages')", [])[0][0]:
                return
            # IF NOT EXISTS still fails if another transaction is creating the same object.
            run("SELECT pg_advisory_xact_lock(hashtext('callboard_passages'))", [])
            try:
                run("CREATE EXTENSION IF NOT EXISTS vector", [])
            except Exception as error:
                raise ConnectionError(
                    f"PostgreSQL has no pgvector here: {str(error).splitlines()[0]}. Install it, "
                    "and have a superuser run CREATE EXTENSION vector in this database."
                ) from None
            for table in _TABLES:
                run(table.format(vector="vector"), [])

    @contextmanager
    def _transaction(self, *, writes: bool = False) -> Iterator[Run]:
        import psycopg

        def run(sql: str, values: Sequence[Any]) -> list[Any]:
            cursor = connection.execute(sql.replace("?", "%s"), values)
            return cursor.fetchall() if cursor.description else []

        try:
            with self._address.connect() as connection:
                run(f"SET LOCAL statement_timeout = {WAIT_MILLISECONDS}", [])
                yield run
        except psycopg.Error as error:
            cause = error.diag.message_primary or error
            raise ConnectionError(f"PostgreSQL failed: {cause}.") from None
