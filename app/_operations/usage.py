"""What tasks have used. All of a task's usage counts at the time of its latest change."""

import logging
from collections import defaultdict
from datetime import UTC, datetime
from typing import Literal, get_args

import msgspec

from callboard import _words as words
from callboard._tasks.listing import time_since
from callboard._tasks.service import TaskService
from callboard.actors.index.reader import AT_ONCE, Index
from callboard.actors.index.rows import DAY, Counts, Kind, Line, tenant_hash
from callboard.bus.concurrency import all_of
from callboard.contracts.base import Frozen
from callboard.contracts.errors import CallboardError
from callboard.contracts.usage import NANO, Usage

Grouping = Literal["tenant", "flow", "agent", "model", "day"]
log = logging.getLogger("callboard.team")


class UsageTotal(Frozen, frozen=True, omit_defaults=False):
    """What the tasks of one tenant, flow, agent, model or day have used."""

    key: str | None
    """None for the tasks that have no such key, and for all tasks together."""
    tasks: int
    usage: Usage


class Period(msgspec.Struct):
    start: float
    tasks: int
    failed: int
    tokens: int
    usd: float
    unpriced: int
    """Tasks that used a model with no known price. They add nothing to `usd`."""
    unreported_calls: int


async def usage_by(
    tasks: TaskService, by: Grouping | None, since: float | str | None
) -> list[UsageTotal]:
    """Return a total for each key, in the keys' order."""
    if by not in (None, *get_args(Grouping)):
        message = f"Usage is by tenant, flow, agent, model or day, not by {by!r:.70}."
        raise CallboardError("bad_request", message)
    index, sums = Index(tasks.connection.signed), defaultdict[str | None, Counts](Counts)
    kind: Kind = "agent" if by == "agent" else "model" if by == "model" else "task"
    for line in await _lines(tasks, index, kind, time_since(since, tasks.now()), DAY):
        key = _key_of(line, by)
        sums[key] = sums[key].plus(line.counts)
    counted = {key: counts for key, counts in sums.items() if counts.tasks}
    hashes = [key for key in counted if key and by == "tenant"]
    names = await _tenant_names(tasks, index, hashes)
    totals = [UsageTotal(names.get(k, k), each.tasks, each.usage) for k, each in counted.items()]
    return sorted(totals, key=lambda total: (total.key is None, total.key or ""))


async def usage_over_time(tasks: TaskService, seconds: int, count: int) -> list[Period]:
    """Return the last `count` periods. `seconds` must divide a day."""
    # Periods start on round times, so that a refresh does not move them.
    first, sums = (tasks.now() // seconds - count + 1) * seconds, [Counts()] * count
    for line in await _lines(tasks, Index(tasks.connection.signed), "task", first, seconds):
        # Another machine's clock may be ahead of this one's.
        number = min(int((line.time - first) // seconds), count - 1)
        sums[number] = sums[number].plus(line.counts)
    return [_period(first + number * seconds, counts) for number, counts in enumerate(sums)]


async def _lines(
    tasks: TaskService, index: Index, kind: Kind, since: float, step: int
) -> list[Line]:
    tasks.access.require_if_remote("see_usage")
    lines = await index.usage(kind, since, step)
    if own := tenant_hash(tasks.access.tenant):
        return [line for line in lines if line.tenant == own]
    if unverified := sum(line.counts.unverified for line in lines):
        left_out = words.count(unverified, "task")
        log.warning(
            "Usage leaves out %s whose status is damaged. See `callboard verify`.", left_out
        )
    return [line for line in lines if not line.counts.unverified]


def _key_of(line: Line, by: Grouping | None) -> str | None:
    if by == "day":
        return datetime.fromtimestamp(line.time, UTC).date().isoformat()
    return line.tenant if by == "tenant" else line.name if by else None


async def _tenant_names(
    tasks: TaskService, index: Index, hashes: list[str]
) -> dict[str | None, str]:
    """Name each hash. The roster still knows an erased tenant that has an identity."""
    roster, names = tasks.roster, dict[str | None, str]()
    bound = {tenant_hash(tenant): tenant for tenant in map(roster.tenant, roster.identities)}
    for first in range(0, len(hashes), AT_ONCE):
        some = hashes[first : first + AT_ONCE]
        for hashed, name in zip(some, await all_of(*map(index.tenant, some)), strict=True):
            names[hashed] = name or bound.get(hashed) or f"erased/{hashed}"
    return names


def _period(start: float, counts: Counts) -> Period:
    tokens, usd = counts.input_tokens + counts.output_tokens, counts.nano_usd / NANO
    return Period(
        start, counts.tasks, counts.failed, tokens, usd, counts.unpriced, counts.unreported_calls
    )
