"""Work that takes long: many tasks that sleep, and a function agent that makes many calls."""

from collections.abc import Iterator
from functools import partial

from benchmarks.sites import Bench, Figures, Row
from benchmarks.tables.listings import BUSES

CROWD = 100_000
EFFECTS = ("read", "once")


def _job(bench: Bench, system: str, job: str, **arguments: object) -> Figures:
    with bench.site(system) as site:
        return site.output(site.command("", job, "benchmarks.long_work", **arguments))


def sleepers(bench: Bench) -> Iterator[Row]:
    count, idle, repeats = (300, 0.2, 1) if bench.quick else (CROWD, 12, 7)
    for system in BUSES:
        crowd = partial(_job, bench, system, "crowd", count=count, idle=idle, repeats=repeats)
        for case in ("waiting", "asleep"):
            yield Row(system, case, partial(crowd, asleep=case == "asleep"))


def waking(bench: Bench) -> Iterator[Row]:
    count = 300 if bench.quick else 5000
    for system in BUSES:
        yield Row(system, "at once", partial(_job, bench, system, "waking", count=count))


def calls(bench: Bench) -> Iterator[Row]:
    sizes = [3, 30] if bench.quick else [100, 1000]
    for system in BUSES:
        for effect in EFFECTS:
            job = partial(_job, bench, system, "calls", effect=effect, sizes=sizes)
            yield Row(system, effect, job)
