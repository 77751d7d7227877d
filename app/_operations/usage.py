"""What tasks have used. All of a task's usage counts at the time of its latest change."""

import logging
from collections import defaultdict
from datetime import UTC, datetime
from typing import Literal, get_args

from callboard import _words as words
from callboard._tasks.listing import time_since
from callboard._tasks.service import TaskService
from callboard.actors.index.reader import AT_ONCE, Index
from callboard.actors.index.rows import DAY, Kind, Line, tenant_hash, total_of
from callboard.bus.concurrency import all_of
from callboard.contracts.base import Frozen
from callboard.contracts.errors import CallboardError
from callboard.contracts.usage import Usage

Grouping = Literal["tenant", "flow", "agent", "model", "day"]
ERASED = "erased/"
"""With its hash, the key of a tenant whose name has been erased."""
log = logging.getLogger("callboard.team")


class UsageTotal(Frozen, frozen=True, omit_defaults=False):
    """What the tasks of one tenant, flow, agent, model or day have used."""

    key: str | None
    """None for the tasks that have no such key, and for all tasks together."""
    tasks: int
    usage: Usage


async def usage_by(
    tasks: TaskService, by: Grouping | None, since: float | str | None
) -> list[UsageTotal]:
    """Return a total for each key, in the keys' order."""
    if by not in (None, *get_args(Grouping)):
        message = f"Usage is by tenant, flow, agent, model or day, not by {by!r:.70}."
        raise CallboardError("bad_request", message)
    index, groups = Index(tasks.connection.signed), defaultdict[str | None, list[Line]](list)
    for line in await visible_lines(tasks, index, kind_of(by), time_since(since, tasks.now()), DAY):
        groups[key_of(line, by)].append(line)
    sums = {key: total_of(lines)[0] for key, lines in groups.items()}
    counted = {key: counts for key, counts in sums.items() if counts.tasks}
    hashes = [key for key in counted if key and by == "tenant"]
    names = await tenant_names(tasks, index, hashes)
    totals = [UsageTotal(names.get(k, k), each.tasks, each.usage) for k, each in counted.items()]
    return sorted(totals, key=lambda total: (total.key is None, total.key or ""))


async def visible_lines(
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


def kind_of(by: Grouping | None) -> Kind:
    return "agent" if by == "agent" else "model" if by == "model" else "task"


def key_of(line: Line, by: Grouping | None) -> str | None:
    if by == "day":
        return datetime.fromtimestamp(line.time, UTC).date().isoformat()
    return line.tenant if by == "tenant" else line.name if by else None


async def tenant_names(
    tasks: TaskService, index: Index, hashes: list[str]
) -> dict[str | None, str]:
    """Name each hash. The roster still knows an erased tenant that has an identity."""
    roster, names = tasks.roster, dict[str | None, str]()
    bound = {tenant_hash(tenant): tenant for tenant in map(roster.tenant, roster.identities)}
    for first in range(0, len(hashes), AT_ONCE):
        some = hashes[first : first + AT_ONCE]
        for hashed, name in zip(some, await all_of(*map(index.tenant, some)), strict=True):
            names[hashed] = name or bound.get(hashed) or ERASED + hashed
    return names
