"""Schedules: their due times, their tasks' ids, and the message that wakes their journals."""

import re
from bisect import bisect_left
from collections.abc import Container, Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import takewhile
from typing import Literal, TypeAlias

from callboard.contracts.base import Frozen

Missed: TypeAlias = Literal["latest", "skip", "all"]
SCHEDULE = "schedule"
"""The `step` of a message for a schedule's journal."""
SCHEDULE_PREFIX = "\x1fschedule "
"""With a schedule's name, the reserved task id of its journal."""
_TASK_ID = re.compile(r"(\w+)@\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", re.ASCII)


class Tick(Frozen, frozen=True, tag="tick"):
    """From a router's timer to a schedule's journal: something may be due."""

    __format_version__ = 2

    running_since: float


class Timing(Frozen, frozen=True):
    cron: str
    timezone: str

    def due_after(self, time: float) -> Iterator[int]:
        """Yield the due times that are later than this one, in order."""
        from cronsim import CronSim

        seconds = sorted(CronSim(self.cron, datetime.fromtimestamp(time, UTC)).seconds)
        first = int(time // 60 * 60)
        for minute in self._minutes_from(first, first - 3600):
            for second in seconds:
                # From within a repeated hour, cronsim gives times of its first pass.
                if (due := minute + second) > time:
                    yield (time := due)

    def _minutes_from(self, first: int, since: int) -> Iterator[int]:
        """Allow for any change of the clocks after `since`."""
        from zoneinfo import ZoneInfo

        from cronsim import CronSim

        local = partial(datetime.fromtimestamp, tz=ZoneInfo(self.timezone))

        def search(start: int) -> Iterator[int]:
            # Given six fields, cronsim would skip or repeat a fixed time when the clocks change.
            matches = CronSim(" ".join(self.cron.split()[-5:]), local(start - 1))
            return (int(match.timestamp()) for match in matches)

        def has_shifted(time: int) -> bool:
            return (local(time).minute - local(since).minute - (time - since) // 60) % 60 != 0

        for minute in search(first):
            if minute > since and has_shifted(minute):
                # The clocks changed by part of an hour. cronsim steps by whole ones, and may have
                # stepped over a due time, so search that hour's rest, and then from the next.
                between = range(since, minute + 1, 60)
                change = between[bisect_left(between, True, key=has_shifted)]
                next_hour = change + 3600 - local(change).minute * 60
                yield from takewhile(next_hour.__gt__, search(change))
                yield from self._minutes_from(next_hour, next_hour)
                return
            yield minute
            since = max(since, minute)

    def next_after(self, time: float) -> int | None:
        return next(self.due_after(time), None)


def in_utc(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"


def scheduled_id(name: str, due: int) -> str:
    return f"{name}@{in_utc(due)}"


def reservation(task: str, schedules: Container[str]) -> str | None:
    """Return why a client may not submit this id, if it has the form of one of these schedules'."""
    if (match := _TASK_ID.fullmatch(task)) and match[1] in schedules:
        return f"The id {task!r} is reserved for the schedule {match[1]!r}. Use another id."
    return None
