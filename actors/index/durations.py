"""How long tasks took, as a histogram that can be added to and taken from exactly."""

from collections.abc import Iterable
from math import log2

Durations = tuple[tuple[int, int], ...]
"""Bands of time in order, each with its number of tasks."""
BANDS_PER_DOUBLING = 4
"""So a band's middle is within 10% of each time in it. Stored pages depend on this number."""


def duration_of(seconds: float) -> Durations:
    """Return the histogram of one task."""
    return ((round(log2(max(seconds * 1000, 1)) * BANDS_PER_DOUBLING), 1),)


def merged(histograms: Iterable[Durations]) -> Durations:
    sums: dict[int, int] = {}
    for histogram in histograms:
        for band, tasks in histogram:
            sums[band] = sums.get(band, 0) + tasks
    return tuple(sorted(pair for pair in sums.items() if pair[1]))


def percentile(durations: Durations, percent: int) -> float | None:
    """Return the seconds within which this share of the tasks ended. None if there are none."""
    total, seen = sum(tasks for _, tasks in durations), 0
    for band, tasks in durations:
        seen += tasks
        if seen * 100 >= total * percent:
            return 2 ** (band / BANDS_PER_DOUBLING) / 1000
    return None
