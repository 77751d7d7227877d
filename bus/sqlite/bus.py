"""The Bus interface in SQL, and the polling that detects other processes' writes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from itertools import zip_longest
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
    Removal,
)
from callboard.bus.concurrency import Supervisor
from callboard.bus.sqlite import erasing
from callboard.bus.sqlite.database import Database
from callboard.bus.sqlite.inboxes import LEASE_SECONDS, Inboxes
from callboard.bus.watchers import Watchers

FASTEST_POLL_SECONDS = 0.002
SLOWEST_POLL_SECONDS = 0.05
AWAITED_POLL_SECONDS = 0.015
"""The slowest while something is being followed, since a person may be waiting for its text."""
DUE_CHECK_SECONDS = 0.1


class SqliteBus(Bus):
    indexes_every_label = True
    commits_several = True

    def __init__(self, database: Database, team: str) -> None:
        self._db = database
        self._team = team
        self._inboxes = Inboxes(database, team, self._wanted)
        self._watchers = Watchers()
        self._seen = {table: self._last_id(table) for table in ("logs", "status", "signals")}
        self._tasks = Supervisor()
        self._tasks.spawn(self._poll())
        self._tasks.spawn(self._maintain())

    @classmethod
    async def open(cls, path: Path, team: str) -> Self:
        bus = cls(await asyncio.to_thread(Database, path), team)
        await bus._inboxes.release_dead_holders()
        await bus._inboxes.release_unknown_holders()
        return bus

    async def close(self) -> None:
        await self._tasks.stop()
        with suppress(BusError):  # On failure, the next process releases our leases.
            await self._inboxes.close()
        await self._db.close()

    async def send(self, message: Outgoing) -> None:
        await self.announce((message,), None, None)

    async def receive(self, actor: str, lane: str, limit: int) -> list[Delivery]:
        return await self._inboxes.receive(actor, lane, limit)

    async def ack(self, delivery: Delivery) -> None:
        await self.announce((), None, delivery)

    async def postpone(self, delivery: Delivery, seconds: float) -> None:
        await self._db.write(self._inboxes.postpone, delivery, seconds)

    def drop(self, delivery: Delivery) -> None:
        self._inboxes.held.discard(delivery)

    def leased(self) -> list[Delivery]:
        return list(self._inboxes.held.copy())

    async def renew(self, deliveries: Sequence[Delivery]) -> None:
        if deliveries:
            await self._db.write(self._inboxes.extend, deliveries)

    async def reopen(self) -> Bus:
        """Another thread calls this, so it must not use this bus's connections."""
        self._db.check_file()
        ids_given, spare = self._db.ids_given, await SqliteBus.open(self._db.path, self._team)
        spare._db.ids_given = ids_given  # noqa: SLF001 - so that it refuses a restored store too
        return spare

    async def peek(self, actor: str, lane: str, limit: int) -> list[bytes]:
        sql = "SELECT data FROM inbox WHERE queue = ? ORDER BY id LIMIT ?"
        return [data for (data,) in self._db.query(sql, (self._inboxes.queue(actor, lane), limit))]

    async def queued(self, actor: str, lane: str, limit: int = 2**62) -> list[Record]:
        sql = "SELECT id, data FROM inbox WHERE queue = ? ORDER BY id LIMIT ?"
        queue = self._inboxes.queue(actor, lane)
        return [Record(*row) for row in self._db.query(sql, (queue, limit))]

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
        return await self.commit(subject, after, data)

    async def commit(
        self,
        subject: str,
        after: int | None,
        data: bytes,
        messages: Sequence[Outgoing] = (),
        status: Latest | None = None,
        ack: Delivery | None = None,
        cause: Delivery | None = None,
        more: Sequence[tuple[bytes, Delivery]] = (),
    ) -> int:
        early = list(map(self._inboxes.deliver_early, messages))

        def write() -> int:
            # Two statements: as one, SQLite would copy the row through a temporary table.
            execute, scoped = self._db.execute, self._scoped(subject)
            [(last,)] = execute("SELECT max(id) FROM logs WHERE subject = ?", (scoped,))
            lacks_cause = cause and cause.is_withdrawn
            for _, delivery in more:
                lacks_cause = lacks_cause or delivery.is_withdrawn
            if after not in (None, last or 0) or lacks_cause:
                self._inboxes.early.withdraw(filter(None, early))
                raise ConflictError(subject)
            sql = "INSERT INTO logs (subject, data) VALUES (?, ?)"
            position = execute(sql, (scoped, data)).lastrowid
            for record, delivery in more:
                position = execute(sql, (scoped, record)).lastrowid
                self._inboxes.delete(delivery)
            self._announce(messages, status, ack, early)
            return position or 0

        position = await self._db.write(write)
        self._watchers.wake(subject, status and f"status.{status.topic}")
        return position

    async def announce(
        self, messages: Sequence[Outgoing], status: Latest | None, ack: Delivery | None
    ) -> None:
        await self._db.write(self._announce, messages, status, ack, ())
        self._watchers.wake(status and f"status.{status.topic}")

    async def read(self, subject: str, after: int = 0, limit: int = 2**62) -> list[Record]:
        sql = "SELECT id, data FROM logs WHERE subject = ? AND id > ? ORDER BY id LIMIT ?"
        return [Record(*row) for row in self._db.query(sql, (self._scoped(subject), after, limit))]

    async def topics_with_log(self, prefix: str, suffix: str) -> list[str]:
        sql = "SELECT DISTINCT subject FROM logs WHERE subject GLOB ?"
        rows = self._db.query(sql, (self._scoped(f"{prefix}.*.{suffix}"),))
        return [subject.split(".")[-2] for (subject,) in rows]

    async def read_last(self, subject: str) -> Record | None:
        sql = "SELECT id, data FROM logs WHERE subject = ? ORDER BY id DESC LIMIT 1"
        return next((Record(*row) for row in self._db.query(sql, (self._scoped(subject),))), None)

    def follow(self, subject: str) -> AbstractAsyncContextManager[asyncio.Event]:
        return self._watchers.follow(subject)

    async def put_status(self, status: Latest) -> None:
        await self.announce((), status, None)

    async def get_status(self, topic: str) -> bytes | None:
        sql = "SELECT data FROM status WHERE team = ? AND topic = ?"
        return next((data for (data,) in self._db.query(sql, (self._team, topic))), None)

    async def list_status(
        self, labels: Sequence[str], limit: int, before: int | None = None, after: int = 0
    ) -> list[Record]:
        return self._statuses(labels, after, 2**62 if before is None else before, limit, "DESC")

    async def statuses_after(self, labels: Sequence[str], after: int, limit: int) -> list[Record]:
        return self._statuses(labels, after, 2**62, limit, "ASC")

    async def status_at(self, position: int) -> bytes | None:
        sql = "SELECT data FROM status WHERE id = ? AND team = ?"
        return next((data for (data,) in self._db.query(sql, (position, self._team))), None)

    async def put_blob(self, topic: str, name: str, data: bytes) -> None:
        key = (self._scoped(topic), name)
        if not self._db.query("SELECT 1 FROM blobs WHERE topic = ? AND name = ?", key):
            await self._execute("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?)", (*key, data))

    async def get_blob(self, topic: str, name: str) -> bytes | None:
        sql = "SELECT data FROM blobs WHERE topic = ? AND name = ?"
        return next((data for (data,) in self._db.query(sql, (self._scoped(topic), name))), None)

    async def erase(self, topic: str, subjects: Sequence[str]) -> None:
        await self.shred(Removal(topics=[topic], logs=subjects))

    async def shred(self, removal: Removal) -> None:
        await erasing.delete(self._db, self._team, removal)

    async def scrub(self) -> None:
        await erasing.rewrite(self._db)

    async def check_shredding(self) -> None:
        """Whoever can open the file may."""

    async def signal(self, subject: str, data: bytes, ttl_seconds: float) -> None:
        await self._execute(
            "INSERT OR REPLACE INTO signals (subject, expires, data) VALUES (?, ?, ?)",
            (self._scoped(subject), time.time() + ttl_seconds, data),
        )
        self._dispatch_signals()

    @asynccontextmanager
    async def listen(self, prefix: str, on_signal: Callable[[bytes], None]) -> AsyncIterator[None]:
        self._dispatch_signals()
        sql = "SELECT subject, data FROM signals WHERE expires > ? AND id <= ? ORDER BY id"
        for subject, data in self._db.query(sql, (time.time(), self._seen["signals"])):
            if subject.startswith(self._scoped(f"{prefix}.")):
                on_signal(data)
        with self._watchers.listen(self._scoped(prefix), on_signal):
            yield

    def _scoped(self, subject: str) -> str:
        return f"{self._team}.{subject}"

    def _wanted(self, actor: str, topic: str) -> bool:
        return self.focus is None or self.focus(actor, topic)

    async def _execute(self, sql: str, parameters: Sequence[object]) -> None:
        await self._db.write(self._db.execute, sql, parameters)

    def _announce(
        self,
        messages: Sequence[Outgoing],
        status: Latest | None,
        ack: Delivery | None,
        early: Sequence[Delivery | None],
    ) -> None:
        for message, delivered in zip_longest(messages, early):
            self._inboxes.insert(message, delivered)
        if status:
            self._put_status(status)
        if ack:
            self._inboxes.delete(ack)

    def _statuses(
        self, labels: Sequence[str], after: int, before: int, limit: int, order: str
    ) -> list[Record]:
        """Query each label alone, so that the index gives the order and nothing is sorted."""
        sql = "SELECT id, data FROM status WHERE team = ? AND label = ? AND id > ? AND id < ? "
        sql += f"ORDER BY id {order} LIMIT ?"
        found = [self._db.query(sql, (self._team, each, after, before, limit)) for each in labels]
        rows = sorted((row for rows in found for row in rows), reverse=order == "DESC")
        return [Record(*row) for row in rows[:limit]]

    def _put_status(self, status: Latest) -> None:
        execute = self._db.execute
        not_older = "SELECT 1 FROM status WHERE team = ? AND topic = ? AND version >= ?"
        if not execute(not_older, (self._team, status.topic, status.version)).fetchall():
            sql = "INSERT OR REPLACE INTO status (team, topic, version, label, data) "
            execute(sql + "VALUES (?, ?, ?, ?, ?)", (self._team, *status))

    def _last_id(self, table: str) -> int:
        return int(self._db.query(f"SELECT coalesce(max(id), 0) FROM {table}")[0][0])

    def _new_rows(self, table: str, columns: str) -> list[tuple[str, bytes]]:
        sql = f"SELECT id, {columns} FROM {table} WHERE id > ? ORDER BY id"
        rows = self._db.query(sql, (self._seen[table],))
        if rows:
            self._seen[table] = rows[-1][0]
        return [row[1:] for row in rows]

    def _dispatch_signals(self) -> None:
        for subject, data in self._new_rows("signals", "subject, data"):
            for on_signal in self._watchers.listeners(subject):
                on_signal(data)

    def _wake_followers(self) -> None:
        for table, subject in (("logs", "subject"), ("status", "team || '.status.' || topic")):
            if not self._watchers.followers:
                self._seen[table] = self._last_id(table)
                continue
            for changed, _ in self._new_rows(table, f"{subject}, NULL"):
                self._watchers.wake(changed.removeprefix(f"{self._team}."))

    async def _poll(self) -> None:
        """Poll for other processes' writes: often while there are some, seldom otherwise."""
        version, pause, polled = None, SLOWEST_POLL_SECONDS, 0.0
        while True:
            await asyncio.sleep(pause)
            try:
                last, version = version, await self._db.foreign_version()
                changed = version != last
                slowest = AWAITED_POLL_SECONDS if self._watchers.followers else SLOWEST_POLL_SECONDS
                pause = FASTEST_POLL_SECONDS if changed else min(pause * 1.5, slowest)
                if changed:
                    self._dispatch_signals()
                    self._wake_followers()
                if changed or time.monotonic() - polled > DUE_CHECK_SECONDS:
                    polled = time.monotonic()
                    await self._inboxes.poll()
            except BusError as failure:
                self._inboxes.fail(failure)

    async def _maintain(self) -> None:
        """Release the leases of dead processes, renew our own, and delete expired signals."""
        renewed = time.monotonic()
        while True:
            await asyncio.sleep(0.5)
            try:
                self._db.check_not_restored()
                await self._inboxes.release_dead_holders()
                await self._inboxes.repair_times()
                if time.monotonic() - renewed > LEASE_SECONDS / 4:
                    renewed = time.monotonic()
                    await self.renew(self.leased())
                    self._wake_followers()
                    expired = "FROM signals WHERE expires < ?"
                    if self._db.query(f"SELECT 1 {expired} LIMIT 1", (time.time(),)):
                        await self._execute(f"DELETE {expired}", (time.time(),))
            except BusError as failure:
                self._inboxes.fail(failure)
