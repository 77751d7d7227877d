"""Leased queues in a table. A row can be claimed once its `due` time has passed."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from callboard.bus.base import BusError, Delivery, Outgoing
from callboard.bus.sqlite.database import Database
from callboard.bus.sqlite.holders import Holder

LEASE_SECONDS = 30.0
"""Long, because it only has to catch a process that is stuck: a dead one is noticed at once."""


@dataclass(eq=False)
class _Pull:
    actor: str
    lane: str
    limit: int = 0
    waiter: asyncio.Future[None] | None = None
    claiming: list[Delivery] = field(default_factory=list)
    """Leased in the transaction that is under way."""
    claimed: list[Delivery] = field(default_factory=list)
    drained: bool = False
    """Nothing is known to be ready in its queue. What others add there, `look` finds."""

    @property
    def room(self) -> int:
        return self.limit - len(self.claiming) if self.waiter and not self.waiter.done() else 0


class Inboxes:
    def __init__(self, database: Database, team: str, wanted: Callable[[str, str], bool]) -> None:
        self._db = database
        self._team = team
        self._holder = Holder(database.path)
        self._pulls: dict[str, _Pull] = {}
        self._stirred: set[str] = set()
        self._claiming: set[_Pull] = set()
        self.held: set[Delivery] = set()
        self._wanted = wanted
        database.before_commit, database.after_transaction = self._claim, self._hand_over
        for connection in (database.reader, database.writer):
            connection.create_function("wanted", 2, wanted)

    def queue(self, actor: str, lane: str) -> str:
        return f"{self._team}.{actor}.{lane}"

    async def receive(self, actor: str, lane: str, limit: int) -> list[Delivery]:
        queue = self.queue(actor, lane)
        pull = self._pulls.get(queue) or self._pulls.setdefault(queue, _Pull(actor, lane))
        if not pull.claimed:
            pull.limit, pull.waiter = limit, asyncio.get_running_loop().create_future()
            try:
                if not pull.drained:
                    self._stirred.add(queue)
                    if self._has_ready(queue, actor):
                        await self._db.write(lambda: None)
                await pull.waiter
            finally:
                pull.waiter = None
        taken, pull.claimed = pull.claimed[:limit], pull.claimed[limit:]
        return taken

    def insert(self, message: Outgoing) -> None:
        """With a receiver waiting and nothing ahead of it, the row is leased as it is written."""
        actor, lane, _, topic, data = message
        pull = self._pulls.get(queue := self.queue(actor, lane))
        sql = "INSERT INTO inbox (queue, topic, data, due, count, holder) VALUES (?, ?, ?, ?, ?, ?)"
        if pull and pull.drained and pull.room > 0 and self._wanted(actor, topic):
            lease = (time.time() + LEASE_SECONDS, 1, self._holder.name)
            row = self._db.writer.execute(sql, (queue, topic, data, *lease)).lastrowid
            pull.claiming.append(Delivery(actor, lane, row or 0, 1, data))
            self._claiming.add(pull)
        else:
            self._db.writer.execute(sql, (queue, topic, data, 0, 0, None))
            self._stir([queue])

    def delete(self, delivery: Delivery) -> None:
        self._db.writer.execute("DELETE FROM inbox WHERE id = ?", (delivery.sequence,))
        self.held.discard(delivery)

    def postpone(self, delivery: Delivery, seconds: float) -> None:
        self._db.writer.execute(
            "UPDATE inbox SET due = ?, holder = NULL WHERE id = ? AND count = ?",
            (time.time() + seconds, delivery.sequence, delivery.count),
        )
        self.held.discard(delivery)

    async def look(self) -> None:
        """Claims what this process was not told of: others' sends, and rows that have come due."""
        self._stir([queue for queue, pull in self._pulls.items() if not pull.waiter])
        ready = [q for q, p in self._pulls.items() if p.waiter and self._has_ready(q, p.actor)]
        if ready:
            await self._db.write(partial(self._stir, ready))

    async def renew(self) -> None:
        def extend() -> None:
            due = time.time() + LEASE_SECONDS
            self._db.writer.executemany(
                "UPDATE inbox SET due = ? WHERE id = ? AND count = ?",
                [(due, delivery.sequence, delivery.count) for delivery in self.held],
            )

        if self.held:
            await self._db.write(extend)

    async def free_the_dead(self) -> None:
        for name in self._holder.dead_peers():
            await self._free(name)

    async def free_strangers(self) -> None:
        """A store that was copied or restored names holders that were never here."""
        for (name,) in self._db.query("SELECT DISTINCT holder FROM inbox WHERE holder IS NOT NULL"):
            if not self._holder.is_known(name):
                await self._free(name)

    async def close(self) -> None:
        self._pulls.clear()
        try:
            await self._free(self._holder.name)
        finally:
            self._holder.close()

    async def _free(self, holder: str) -> None:
        if self._db.query("SELECT 1 FROM inbox WHERE holder = ? LIMIT 1", (holder,)):
            sql = "UPDATE inbox SET due = 0, holder = NULL WHERE holder = ?"
            await self._db.write(lambda: self._db.writer.execute(sql, (holder,)).rowcount)
        self._holder.forget(holder)

    def _has_ready(self, queue: str, actor: str) -> bool:
        sql = "SELECT 1 FROM inbox WHERE queue = ? AND due <= ? AND wanted(?, topic) LIMIT 1"
        return bool(self._db.query(sql, (queue, time.time(), actor)))

    def _stir(self, queues: list[str]) -> None:
        self._stirred.update(queues)
        for pull in filter(None, map(self._pulls.get, queues)):
            pull.drained = False

    def _claim(self) -> None:
        """Leases rows to waiting receivers in the transaction that wrote them, saving an fsync."""
        now = time.time()
        for queue in self._stirred:
            if (pull := self._pulls.get(queue)) and (room := pull.room) > 0:
                rows = self._db.writer.execute(
                    "SELECT id, count + 1, data FROM inbox "
                    "WHERE queue = ? AND due <= ? AND wanted(?, topic) ORDER BY due, id LIMIT ?",
                    (queue, now, pull.actor, room),
                ).fetchall()
                self._db.writer.executemany(
                    "UPDATE inbox SET due = ?, holder = ?, count = ? WHERE id = ?",
                    [(now + LEASE_SECONDS, self._holder.name, row[1], row[0]) for row in rows],
                )
                pull.claiming += [Delivery(pull.actor, pull.lane, *row) for row in rows]
                pull.drained = len(rows) < room
                self._claiming.add(pull)
        self._stirred.clear()

    def _hand_over(self, failure: BusError | None) -> None:
        for pull in self._claiming:
            deliveries, pull.claiming = pull.claiming, []
            if failure:
                pull.drained = False
            elif deliveries:
                self.held.update(deliveries)
                pull.claimed += deliveries
                if pull.waiter and not pull.waiter.done():
                    pull.waiter.set_result(None)
        self._claiming.clear()

    def fail(self, failure: BusError) -> None:
        """Receivers would otherwise wait for ever on a store that has stopped working."""
        for pull in self._pulls.values():
            if pull.waiter and not pull.waiter.done():
                pull.waiter.set_exception(failure)
