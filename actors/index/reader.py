"""Answers from the index and its tail together."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress

import msgspec

from callboard.actors.index.pages import DamagedError, Node, Pages, Root
from callboard.actors.index.rows import (
    DAY,
    IDLE,
    Kind,
    Line,
    Query,
    Row,
    Unfinished,
    difference,
    replacing,
    row_of,
    tenant_hash,
    unfinished_as,
    unverified_row,
)
from callboard.actors.runtime.signed_bus import ALL, STATUS_PAGE, SignedBus
from callboard.bus.base import BusError, Record
from callboard.bus.concurrency import all_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER
from callboard.contracts.signing import read_envelope
from callboard.contracts.status import PURGED, PURGING, Status, labels_of

TASK_LABELS = (*labels_of(), PURGED, PURGING)
AT_ONCE = 32
_LISTED_AS: dict[str | None, tuple[Unfinished, ...]] = {
    "running": ("running", "asleep"),
    "waiting": ("waiting",),
}
Positioned = AsyncGenerator[tuple[int, Status | None]]
_statuses = msgspec.json.Decoder(Status)


class Index:
    def __init__(self, signed: SignedBus) -> None:
        self._signed, self._bus = signed, signed.bus
        self.pages = Pages(signed)
        self._tail_tenants: dict[str | None, str] = {}

    async def find(self, query: Query, before: int | None = None) -> Positioned:
        """Yield matching statuses and their positions, newest first, from below `before`.

        A position that was read in vain comes with None, so that a caller can bound its work.
        """
        async with aclosing(self._records(query, before)) as records:
            async for position, sealed in records:
                # Filter first, so as not to verify a status that is then skipped.
                if (claimed := _claimed(sealed)) and not query.matches(claimed):
                    yield position, None
                else:
                    status = await self._signed.open_unless_damaged(sealed)
                    yield position, status if status and query.matches(status) else None

    async def active(self, now: float) -> AsyncGenerator[Status]:
        """Yield each task that is at work, or is waiting or asleep and due by `now`, once.

        Unlike `find`, it follows a task that changes meanwhile.
        """
        try:
            root = await self.pages.root()
            positions = await self.pages.unfinished(root, "running") + await self._due(root, now)
        except DamagedError:
            root, positions = Root(), []
        labels, seen = [*labels_of("running"), *labels_of("waiting")], set()
        for records in (self._stored_at(positions), self._tail(labels, root.end)):
            async for _, sealed in records:
                status = await self._signed.open_status(sealed)
                is_active = unfinished_as(status) == "running" or status.has_work(now)
                if is_active and status.task not in seen:
                    seen.add(status.task)
                    yield status

    async def usage(self, kind: Kind, since: float = 0, step: int = DAY) -> list[Line]:
        """Return the lines of the tasks that last changed at or after `since`, to the second.

        Each line's time lies in the right period of `step` seconds, which must divide a day.
        """
        root, since = await self.pages.root(), int(since)
        while True:
            rows: list[Row] = []
            async for page in self._pages_after(TASK_LABELS, root.end):
                more, tenants = await self.rows(page)
                rows += more
                self._tail_tenants |= {tenant_hash(tenant): tenant for tenant in tenants}
            lines = difference(*replacing(rows, await self.earlier(root, rows)))
            # Once the root has moved past a task, its status may go and leave nothing in the tail.
            before, root = root, await self.pages.root()
            if root.end == before.end:
                break
        lines += await self._lines(root.nodes, kind, since, step)
        return [line for line in lines if line.kind == kind and line.time >= since]

    async def tenant(self, hashed: str) -> str | None:
        """Return the name of a tenant in `usage`'s lines, unless it has been erased."""
        return self._tail_tenants.get(hashed) or await self.pages.tenant(hashed)

    async def rows(self, records: Sequence[Record]) -> tuple[list[Row], set[str]]:
        """Return the statuses' rows, and the tenants of those that are not tombstones."""
        found: list[tuple[Row, str | None]] = []
        for first in range(0, len(records), AT_ONCE):  # Together, since some need their blobs.
            found += await all_of(*map(self._row, records[first : first + AT_ONCE]))
            await asyncio.sleep(0)  # Let the actors work.
        return [row for row, _ in found], {tenant for _, tenant in found if tenant}

    async def _row(self, record: Record) -> tuple[Row, str | None]:
        status = _claimed(record.data)
        try:
            if status is None:
                status = await self._signed.open_status(record.data)
            else:
                self._signed.signed_by(ROUTER, "status", record.data)
        except BusError:
            raise
        except CallboardError:
            return unverified_row(record.position, status), None
        return row_of(record.position, status), status.tenant

    async def earlier(self, root: Root, rows: Sequence[Row]) -> dict[str, Row]:
        """Return the latest row that the index has for each of these rows' tasks."""
        sought, found = {row.task: row.opened_at for row in rows if row.opened_at}, {}
        times = sorted(sought.values())

        async def may_hold_one(node: Node) -> bool:
            return any(_any_between(times, *span) for span in node.opened if span)

        async for leaf in self.leaves(root.nodes, may_hold_one):
            for row in reversed(await self.pages.rows(leaf.start) if sought else ()):
                if sought.pop(row.task, None) is not None:
                    found[row.task] = row
            times = sorted(sought.values())
        return found

    async def leaves(
        self, nodes: Sequence[Node], wanted: Callable[[Node], Awaitable[bool]]
    ) -> AsyncGenerator[Node]:
        """Yield the leaves that are wanted, as all their ancestors are, newest first."""
        for node in reversed(nodes):
            if not await wanted(node):
                continue
            if node.level == 0:
                yield node
                continue
            async for leaf in self.leaves(await self.pages.children(node), wanted):
                yield leaf

    async def _root_for_listing(self) -> Root:
        """A listing can do without a root that does not verify, as after the keys were lost."""
        with suppress(DamagedError):
            return await self.pages.root()
        return Root()

    async def _records(self, query: Query, before: int | None) -> AsyncGenerator[Record]:
        """Yield the statuses that may match, newest first."""
        scan = self._signed.sealed_statuses
        # NATS would read all of a long tail for a rare label, with no position to show for it.
        labels = labels_of(query.state) if self._bus.indexes_every_label else TASK_LABELS
        root = await self._root_for_listing()
        async for record in scan(labels, before=before, after=root.end):
            yield record
        below = min(root.end + 1, ALL if before is None else before)
        try:
            async for positions in self._candidates(root, query, below):
                async for record in self._stored_at(positions):
                    yield record
                    below = record.position
        except DamagedError:
            async for record in scan(labels, before=below):
                yield record

    async def _candidates(self, root: Root, query: Query, below: int) -> AsyncGenerator[list[int]]:
        coded_key, plain_key, is_first = query.key, query._replace(code=None).key, True
        # Most leaves have rows of tasks that were running then, and no longer are.
        lists = _LISTED_AS.get(query.state)
        only = await self.pages.unfinished(root, *lists) if lists else None

        def stands(first: int, last: int) -> bool:
            return first < below and (only is None or _any_between(only, first, last))

        async def may_hold_one(node: Node) -> bool:
            is_in_time = node.updated_at >= query.since and node.earliest <= query.until
            if not is_in_time or not stands(node.start + 1, node.end):
                return False
            key, pages = coded_key if node.has_codes else plain_key, node.pages["keys"]
            if not pages or key not in await self.pages.keys(node, key % pages):
                return False
            if is_first:
                return True
            # After a purge, whole nodes cite statuses that are gone. Asking costs NATS a search.
            first = await self._bus.statuses_after(TASK_LABELS, node.start, 1)
            return bool(first) and first[0].position <= node.end

        async for leaf in self.leaves(root.nodes, may_hold_one):
            is_first = False
            rows = filter(query.may_match, reversed(await self.pages.rows(leaf.start)))
            yield [row.position for row in rows if stands(row.position, row.position)]

    async def _due(self, root: Root, now: float) -> list[int]:
        """Return the positions of the idle tasks that are due."""
        if not any(_has_passed(node.due, now) for node in root.nodes):
            return []
        idle = await self.pages.unfinished(root, *IDLE)

        async def may_hold_one(node: Node) -> bool:
            return _has_passed(node.due, now) and _any_between(idle, node.start + 1, node.end)

        return [
            row.position
            async for leaf in self.leaves(root.nodes, may_hold_one)
            for row in await self.pages.rows(leaf.start)
            if _has_passed(row.due, now) and _any_between(idle, row.position, row.position)
        ]

    async def _stored_at(self, positions: Sequence[int]) -> AsyncGenerator[Record]:
        """Yield the statuses that are still at these positions."""
        for first in range(0, len(positions), AT_ONCE):
            some = positions[first : first + AT_ONCE]
            found = await all_of(*map(self._bus.status_at, some))
            for position, sealed in zip(some, found, strict=True):
                if sealed:
                    yield Record(position, sealed)

    async def _tail(self, labels: Sequence[str], after: int) -> AsyncGenerator[Record]:
        async for page in self._pages_after(labels, after):
            for record in page:
                yield record

    async def _pages_after(self, labels: Sequence[str], after: int) -> AsyncGenerator[list[Record]]:
        """Read to the end, and then once more for the statuses that moved there meanwhile."""
        ends_reached = 0
        while ends_reached < 2:
            if page := await self._bus.statuses_after(labels, after, STATUS_PAGE):
                yield page
                after = page[-1].position
            ends_reached += len(page) < STATUS_PAGE
            await asyncio.sleep(0)  # Checking signatures must not hold up the process's other work.

    async def _lines(self, nodes: Sequence[Node], kind: Kind, since: int, step: int) -> list[Line]:
        async def lines_of(node: Node) -> list[Line]:
            if node.period is None or node.period[1] < since:
                return []
            first, last = node.period
            splits_at_since = first >= since or since % node.step == 0
            is_fine_enough = step % node.step == 0 or first // step == last // step
            if node.level == 0 or (splits_at_since and is_fine_enough):
                return await self.pages.lines(node, kind)
            return await self._lines(await self.pages.children(node), kind, since, step)

        return [line for lines in await all_of(*map(lines_of, nodes)) for line in lines]


def _claimed(sealed: bytes) -> Status | None:
    """Decode a status without its signature or blobs. None if it cannot be read without those."""
    with suppress(CallboardError, msgspec.MsgspecError, ValueError, RecursionError):
        return _statuses.decode(read_envelope(sealed).payload)
    return None


def _any_between(ordered: Sequence[float], first: float, last: float) -> bool:
    index = bisect_left(ordered, first)
    return index < len(ordered) and ordered[index] <= last


def _has_passed(time: float | None, now: float) -> bool:
    return time is not None and time <= now
