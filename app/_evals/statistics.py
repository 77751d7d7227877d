"""The statistics in an eval's report."""

from collections.abc import Sequence
from math import ceil, comb, sqrt
from statistics import fmean

from callboard.contracts.base import Frozen

Z_95 = 1.959964
BINS = 10


class Bin(Frozen, frozen=True):
    count: int
    confidence: float
    accuracy: float


class Calibration(Frozen, frozen=True):
    count: int
    ece: float
    brier: float
    bins: list[Bin]


def wilson(successes: float, count: float) -> tuple[float, float]:
    """Return the Wilson 95% score interval for a proportion."""
    spread = Z_95 * sqrt(successes * (count - successes) / count + Z_95**2 / 4)
    centre, scale = successes + Z_95**2 / 2, count + Z_95**2
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def pass_power(passes: Sequence[int], repeats: int, k: int) -> float:
    """Estimate, without bias, the chance that k runs of a case all pass."""
    return fmean(comb(passed, k) / comb(repeats, k) for passed in passes)


def percentile(values: Sequence[float], percent: int) -> float:
    """Return the nearest-rank percentile, which is always one of the values."""
    return sorted(values)[max(1, ceil(percent * len(values) / 100)) - 1]


def calibration(claims: Sequence[tuple[float, bool]]) -> Calibration | None:
    """Measure calibration from pairs of a confidence and whether its answer was right."""
    if not claims:
        return None
    groups: dict[int, list[tuple[float, bool]]] = {}
    for claim in sorted(claims):
        groups.setdefault(min(int(claim[0] * BINS), BINS - 1), []).append(claim)
    bins = [
        Bin(len(group), fmean(claimed for claimed, _ in group), fmean(right for _, right in group))
        for group in groups.values()
    ]
    ece = sum(each.count * abs(each.confidence - each.accuracy) for each in bins) / len(claims)
    return Calibration(
        len(claims), ece, fmean((claimed - right) ** 2 for claimed, right in claims), bins
    )
