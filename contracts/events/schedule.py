"""What the router records about one schedule."""

from callboard.contracts.base import Frozen
from callboard.contracts.schedules import Timing


class Timetable(Frozen, frozen=True):
    """All that is remembered of a schedule."""

    timing: Timing | None = None
    since: float = 0
    """When the first process with that timing started."""
    through: int = 0
    """Every due time up to this one has been started or skipped. It never goes back."""
    last_run: int | None = None
    skipped: tuple[int, int] | None = None
    """The first and last due time of the latest stretch that was left out."""


class ScheduleAdvanced(Frozen, frozen=True, tag="schedule.advanced.v1"):
    """It holds the whole state, so a reader needs only the journal's last event."""

    __format_version__ = 2

    timetable: Timetable
    has_skipped: bool = False
    is_checkpoint: bool = False
