"""A gate's curve as text: a row for each threshold, with its accuracy plotted beside it."""

from math import floor

from callboard._evals.gates import GateCurve, GatePoint, main_points

WIDTH = 25


def lines_of(curve: GateCurve) -> list[str]:
    points = main_points(curve)
    start = min(floor(10 * min(point.interval[0] for point in points)) / 10, 0.9)
    scale = f"{start:.0%}".ljust(WIDTH - 4) + "100%"
    rows = [("Threshold", "To a person", "Right, of the rest", scale)]
    rows += [
        (
            point.when.removeprefix(curve.measure).strip(),
            f"{point.person:.1%}",
            f"{point.accuracy:.1%} of {point.settled:,}",
            _bar(point, start),
        )
        for point in points
    ]
    width = max(len(row[0]) for row in rows)
    return [f"{a:{width}}  {b:>11}  {c:18}  {d}".rstrip() for a, b, c, d in rows]


def _bar(point: GatePoint, start: float) -> str:
    low, at, high = (
        round((WIDTH - 1) * (share - start) / (1 - start))
        for share in (point.interval[0], point.accuracy, point.interval[1])
    )
    return " " * low + "-" * (at - low) + "o" + "-" * (high - at)
