"""What tasks have used, over time, from their status records."""

import msgspec

from callboard._tasks.service import TaskService
from callboard.contracts.status import Status, labels_of

MOST_EXAMINED = 10_000


class Period(msgspec.Struct):
    start: float
    tasks: int = 0
    failed: int = 0
    tokens: int = 0
    usd: float = 0
    unpriced: int = 0
    """Tasks that used a model with no known price. They add nothing to `usd`."""
    unreported_calls: int = 0


async def usage_over_time(
    tasks: TaskService, seconds: int, count: int
) -> tuple[list[Period], bool]:
    """Return the last `count` periods, and whether older tasks in them were left uncounted."""
    tasks.access.require_if_remote("monitor")
    # Periods start on round times, so that a refresh does not move them.
    last, examined = tasks.now() // seconds * seconds, 0
    periods = [Period(last - seconds * back) for back in reversed(range(count))]
    async for _, status in tasks.listing.examine(labels_of(), MOST_EXAMINED):
        if status and status.updated_at < periods[0].start:
            break
        if status:
            _tally(periods, seconds, status)
        examined += 1
    return periods, examined == MOST_EXAMINED


def _tally(periods: list[Period], seconds: int, status: Status) -> None:
    """Count all of a task's usage in the period of its latest change."""
    # Another machine's clock may be ahead of this one's.
    index = min(int((status.updated_at - periods[0].start) // seconds), len(periods) - 1)
    period, usage = periods[index], status.result.usage
    period.tasks += 1
    period.failed += status.result.status == "failed"
    period.tokens += usage.input_tokens + usage.output_tokens
    period.usd += usage.usd or 0
    period.unpriced += usage.usd is None
    period.unreported_calls += usage.unreported_calls
