"""Tasks, failures, latency and spend over time. A task counts at the time of its latest change."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import msgspec

from callboard._operations.usage import key_of, kind_of, tenant_names, visible_lines
from callboard._tasks.service import TaskService
from callboard.actors.index.durations import percentile
from callboard.actors.index.reader import Index
from callboard.actors.index.rows import Kind, Line, tenant_hash, total_of
from callboard.contracts.usage import Usage

Split = Literal["flow", "agent", "model", "tenant"]
MOST_SERIES = 6


class Figures(msgspec.Struct):
    tasks: int
    failed: int
    unpriced: int
    """Tasks that used a model with no known price."""
    usage: Usage
    p50_seconds: float | None
    p95_seconds: float | None


class Series(msgspec.Struct):
    whole: Figures
    periods: list[Figures]
    key: str | None = None
    merges: int = 0
    """How many keys it stands for, if it is the sum of the smallest."""


class Trends(msgspec.Struct):
    starts: list[int]
    step_seconds: int
    total: Series
    parts: list[Series]
    """The costliest first, then the busiest. A task is in the part of each agent or model used."""


async def trends_of(
    tasks: TaskService, step: int, count: int, by: Split | None = None, tenant: str | None = None
) -> Trends:
    """Return the last `count` periods of `step` seconds, which must divide a day."""
    # Periods start on round times, so that a refresh does not move them.
    first = int(tasks.now() // step - count + 1) * step
    starts = list(range(first, first + step * count, step))
    index, only = Index(tasks.connection.signed), tenant_hash(tasks.access.chosen_tenant(tenant))

    async def read(kind: Kind) -> list[Line]:
        lines = await visible_lines(tasks, index, kind, first, step)
        return [line for line in lines if only in (None, line.tenant)]

    def series(lines: list[Line], key: str | None = None, merges: int = 0) -> Series:
        periods: list[list[Line]] = [[] for _ in starts]
        for line in lines:
            # Another machine's clock may be ahead of this one's.
            periods[min((line.time - first) // step, count - 1)].append(line)
        sums = [Line("task", first, None, None, *total_of(period)) for period in periods]
        return Series(_figures(sums), [_figures([each]) for each in sums], key, merges)

    lines = await read("task")
    total = series(lines)
    if by is None:
        return Trends(starts, step, total, [])
    ranked = _ranked(lines if kind_of(by) == "task" else await read(kind_of(by)), by)
    keys = list(ranked)
    named = keys if len(keys) <= MOST_SERIES else keys[: MOST_SERIES - 1]
    names = await tenant_names(tasks, index, [key for key in named if key and by == "tenant"])
    parts = [series(ranked[key], names.get(key, key)) for key in named]
    if rest := keys[len(named) :]:
        parts.append(series([line for key in rest for line in ranked[key]], merges=len(rest)))
    return Trends(starts, step, total, parts)


def _ranked(lines: list[Line], by: Split) -> dict[str | None, list[Line]]:
    groups = defaultdict[str | None, list[Line]](list)
    for line in lines:
        groups[key_of(line, by)].append(line)
    sizes = {
        key: (-sum(line.counts.nano_usd for line in group), -tasks, key or "")
        for key, group in groups.items()
        if (tasks := sum(line.counts.tasks for line in group))
    }
    return {key: groups[key] for key in sorted(sizes, key=sizes.__getitem__)}


def _figures(lines: Sequence[Line]) -> Figures:
    counts, durations = total_of(lines)
    median, slow = percentile(durations, 50), percentile(durations, 95)
    return Figures(counts.tasks, counts.failed, counts.unpriced, counts.usage, median, slow)
