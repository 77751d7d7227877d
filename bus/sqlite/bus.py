"""The bus's verbs as SQL, and the polling that notices other processes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from callboard.bus.base import (
    Bus,
    BusError,
    ConflictError,
    Delivery,
    Depth,
    Latest,
    Outgoing,
    Record,
)
from callboard.bus.sqlite.database import Database
from callboard.bus.sqlite.inboxes import LEASE_SECONDS, Inboxes

FASTEST_POLL_SECONDS = 0.002
SLOWEST_POLL_SECONDS = 0.05
DUE_CHECK_SECONDS = 0.1


class SqliteBus(Bus):
    indexes_every_label = True

    def __init__(self, database: Database, team: str) -> None:
        self._db = database
        self._team = team
        self._inboxes = Inboxes(database, team, self._wanted)
        self._followers: dict[str, set[asyncio.Event]] = {}
        self._listeners: list[tuple[str, Callable[[bytes], None]]] = []
        self._seen = {table: self._last_id(table) for table in ("logs", "status", "signals")}
        self._chores = [asyncio.create_task(chore) for chore in (self._poll(), self._keep_house())]

    @classmethod
    async def open(cls, path: Path, team: str) -> Self:
        bus = cls(await asyncio.to_thread(Database, path), team)
        await bus._inboxes.free_the_dead()
        await bus._inboxes.free_strangers()
        return bus

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.wait(self._chores)
        with suppress(BusError):  # Our lock is gone, so the next process frees what we held.
            await self._inboxes.close()
        await self._db.close()

    async def send(self, message: Outgoing) -> None:
        await self.announce((message,), None, None)

    async def receive(self, actor: str, lane: str, limit: int) -> list[Delivery]:
        return await self._inboxes.receive(actor, lane, limit)

    async def ack(self, delivery: Delivery) -> None:
        await self.announce((), None, delivery)

    async def postpone(self, delivery: Delivery, seconds: float) -> None:
        await self._db.write(lambda: self._inboxes.postpone(delivery, seconds))

    def drop(self, delivery: Delivery) -> None:
        self._inboxes.held.discard(delivery)

    async def peek(self, actor: str, lane: str, limit: int) -> list[bytes]:
        sql = "SELECT data FROM inbox WHERE queue = ? ORDER BY id LIMIT ?"
        return [data for (data,) in self._db.query(sql, (self._inboxes.queue(actor, lane), limit))]

    async def has_earlier(self, delivery: Delivery, lane: str, topic: str) -> bool:
        sql = "SELECT 1 FROM inbox WHERE queue = ? AND topic = ? AND id < ? LIMIT 1"
        queue = self._inboxes.queue(delivery.actor, lane)
        return bool(self._db.query(sql, (queue, topic, delivery.sequence)))

    async def depth(self, actor: str, lane: str) -> Depth:
        [(total, ready)] = self._db.query(
            "SELECT count(*), count(*) FILTER (WHERE due <= ?) FROM inbox WHERE queue = ?",
            (time.time(), self._inboxes.queue(actor, lane)),
        )
        return Depth(ready, total - ready)

    async def append(self, subject: str, after: int | None, data: bytes) -> int:
        position = await self._db.write(lambda: self._append(subject, after, data))
        self._wake(subject)
        return position

    async def commit(
        self,
        subject: str,
        after: int,
        data: bytes,
        messages: Sequence[Outgoing] = (),
        status: Latest | None = None,
        ack: Delivery | None = None,
    ) -> int:
        def write() -> int:
            position = self._append(subject, after, data)
            self._announce(messages, status, ack)
            return position

        position = await self._db.write(write)
        self._wake(subject, status)
        return position

    async def announce(
        self, messages: Sequence[Outgoing], status: Latest | None, ack: Delivery | None
    ) -> None:
        await self._db.write(lambda: self._announce(messages, status, ack))
        self._wake("", status)

    async def read(self, subject: str, after: int = 0) -> list[Record]:
        sql = "SELECT id, data FROM logs WHERE subject = ? AND id > ? ORDER BY id"
        return [Record(*row) for row in self._db.query(sql, (self._ours(subject), after))]

    async def read_last(self, subject: str) -> Record | None:
        sql = "SELECT id, data FROM logs WHERE subject = ? ORDER BY id DESC LIMIT 1"
        return next((Record(*row) for row in self._db.query(sql, (self._ours(subject),))), None)

    @asynccontextmanager
    async def follow(self, subject: str) -> AsyncIterator[asyncio.Event]:
        changed = asyncio.Event()
        followers = self._followers.setdefault(subject, set())
        followers.add(changed)
        try:
            yield changed
        finally:
            followers.discard(changed)
            if not followers:
                del self._followers[subject]

    async def put_status(self, status: Latest) -> None:
        await self.announce((), status, None)

    async def get_status(self, topic: str) -> bytes | None:
        sql = "SELECT data FROM status WHERE team = ? AND topic = ?"
        return next((data for (data,) in self._db.query(sql, (self._team, topic))), None)

    async def list_status(
        self, labels: Sequence[str], limit: int, before: int | None = None
    ) -> list[Record]:
        sql = "SELECT id, data FROM status WHERE team = ? AND label = ? AND id < ? "
        sql += "ORDER BY id DESC LIMIT ?"
        below = 2**62 if before is None else before
        rows = [
            r for label in labels for r in self._db.query(sql, (self._team, label, below, limit))
        ]
        return [Record(*row) for row in sorted(rows, reverse=True)[:limit]]

    async def put_blob(self, topic: str, name: str, data: bytes) -> None:
        key = (self._ours(topic), name)
        if not self._db.query("SELECT 1 FROM blobs WHERE topic = ? AND name = ?", key):
            await self._execute("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?)", (*key, data))

    async def get_blob(self, topic: str, name: str) -> bytes | None:
        sql = "SELECT data FROM blobs WHERE topic = ? AND name = ?"
        return next((data for (data,) in self._db.query(sql, (self._ours(topic), name))), None)

    async def erase(self, topic: str, subjects: Sequence[str]) -> None:
        def write() -> None:
            writer = self._db.writer
            writer.execute("DELETE FROM blobs WHERE topic = ?", (self._ours(topic),))
            ours = [(self._ours(subject),) for subject in subjects]
            writer.executemany("DELETE FROM logs WHERE subject = ?", ours)
            # The sqlite3 module steps this pragma once, which frees one page.
            for _ in range(writer.execute("PRAGMA freelist_count").fetchone()[0]):
                writer.execute("PRAGMA incremental_vacuum(1)").fetchall()

        await self._db.write(write)

    async def signal(self, subject: str, data: bytes, ttl_seconds: float) -> None:
        await self._execute(
            "INSERT OR REPLACE INTO signals (subject, expires, data) VALUES (?, ?, ?)",
            (self._ours(subject), time.time() + ttl_seconds, data),
        )
        self._spread_signals()

    @asynccontextmanager
    async def listen(self, prefix: str, hear: Callable[[bytes], None]) -> AsyncIterator[None]:
        self._spread_signals()
        listener = (self._ours(prefix) + ".", hear)
        sql = "SELECT subject, data FROM signals WHERE expires > ? AND id <= ? ORDER BY id"
        for subject, data in self._db.query(sql, (time.time(), self._seen["signals"])):
            if subject.startswith(listener[0]):
                hear(data)
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def _ours(self, subject: str) -> str:
        return f"{self._team}.{subject}"

    def _wanted(self, actor: str, topic: str) -> bool:
        return self.focus is None or self.focus(actor, topic)

    async def _execute(self, sql: str, parameters: Sequence[object]) -> None:
        await self._db.write(lambda: self._db.writer.execute(sql, parameters).rowcount)

    def _append(self, subject: str, after: int | None, data: bytes) -> int:
        # Two statements: as one, SQLite would copy the row through a temporary table.
        execute, ours = self._db.writer.execute, self._ours(subject)
        [(last,)] = execute("SELECT max(id) FROM logs WHERE subject = ?", (ours,))
        if after not in (None, last or 0):
            raise ConflictError(subject)
        return (
            execute("INSERT INTO logs (subject, data) VALUES (?, ?)", (ours, data)).lastrowid or 0
        )

    def _announce(
        self, messages: Sequence[Outgoing], status: Latest | None, ack: Delivery | None
    ) -> None:
        for message in messages:
            self._inboxes.insert(message)
        if status:
            self._put_status(status)
        if ack:
            self._inboxes.delete(ack)

    def _put_status(self, status: Latest) -> None:
        execute = self._db.writer.execute
        as_new = "SELECT 1 FROM status WHERE team = ? AND topic = ? AND version >= ?"
        if not execute(as_new, (self._team, status.topic, status.version)).fetchall():
            sql = "INSERT OR REPLACE INTO status (team, topic, version, label, data) "
            execute(sql + "VALUES (?, ?, ?, ?, ?)", (self._team, *status))

    def _wake(self, subject: str, status: Latest | None = None) -> None:
        for changed in self._followers.get(subject, ()):
            changed.set()
        if status:
            self._wake(f"status.{status.topic}")

    def _last_id(self, table: str) -> int:
        return int(self._db.query(f"SELECT coalesce(max(id), 0) FROM {table}")[0][0])

    def _news(self, table: str, columns: str) -> list[tuple[str, bytes]]:
        sql = f"SELECT id, {columns} FROM {table} WHERE id > ? ORDER BY id"
        rows = self._db.query(sql, (self._seen[table],))
        if rows:
            self._seen[table] = rows[-1][0]
        return [row[1:] for row in rows]

    def _spread_signals(self) -> None:
        for subject, data in self._news("signals", "subject, data"):
            for prefix, hear in self._listeners:
                if subject.startswith(prefix):
                    hear(data)

    def _wake_followers(self) -> None:
        for table, subject in (("logs", "subject"), ("status", "team || '.status.' || topic")):
            if not self._followers:
                self._seen[table] = self._last_id(table)
                continue
            for changed, _ in self._news(table, f"{subject}, NULL"):
                self._wake(changed.removeprefix(f"{self._team}."))

    async def _poll(self) -> None:
        """SQLite cannot push, so ask: often while others are writing, seldom once they stop."""
        version, pause, looked = None, SLOWEST_POLL_SECONDS, 0.0
        while True:
            await asyncio.sleep(pause)
            try:
                last, version = version, await self._db.foreign_version()
                changed = version != last
                pause = FASTEST_POLL_SECONDS if changed else min(pause * 1.5, SLOWEST_POLL_SECONDS)
                if changed:
                    self._spread_signals()
                    self._wake_followers()
                if changed or time.monotonic() - looked > DUE_CHECK_SECONDS:
                    looked = time.monotonic()
                    await self._inboxes.look()
            except BusError as failure:
                self._inboxes.fail(failure)

    async def _keep_house(self) -> None:
        renewed = time.monotonic()
        while True:
            await asyncio.sleep(0.5)
            try:
                await self._inboxes.free_the_dead()
                if time.monotonic() - renewed > LEASE_SECONDS / 4:
                    renewed = time.monotonic()
                    await self._inboxes.renew()
                    self._wake_followers()
                    expired = "FROM signals WHERE expires < ?"
                    if self._db.query(f"SELECT 1 {expired} LIMIT 1", (time.time(),)):
                        await self._execute(f"DELETE {expired}", (time.time(),))
            except BusError as failure:
                self._inboxes.fail(failure)
