"""What tasks have used, over time, from their status records."""

import msgspec

from callboard.contracts.status import Status


class Period(msgspec.Struct):
    start: float
    tasks: int = 0
    failed: int = 0
    tokens: int = 0
    usd: float = 0
    unpriced: int = 0
    """Tasks that used a model with no known price. They add nothing to `usd`."""


def periods_until(now: float, seconds: int, count: int) -> list[Period]:
    """The last one holds `now`. They start on round times, so that a refresh does not move them."""
    last = now // seconds * seconds
    return [Period(last - seconds * back) for back in reversed(range(count))]


def tally(periods: list[Period], seconds: int, status: Status) -> None:
    """All of a task's usage counts at its latest change, which is within or after the periods."""
    # Another machine's clock may be ahead of this one's.
    index = min(int((status.updated_at - periods[0].start) // seconds), len(periods) - 1)
    period, usage = periods[index], status.result.usage
    period.tasks += 1
    period.failed += status.result.status == "failed"
    period.tokens += usage.input_tokens + usage.output_tokens
    period.usd += usage.usd or 0
    period.unpriced += usage.usd is None
