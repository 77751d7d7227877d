"""callboard against a model that fails or throttles, and with more work than room."""

import json
from collections.abc import Iterator
from functools import partial

from benchmarks.sites import Bench, Figures, Row
from benchmarks.tables.scale import BUSES


def _job(bench: Bench, system: str, job: str, **arguments: object) -> Figures:
    with bench.site(system) as site:
        command = [str(site.python), "-m", "benchmarks.outage_jobs", job, json.dumps(arguments)]
        return site.output(command)


def outages(bench: Bench) -> Iterator[Row]:
    many, few, seconds = (41, 20, 1) if bench.quick else (500, 100, 10)
    for system in BUSES[:1] if bench.quick else BUSES:
        job = partial(_job, bench, system)
        yield Row(system, "down", partial(job, "down", rows=many, seconds=seconds))
        for case, retry_after in (("retry_after", True), ("throttled", False)):
            limit = {"per_second": 20, "retry_after": retry_after}
            yield Row(system, case, partial(job, "throttled", rows=many, **limit))
        for where in ("model", "tool", "tenant"):
            yield Row(system, where, partial(job, "poisoned", rows=few, where=where))


def sharing(bench: Bench) -> Iterator[Row]:
    rows, messages = (100, [5, 10]) if bench.quick else (1000, [20, 200])

    def measure(system: str) -> Figures:
        job = partial(_job, bench, system)
        return {
            "batch": job("overtake", rows=rows, slots=4),
            "small": job("backlog", messages=messages[0]),
            "large": job("backlog", messages=messages[1]),
            "free": job("limited", rows=rows, quota=False),
            "quota": job("limited", rows=rows, quota=True),
        }

    for system in BUSES[:1] if bench.quick else BUSES:
        yield Row(system, "clerk", partial(measure, system))
