"""Schedules: their due times, their tasks' ids, and the message that wakes their journals."""

import re
from collections.abc import Container, Iterator
from datetime import UTC, datetime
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
        from zoneinfo import ZoneInfo

        from cronsim import CronSim

        start = datetime.fromtimestamp(time // 60 * 60 - 1, ZoneInfo(self.timezone))
        seconds = sorted(CronSim(self.cron, start).seconds)
        # Given six fields, cronsim would skip or repeat a fixed time when the clocks change.
        for minute in CronSim(" ".join(self.cron.split()[-5:]), start):
            for second in seconds:
                # From within a repeated hour, cronsim gives times of its first pass.
                if (due := int(minute.timestamp()) + second) > time:
                    yield (time := due)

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
