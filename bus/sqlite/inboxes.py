"""Leased queues in a table. A row can be claimed once its `due` time has passed."""

import asyncio
import fcntl
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from callboard.bus.base import BusError, Delivery, Outgoing
from callboard.bus.sqlite.database import Database
from callboard.bus.sqlite.early import EarlyDeliveries

LEASE_SECONDS = 30.0
"""Long, because it only has to catch a process that is stuck: a dead one is noticed at once."""
JUMP_SECONDS = 2.0
LENIENCE_SECONDS = 10.0
_READY = "queue = ? AND due <= ? AND (? OR holder IS NULL) AND wanted(?, topic)"
NEAR_SECONDS = 600.0
"""A row that is due later than this holds no lease, and is not worth bringing forward."""
_NEAR = """queue IN (
    WITH RECURSIVE queues (name) AS (
        SELECT min(queue) FROM inbox UNION ALL
        SELECT (SELECT min(queue) FROM inbox WHERE queue > name) FROM queues WHERE name NOT NULL)
    SELECT name FROM queues) AND due > 0 AND due <= ?"""
"""Leased and postponed rows up to a time. It names the queues so that the index skips sleepers."""


class _Holder:
    """A lock file that shows this process to be alive. The OS releases it if the process dies."""

    def __init__(self, database: Path) -> None:
        self.name = secrets.token_hex(8)
        self._folder = Path(f"{database}-holders")
        self._folder.mkdir(exist_ok=True)
        # Lock before renaming, or another process could find it unlocked and think us dead.
        draft = self._folder / f"{self.name}.new"
        self._file = draft.open("w")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        draft.rename(self._folder / f"{self.name}.lock")

    def dead_peers(self) -> list[str]:
        dead = []
        for path in self._folder.glob("*.lock"):
            try:
                with path.open() as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except (BlockingIOError, FileNotFoundError):
                continue
            dead.append(path.stem)
        return dead

    def is_known(self, name: str) -> bool:
        return (self._folder / f"{name}.lock").exists()

    def forget(self, name: str) -> None:
        (self._folder / f"{name}.lock").unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()


@dataclass(eq=False)
class _Pull:
    """The receiver of one queue in this process."""

    actor: str
    lane: str
    limit: int = 0
    waiter: asyncio.Future[None] | None = None
    claiming: list[Delivery] = field(default_factory=list)
    """Leased in the transaction that is under way."""
    claimed: list[Delivery] = field(default_factory=list)
    drained: bool = False
    """No row is known to be ready. `poll` finds those that other processes add."""

    @property
    def room(self) -> int:
        is_waiting = self.waiter and not self.waiter.cancelled()
        return self.limit - len(self.claiming) - len(self.claimed) if is_waiting else 0

    def give(self, deliveries: list[Delivery]) -> None:
        self.claimed += deliveries
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)


class Inboxes:
    def __init__(self, database: Database, team: str, wanted: Callable[[str, str], bool]) -> None:
        self._db = database
        self._team = team
        self._holder = _Holder(database.path)
        self._pulls: dict[str, _Pull] = {}
        self._changed: set[str] = set()
        self._claiming: set[_Pull] = set()
        self.held: set[Delivery] = set()
        self.early = EarlyDeliveries(database.execute)
        self._wanted = wanted
        self._clock_offset = time.time() - time.monotonic()
        self._disturbed, self._seconds_back = False, 0.0
        self._lenient_until = 0.0
        database.before_commit, database.after_transaction = self._claim, self._deliver_claimed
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
                    self._changed.add(queue)
                    if self._has_ready(queue, actor):
                        await self._db.write(lambda: None)
                await pull.waiter
            finally:
                pull.waiter = None
        taken, pull.claimed = pull.claimed[:limit], pull.claimed[limit:]
        return taken

    def deliver_early(self, message: Outgoing) -> Delivery | None:
        """The caller's write must `insert` or withdraw the delivery that this returns."""
        pull = self._idle_receiver(message) if message.may_be_early else None
        if not (pull and (delivery := self.early.make(message))):
            return None
        pull.give([delivery])
        self._db.wait_for_receiver()
        return delivery

    def insert(self, message: Outgoing, early: Delivery | None) -> None:
        """Add the message. If a receiver waits on an empty queue, lease it in the same write."""
        actor, lane, _, topic, data, _ = message
        queue = self.queue(actor, lane)
        sql = (
            "INSERT INTO inbox (id, queue, topic, data, due, count, holder) VALUES (?,?,?,?,?,?,?)"
        )
        lease = (time.time() + LEASE_SECONDS, 1, self._holder.name)
        if early and not early.is_withdrawn:
            self._db.execute(sql, (early.sequence, queue, topic, data, *lease))
            self.early.note_written(early)
            self.held.add(early)
        elif pull := self._idle_receiver(message):
            row = self._db.execute(sql, (None, queue, topic, data, *lease)).lastrowid
            pull.claiming.append(Delivery(actor, lane, row or 0, 1, data))
            self._claiming.add(pull)
        else:
            self._db.execute(sql, (None, queue, topic, data, 0, 0, None))
            self._mark_changed([queue])

    def _idle_receiver(self, message: Outgoing) -> _Pull | None:
        pull = self._pulls.get(self.queue(message.actor, message.lane))
        is_idle = pull and pull.drained and pull.room > 0
        return pull if is_idle and self._wanted(message.actor, message.topic) else None

    def delete(self, delivery: Delivery) -> None:
        self._db.execute("DELETE FROM inbox WHERE id = ?", (delivery.sequence,))
        self.held.discard(delivery)

    def postpone(self, delivery: Delivery, seconds: float) -> None:
        self._db.execute(
            "UPDATE inbox SET due = ?, holder = NULL WHERE id = ? AND count = ?",
            (time.time() + seconds, delivery.sequence, delivery.count),
        )
        self.held.discard(delivery)

    async def poll(self) -> None:
        """Claim the rows that other processes have sent, and those that have become due."""
        self._mark_changed([queue for queue, pull in self._pulls.items() if not pull.waiter])
        ready = [q for q, p in self._pulls.items() if p.waiter and self._has_ready(q, p.actor)]
        if ready:
            await self._db.write(self._mark_changed, ready)

    def extend(self, deliveries: Iterable[Delivery]) -> None:
        due = time.time() + LEASE_SECONDS
        self._db.writer.executemany(
            "UPDATE inbox SET due = ? WHERE id = ? AND count = ? AND holder IS NOT NULL",
            [(due, delivery.sequence, delivery.count) for delivery in deliveries],
        )

    async def repair_times(self) -> None:
        """After a disturbance, renew our leases, and bring forward what the clock left behind."""

        def repair(seconds_back: float) -> None:
            self.extend(self.held)
            if seconds_back:
                # Every process does this, so it cannot be a shift. An early delivery does no harm.
                sql = "UPDATE inbox SET due = iif(holder IS NULL, 0, min(due, ?)) WHERE "
                near = (now := time.time()) + seconds_back + NEAR_SECONDS
                self._db.execute(sql + _NEAR, (now + LEASE_SECONDS, near))

        self._leases_count()
        if self._disturbed:
            seconds_back, self._disturbed, self._seconds_back = self._seconds_back, False, 0.0
            await self._db.write(repair, seconds_back)

    def _leases_count(self) -> bool:
        """Whether a lapsed lease shows its holder to be stuck.

        It does not just after the clock has jumped, or a long write has kept everyone from
        renewing. All processes share the clock and the file, so each notices for itself.
        """
        now, before = time.monotonic(), self._clock_offset
        self._clock_offset = time.time() - now
        jump, waited = self._clock_offset - before, self._db.waited_seconds
        if abs(jump) > JUMP_SECONDS or waited > LEASE_SECONDS / 2:
            self._seconds_back += -jump if jump < -JUMP_SECONDS else 0
            self._disturbed, self._db.waited_seconds = True, 0
            self._lenient_until = now + LENIENCE_SECONDS
        return now > self._lenient_until

    async def release_dead_holders(self) -> None:
        for name in self._holder.dead_peers():
            await self._release(name, inf)  # The clock may have gone back since it died.

    async def release_unknown_holders(self) -> None:
        """Release leases whose holder has no lock file, as in a copied or restored store."""
        sql = f"SELECT DISTINCT holder FROM inbox WHERE {_NEAR} AND holder IS NOT NULL"
        for (name,) in self._db.query(sql, (time.time() + NEAR_SECONDS,)):
            if not self._holder.is_known(name):
                await self._release(name, inf)

    async def close(self) -> None:
        self._pulls.clear()
        try:
            if self.early.unsynced:  # They must be in the table, to be released.
                await self._db.write(lambda: None)
            self._leases_count()  # Notices a jump of the clock.
            await self._release(self._holder.name, time.time() + self._seconds_back + NEAR_SECONDS)
        finally:
            self._holder.close()

    async def _release(self, holder: str, until: float) -> None:
        leased, parameters = f"{_NEAR} AND holder = ?", (until, holder)
        if self._db.query(f"SELECT 1 FROM inbox WHERE {leased} LIMIT 1", parameters):
            sql = f"UPDATE inbox SET due = 0, holder = NULL WHERE {leased}"
            await self._db.write(self._db.execute, sql, parameters)
        self._holder.forget(holder)

    def _has_ready(self, queue: str, actor: str) -> bool:
        sql = f"SELECT 1 FROM inbox WHERE {_READY} LIMIT 1"
        return bool(self._db.query(sql, (queue, time.time(), self._leases_count(), actor)))

    def _mark_changed(self, queues: list[str]) -> None:
        self._changed.update(queues)
        for pull in filter(None, map(self._pulls.get, queues)):
            pull.drained = False

    def _claim(self) -> None:
        """Lease rows to waiting receivers in the transaction that wrote them, saving an fsync."""
        now = time.time()
        for queue in self._changed:
            if (pull := self._pulls.get(queue)) and (room := pull.room) > 0:
                rows = self._db.execute(
                    f"SELECT id, count + 1, data FROM inbox WHERE {_READY} "
                    "ORDER BY due, id LIMIT ?",
                    (queue, now, self._leases_count(), pull.actor, room),
                ).fetchall()
                self._db.writer.executemany(
                    "UPDATE inbox SET due = ?, holder = ?, count = ? WHERE id = ?",
                    [(now + LEASE_SECONDS, self._holder.name, row[1], row[0]) for row in rows],
                )
                pull.claiming += [Delivery(pull.actor, pull.lane, *row) for row in rows]
                pull.drained = len(rows) < room
                self._claiming.add(pull)
        self._changed.clear()
        self.early.reserve_ids()

    def _deliver_claimed(self, failure: BusError | None) -> None:
        if failure:
            self.held -= self.early.unsynced
        self.early.end_transaction(has_failed=failure is not None)
        for pull in self._claiming:
            deliveries, pull.claiming = pull.claiming, []
            if failure:
                pull.drained = False
            elif deliveries:
                self.held.update(deliveries)
                pull.give(deliveries)
        self._claiming.clear()

    def fail(self, failure: BusError) -> None:
        """Raise the failure in every waiting receiver, which would otherwise wait for ever."""
        for pull in self._pulls.values():
            if pull.waiter and not pull.waiter.done():
                pull.waiter.set_exception(failure)
