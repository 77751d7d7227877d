"""Extends the index. It needs the router's key."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from math import ceil
from typing import TypeVar

from msgspec.structs import replace

from callboard.actors.index.pages import Node, Pages, Root, rows_page
from callboard.actors.index.reader import AT_ONCE, TASK_LABELS, Index
from callboard.actors.index.rows import (
    DAY,
    HOUR,
    KINDS,
    UNFINISHED,
    Line,
    Row,
    difference,
    keys_of,
    replacing,
    summed,
)
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.concurrency import all_of
from callboard.contracts.errors import CallboardError

Time = TypeVar("Time", int, float)
LEAF_ROWS = 256
LONGEST_TAIL = 128
"""In positions. A shorter tail is left to the readers, so that leaves are not tiny."""
CHILDREN = 8
KEYS_PER_PAGE = 1000
LINES_PER_PAGE = 500
MOST_HOURS = 72
"""A parent with lines in more hours than this sums them by the day."""
POLL_SECONDS = 1.0
RETRY_SECONDS = 60.0
log = logging.getLogger("callboard.runtime")


async def keep_usage(signed: SignedBus) -> None:
    """Put the usage of every stored task and tombstone in the index, where it outlasts them."""
    builder = Builder(signed)
    await builder.catch_up()
    await builder.trim()


async def forget_tenant(signed: SignedBus, tenant: str) -> None:
    """Erase the name of a tenant whose tasks have been purged. Its usage stays, under a hash."""
    await keep_usage(signed)  # Or a builder that is behind could store the name again.
    await Pages(signed).erase_tenant(tenant)


async def keep_indexing(signed: SignedBus) -> None:
    """Keep the tail short, for as long as a router runs here."""
    builder = Builder(signed)
    while True:
        try:
            if await builder.catch_up(LONGEST_TAIL):
                await builder.trim()
        except CallboardError as error:
            log.warning("The index of tasks is behind, so listings are slower. %s", error.message)
            await asyncio.sleep(RETRY_SECONDS)
        await asyncio.sleep(POLL_SECONDS)


class Builder:
    def __init__(self, signed: SignedBus) -> None:
        self._bus, self._index = signed.bus, Index(signed)
        self._pages, self._end = self._index.pages, 0

    async def catch_up(self, tail: int = 0) -> bool:
        """Index what is stored now, unless that takes under `tail` positions. Say if it did."""
        if not await self._has_status_after(self._end + tail):
            return False
        root = await self._pages.root()
        self._end = root.end
        if not await self._has_status_after(root.end + tail):
            return False
        while True:
            was_full, root = await self._add_leaf(root), await self._pages.root()
            if not was_full:
                break
        self._end = root.end
        return True

    async def trim(self) -> None:
        """Empty the rows and keys of the nodes below the oldest status. Their lines stay."""
        pages, oldest = self._pages, await self._bus.statuses_after(TASK_LABELS, 0, 1)
        root, done = await pages.root(), await pages.get("trimmed", int) or 0
        dead = await self._between(root.nodes, done, oldest[0].position if oldest else root.end + 1)
        if not dead:
            return
        # The statuses that replaced those rows need them, until they are indexed themselves.
        await self.catch_up()
        for node in dead:
            names = [node.page("keys", number) for number in range(node.pages["keys"])]
            names += [rows_page(node.start)] if node.level == 0 else []
            await all_of(*(pages.put(name, [], version=2) for name in names))
        end = max(node.end for node in dead)
        await pages.put("trimmed", end, version=end)

    async def _has_status_after(self, position: int) -> bool:
        return bool(await self._bus.statuses_after(TASK_LABELS, position, 1))

    async def _between(self, nodes: Sequence[Node], above: int, below: int) -> list[Node]:
        """Return the nodes, of every level, that end between these positions."""
        found = []
        for node in nodes:
            if node.end > above and node.start < below:
                found += [node] if node.end < below else []
                if node.level:
                    found += await self._between(await self._pages.children(node), above, below)
        return found

    async def _add_leaf(self, root: Root) -> bool:
        """Index the next statuses. Return False once all that were stored at the call are in."""
        index, pages = self._index, self._pages
        records = await self._bus.statuses_after(TASK_LABELS, root.end, LEAF_ROWS)
        ours, tenants = await index.rows(records)
        if (await pages.root()).end != root.end:
            return True  # Another builder came first, and a tenant here may since be erased.
        if not ours:
            return False
        await all_of(*map(pages.put_tenant, tenants))
        rows, replaced = replacing(ours, await index.earlier(root, ours))
        await pages.put(rows_page(root.end), rows)
        if (stored := await pages.rows(root.end)) != rows:  # Another builder's came first.
            rows, replaced = replacing(stored, await index.earlier(root, stored))
        # If rows that were read here had been trimmed, the root has moved on.
        if (await pages.root()).end != root.end:
            return True
        nodes = [*root.nodes, await self._leaf(root.end, rows, replaced)]
        while len(nodes) >= CHILDREN and nodes[-CHILDREN].level == nodes[-1].level:
            nodes[-CHILDREN:] = [await self._parent(nodes[-CHILDREN:])]
        await self._update_unfinished(root, rows, replaced)
        await pages.put("root", Root(tuple(nodes), UNFINISHED), nodes[-1].end)
        return len(ours) == LEAF_ROWS or nodes[-1].end < ours[-1].position

    async def _update_unfinished(self, root: Root, rows: list[Row], replaced: list[Row]) -> None:
        for state in UNFINISHED:
            new, gone = (
                {r.position for r in rs if r.unfinished == state} for rs in (rows, replaced)
            )
            if new != gone or not root.nodes or state not in root.lists:
                standing = {*await self._pages.unfinished(root, state), *new} - gone
                await self._pages.put_unfinished(state, standing, rows[-1].position)

    async def _leaf(self, start: int, rows: list[Row], replaced: list[Row]) -> Node:
        lines, dated = difference(rows, replaced), [row for row in rows if row.opened_at]
        tasks = _span([row.opened_at for row in dated if row.fields])
        tombstones = _span([row.opened_at for row in dated if not row.fields])
        node = Node(
            level=0,
            start=start,
            end=rows[-1].position,
            opened=(tasks, tombstones),
            updated_at=max(row.updated_at for row in rows),
            due=_earliest(row.due for row in rows),
            period=_span([line.time for line in lines]),
            pages={},
            earliest=min(
                (row.updated_at for row in rows if row.fields), default=rows[0].updated_at
            ),
            has_codes=all(row.error is not None for row in rows),
        )
        return await self._stored(node, keys_of(rows), lines)

    async def _parent(self, children: list[Node]) -> Node:
        pages, first, last = self._pages, children[0], children[-1]
        tasks, tombstones = (
            _span([time for child in children for time in child.opened[n] or ()]) for n in (0, 1)
        )
        period = _span([time for child in children for time in child.period or ()])
        node = Node(
            level=first.level + 1,
            start=first.start,
            end=last.end,
            opened=(tasks, tombstones),
            updated_at=max(child.updated_at for child in children),
            due=_earliest(child.due for child in children),
            period=period,
            pages={},
            earliest=min(child.earliest for child in children),
            has_codes=all(child.has_codes for child in children),
        )
        keys, lines = set[int](), list[Line]()
        step = max((child.step for child in children if child.level), default=HOUR)
        for child in children:
            keys.update(*await all_of(*(pages.keys(child, n) for n in range(child.pages["keys"]))))
            for some in await all_of(*(pages.lines(child, kind) for kind in KINDS)):
                lines += some
            if len({line.time // HOUR for line in lines}) > MOST_HOURS:
                step = DAY
            lines = summed(lines, step, period[0] if period else 0)
        await pages.put(node.page("children"), children)
        return await self._stored(replace(node, step=step), keys, lines)

    async def _stored(self, node: Node, keys: set[int], lines: list[Line]) -> Node:
        """Store the node's keys and lines, and return it with their numbers of pages."""
        hashed: list[list[int]] = [[] for _ in range(ceil(len(keys) / KEYS_PER_PAGE))]
        for key in sorted(keys):
            hashed[key % len(hashed)].append(key)
        parts: dict[str, Sequence[object]] = {"keys": hashed}
        for kind in KINDS:
            own = [line for line in lines if line.kind == kind]
            parts[kind] = [own[n : n + LINES_PER_PAGE] for n in range(0, len(own), LINES_PER_PAGE)]
        named = [(node.page(p, n), page) for p in parts for n, page in enumerate(parts[p])]
        for first in range(0, len(named), AT_ONCE):
            await all_of(*(self._pages.put(*each) for each in named[first : first + AT_ONCE]))
        return replace(node, pages={part: len(each) for part, each in parts.items()})


def _span(times: list[Time]) -> tuple[Time, Time] | None:
    return (min(times), max(times)) if times else None


def _earliest(times: Iterable[float | None]) -> float | None:
    return min((time for time in times if time is not None), default=None)
