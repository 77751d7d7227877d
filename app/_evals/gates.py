"""What a gate would achieve at each threshold: the share sent to a person, and the rest's accuracy.

A run has a best guess, which is its answer before any person changed it, and a number for each
measure. So every threshold can be tried on one eval's runs, without running them again.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from callboard._evals.statistics import wilson
from callboard.contracts.base import Frozen
from callboard.contracts.plan import GateStep, Plan

_SHOWN_PERCENTS = (0, 2.5, 5, 10, 15, 20, 25, 30, 40, 50, 75)
_COMPARISON = re.compile(r"(?:^|\bor |\band |\()\s*([A-Za-z_][\w.]*)\s*([<>])=?\s*-?\.?\d")


class Measure(NamedTuple):
    """A number that a gate could test."""

    expression: str
    sign: str = "<"
    """Whether a person is asked about low values or high ones."""


class Guess(NamedTuple):
    value: float | None
    right: bool
    person: bool
    """It needed a person whatever the threshold."""


class GatePoint(Frozen, frozen=True, kw_only=True, omit_defaults=False):
    threshold: float
    when: str
    """The gate's condition, to copy into the team."""
    person: float
    settled: int
    right: int
    accuracy: float
    """Of the runs that are settled without a person."""
    interval: tuple[float, float]


class GateCurve(Frozen, frozen=True):
    measure: str
    points: list[GatePoint]


def measures_in(plan: Plan) -> Iterator[Measure]:
    """Yield the fields that the flow's gates compare with a number."""
    for step in plan.steps:
        if isinstance(step, GateStep) and step.when:
            yield from map(Measure._make, _COMPARISON.findall(step.when.strip("{ }")))


def curve_of(measure: Measure, guesses: Sequence[Guess], repeats: int) -> GateCurve | None:
    """Return a point for each value that was seen, from the fewest sent to the most."""
    open_to_gate = [guess for guess in guesses if not guess.person]
    settled, right = len(open_to_gate), sum(guess.right for guess in open_to_gate)
    valued = [(guess.value, guess.right) for guess in open_to_gate if guess.value is not None]
    points = []
    for value, group in groupby(sorted(valued, reverse=measure.sign == ">"), lambda each: each[0]):
        point = GatePoint(
            threshold=value,
            when=f"{measure.expression} {measure.sign} {value!r}",
            person=1 - settled / len(guesses),
            settled=settled,
            right=right,
            accuracy=right / settled,
            interval=wilson(right / repeats, settled / repeats),
        )
        points.append(point)
        sent = [was_right for _, was_right in group]
        settled, right = settled - len(sent), right - sum(sent)
    return GateCurve(measure.expression, points) if points else None


def main_points(curve: GateCurve) -> list[GatePoint]:
    """Return few enough points for a table: all, or else those nearest to some round shares."""
    if len(curve.points) <= len(_SHOWN_PERCENTS):
        return curve.points
    nearest = (
        min(curve.points, key=lambda point: abs(100 * point.person - percent))
        for percent in _SHOWN_PERCENTS
    )
    return list(dict.fromkeys(nearest))
