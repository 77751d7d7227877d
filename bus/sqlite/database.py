"""The SQLite file: its tables, and group commit."""

import asyncio
import fcntl
import os
import random
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from errno import ENOSPC
from math import inf
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from callboard.bus.base import BusError, ConflictError
from callboard.bus.sqlite.headroom import Headroom

T = TypeVar("T")
Args = TypeVarTuple("Args")
FORMAT_VERSION = 1
APPLICATION_ID = 0x63627264
QUICK_COMMIT_SECONDS = 0.001
FEW_WRITES = 8
PASSES_TO_A_TURN = 2
"""How many passes of the event loop a delivery takes to reach its receiver's write."""
MOST_PASSES = 8
MOST_JOINED = 24
_IDS_GIVEN = "SELECT total(seq) FROM sqlite_sequence"

SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE inbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT, queue TEXT NOT NULL, topic TEXT NOT NULL,
    due REAL NOT NULL, count INTEGER NOT NULL DEFAULT 0, holder TEXT, data BLOB NOT NULL);
CREATE INDEX inbox_by_due ON inbox (queue, due);
CREATE TABLE logs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, subject TEXT NOT NULL, data BLOB NOT NULL);
CREATE INDEX logs_by_subject ON logs (subject);
CREATE TABLE status (
    id INTEGER PRIMARY KEY AUTOINCREMENT, team TEXT NOT NULL, topic TEXT NOT NULL,
    version INTEGER NOT NULL, label TEXT NOT NULL, data BLOB NOT NULL, UNIQUE (team, topic));
CREATE INDEX status_by_label ON status (team, label);
CREATE TABLE blobs (
    topic TEXT NOT NULL, name TEXT NOT NULL, data BLOB NOT NULL, UNIQUE (topic, name));
CREATE TABLE signals (
    id INTEGER PRIMARY KEY AUTOINCREMENT, subject TEXT NOT NULL UNIQUE,
    expires REAL NOT NULL, data BLOB NOT NULL);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def store_error(path: Path, error: Exception) -> BusError:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return BusError(
            "store_corrupt",
            f"{path} is damaged or is not a callboard store ({error}). Restore it from a backup, "
            "or salvage a copy with `sqlite3 FILE .recover`.",
        )
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")) or getattr(error, "errno", 0) == ENOSPC:
        return BusError(
            "store_full",
            f"Cannot write to {path} ({error}). The disk is probably full: free some space, or "
            "run `callboard purge`, and then `callboard resume`. Everything that was "
            "acknowledged is kept.",
        )
    return BusError(
        "store_unusable", f"Cannot use {path} ({error}). Check the path and its permissions."
    )


def _restored(path: Path) -> BusError:
    return BusError(
        "store_restored",
        f"{path} was deleted, replaced or restored while this process had it open. Finish any "
        "restore, run `callboard verify`, and start the process again.",
    )


def connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)


def _prepare(path: Path, connection: sqlite3.Connection) -> None:
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != APPLICATION_ID:
        raise BusError(
            "store_unusable", f"{path} is another program's database. Choose another file."
        )
    if version > FORMAT_VERSION:
        raise BusError(
            "store_too_new",
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade callboard. The store is unchanged.",
        )
    if not tables:
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.executescript(SCHEMA)
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
        "PRAGMA journal_size_limit = 16777216; PRAGMA busy_timeout = 0;"
    )


class WriteLock:
    """Lets one connection at a time write or checkpoint.

    SQLite's own locks let one connection checkpoint while another writes, and up to 3.51.2 that can
    lose commits: https://sqlite.org/wal.html#walresetbug. Its automatic checkpoints run inside a
    commit, so holding this until the commit returns covers them.
    """

    def __init__(self, database: Path) -> None:
        self._path = f"{database}-holders/writer"
        self._file: int | None = None

    def acquire(self, *, wait: bool) -> bool:
        # Opened each time, or a child that a tool had forked would keep a dead process's lock.
        file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            os.close(file)
            return False
        self._file = file
        return True

    def release(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            fcntl.flock(file, fcntl.LOCK_UN)
            os.close(file)

    def __enter__(self) -> None:
        self.acquire(wait=True)

    def __exit__(self, *_: object) -> None:
        self.release()


class Database:
    """Writes that arrive together share one transaction and one fsync.

    Statements run on the event loop, where they take microseconds; a thread would wait for the
    interpreter lock after each one. Only the commit, which waits for the disk, leaves the loop,
    and even that stays on the loop while the disk is faster than waking a thread.
    """

    def __init__(self, path: Path) -> None:
        """Open the file, or create it. This blocks, so call it from a thread."""
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.writer = connect(path)
            # SQLite fails instead of waiting when several processes switch a new file to WAL.
            with open(f"{path}-lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                _prepare(path, self.writer)
            self.reader = connect(path)
            self._identity = path.stat()
        except (sqlite3.Error, OSError) as error:
            raise store_error(path, error) from None
        # A connection keeps a weak reference to each new cursor, so these two are reused.
        self.execute = self.writer.cursor().execute
        """Runs a statement in the current transaction. Only for functions given to `write`."""
        self.headroom = Headroom(path, self.execute)
        self._select = self.reader.cursor().execute
        self.before_commit: Callable[[], None] = lambda: None
        """Runs last in each transaction."""
        self.after_transaction: Callable[[BusError | None], None] = lambda failure: None
        self._waiting: list[tuple[Callable[..., Any], tuple[Any, ...], asyncio.Future[Any]]] = []
        self.waited_seconds = 0.0
        """How long the latest transaction that had to wait for another writer did so."""
        self._lock = WriteLock(path)
        self.ids_given = 0.0
        """How many ids the tables had given out at the last look. Infinite after a restore."""
        self._flusher: asyncio.Task[None] | None = None
        self._passes_to_wait = 0
        self._disk = ThreadPoolExecutor(1, "callboard-commit")
        self._commit_seconds = 2 * QUICK_COMMIT_SECONDS
        """The moving average of the time that a small commit takes."""

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Read committed rows."""
        try:
            return self._select(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise store_error(self.path, error) from None

    def write(self, statements: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        """Call `statements` in the next transaction, and resolve once that is on disk.

        `statements` may raise ConflictError, but only before it has written anything.
        """
        loop = asyncio.get_running_loop()
        done: asyncio.Future[T] = loop.create_future()
        self._waiting.append((statements, args, done))
        if self._flusher is None:
            # It serves every waiting writer, so it outlives this one. `close` waits for it.
            self._flusher = loop.create_task(self._flush())
        return done

    def wait_for_receiver(self) -> None:
        """Put the next transaction off for a moment, so that a write that is due can join it."""
        self._passes_to_wait = PASSES_TO_A_TURN

    async def foreign_version(self) -> int:
        """Return a number that changes whenever another process commits."""

        def ask() -> int:
            return int(self.writer.execute("PRAGMA data_version").fetchone()[0])

        if self._flusher:  # The commit thread may be using the connection.
            return await self.write(ask)
        try:
            return ask()
        except sqlite3.Error as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                return await self.write(ask)
            raise store_error(self.path, error) from None

    def check_not_restored(self) -> None:
        """Raise if the store has been restored. Each transaction checks this too."""
        self.check_file()
        self._check_ids(self.query(_IDS_GIVEN)[0][0])

    def check_file(self) -> None:
        """Nobody would see our writes to a file that is no longer the one at the path."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self._identity, self.path.stat()):
                return
        raise _restored(self.path)

    def _check_ids(self, given: float) -> None:
        """We acknowledge messages and look for news by id, and a restore gives ids out again."""
        self.ids_given = given if given >= self.ids_given else inf
        if self.ids_given == inf:
            raise _restored(self.path)

    async def close(self) -> None:
        if self._flusher:
            await self._flusher
        self.reader.close()
        await asyncio.get_running_loop().run_in_executor(self._disk, self.writer.close)
        self._disk.shutdown()

    async def _flush(self) -> None:
        try:
            while self._waiting:
                # Before the lock is taken, since users' code may block the loop meanwhile.
                for _ in range(MOST_PASSES):
                    if not self._passes_to_wait or len(self._waiting) > MOST_JOINED:
                        break
                    self._passes_to_wait -= 1
                    await asyncio.sleep(0)
                await self._transact()
                # Let the writers that just resumed write again, and so share the next commit.
                await asyncio.sleep(0)
        finally:
            self._flusher = None

    async def _transact(self) -> None:
        batch, results, failure = None, [], None
        try:
            await self._begin()
            self.headroom.check()
            batch, self._waiting = self._waiting, []
            for statements, args, _ in batch:
                try:
                    results.append(statements(*args))
                except ConflictError as conflict:
                    results.append(conflict)
            self.before_commit()
            if self._commit_seconds < QUICK_COMMIT_SECONDS and len(batch) <= FEW_WRITES:
                self._commit(len(batch))
            else:
                loop = asyncio.get_running_loop()
                await loop.run_in_executor(self._disk, self._commit, len(batch))
        except (sqlite3.Error, OSError, BusError) as error:
            if batch is None:
                batch, self._waiting = self._waiting, []
            failure = error if isinstance(error, BusError) else store_error(self.path, error)
            results = [failure] * len(batch)
            self.writer.rollback()
        finally:
            self._lock.release()
        self.after_transaction(failure)
        for (_, _, done), result in zip(batch, results, strict=True):
            if done.cancelled():
                continue
            if isinstance(result, Exception):
                done.set_exception(result)
            else:
                done.set_result(result)

    def _commit(self, writes: int) -> None:
        started = time.perf_counter()
        self.writer.commit()
        self._lock.release()  # Here, because the event loop may be blocked.
        if writes <= FEW_WRITES:
            self._commit_seconds += (time.perf_counter() - started - self._commit_seconds) / 8

    async def _begin(self) -> None:
        started = time.monotonic()
        while not self._try_to_begin():
            await asyncio.sleep(random.uniform(0.001, 0.005))
            self.waited_seconds = time.monotonic() - started

    def _try_to_begin(self) -> bool:
        self.check_file()
        if not self._lock.acquire(wait=False):
            return False
        try:
            self.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            self._lock.release()
            if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise
            return False
        self._check_ids(self.execute(_IDS_GIVEN).fetchall()[0][0])
        return True
