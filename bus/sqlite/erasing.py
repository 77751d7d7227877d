"""Deletes rows, gives their space back, and clears their bytes out of the store's files."""

import asyncio
import logging
import shutil
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from callboard.bus.base import BusError, Removal
from callboard.bus.sqlite.database import Database, WriteLock, connect, store_error

PAGES_AT_ONCE = 64
"""Each page that moves takes room in the log first, and the disk may be nearly full."""
PATIENCE_SECONDS = 60.0
log = logging.getLogger("callboard.bus")


async def delete(db: Database, team: str, removal: Removal) -> None:
    statements: dict[str, list[tuple[object, ...]]] = {
        "inbox WHERE id = ?": [(position,) for _, position in removal.messages],
        # A slash is the character after a dot.
        "signals WHERE subject > ? AND subject < ?": [
            (f"{team}.{prefix}.", f"{team}.{prefix}/") for prefix in removal.signals
        ],
        "blobs WHERE topic = ?": [(f"{team}.{topic}",) for topic in removal.topics],
        "blobs WHERE topic = ? AND name = ?": [(f"{team}.{t}", name) for t, name in removal.blobs],
        "logs WHERE id = ?": [(position,) for _, position in removal.records],
        "logs WHERE subject = ?": [(f"{team}.{subject}",) for subject in removal.logs],
        "status WHERE team = ? AND topic = ?": [(team, topic) for topic in removal.statuses],
    }

    def write() -> bool:
        db.headroom.keep()
        # Zeroing freed pages would take as much room in the log as they hold. `_shrink` drops them.
        [(usual,)] = db.writer.execute("PRAGMA secure_delete").fetchall()
        db.writer.execute("PRAGMA secure_delete = FAST").fetchall()
        try:
            for where, rows in statements.items():
                db.writer.executemany(f"DELETE FROM {where}", rows)
        finally:
            db.writer.execute(f"PRAGMA secure_delete = {('OFF', 'ON', 'FAST')[usual]}").fetchall()
        return _shrink(db)

    async def with_room(statements: Callable[[], bool]) -> bool:
        try:
            return await db.write(statements)
        except BusError as error:
            if error.code != "store_full":
                raise
        await asyncio.to_thread(_empty_log, db.path)
        return await db.write(statements)

    more = await with_room(write)
    while more:
        more = await with_room(lambda: _shrink(db))


def _shrink(db: Database) -> bool:
    """Cut some free pages off the file, and return whether more are left."""
    [(free,)] = db.writer.execute("PRAGMA freelist_count").fetchall()
    # The sqlite3 module steps this pragma once, which frees one page.
    for _ in range(min(free, PAGES_AT_ONCE)):
        db.writer.execute("PRAGMA incremental_vacuum(1)").fetchall()
    # In a copy that was made without auto_vacuum, the pragma does nothing.
    return bool(0 < db.writer.execute("PRAGMA freelist_count").fetchall()[0][0] < free)


async def rewrite(db: Database) -> None:
    """Rebuild the file from its live rows, and empty the write-ahead log. Writers wait meanwhile.

    `secure_delete` is not enough: when SQLite balances a tree, it leaves copies of the rows that it
    has moved in the unused middle of a page.
    """
    await asyncio.to_thread(_empty_log, db.path)
    # The new file is built in the temporary folder, which may be on this disk, and then logged.
    if not (skipped := shutil.disk_usage(db.path).free < 2.2 * db.path.stat().st_size):
        try:
            await asyncio.to_thread(_run, db.path, "VACUUM", PATIENCE_SECONDS)
        except BusError as error:
            if not (skipped := error.code == "store_full"):
                raise
        await asyncio.to_thread(_empty_log, db.path)
    if skipped:
        log.warning(
            "There is no room to rewrite %s, so a fragment of what was deleted may be left in it. "
            "Purge again when twice its size is free.",
            db.path,
        )


def _run(path: Path, statement: str, wait_seconds: float) -> list[Any]:
    """Do slow work on a connection of its own, once no other writer is at work."""
    try:
        with WriteLock(path), closing(connect(path)) as connection:
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;")
            connection.execute(f"PRAGMA busy_timeout = {int(wait_seconds * 1000)}")
            return connection.execute(statement).fetchall()
    except (sqlite3.Error, OSError) as error:
        raise store_error(path, error) from None


def _empty_log(path: Path) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    # A checkpoint holds writers back while it waits for a reader, so each try is short.
    while _run(path, "PRAGMA wal_checkpoint(TRUNCATE)", 0.2)[0][0]:
        if time.monotonic() > deadline:
            raise BusError(
                "store_unusable",
                "Another program, such as a backup, has been reading the store for a minute, so "
                "its log cannot be emptied. Purge again when that has ended.",
            )
        time.sleep(0.05)
