"""callboard alone, at a small size and at a large one."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks.sites import Bench, Figures, Row, Site

BUSES = ["callboard", "callboard:nats_always"]
CAP = 4
"""The `concurrency` of `capped` in team.yaml."""
MODEL_SECONDS = 0.2


def _scenario(bench: Bench, job: str, sizes: list[int]) -> Figures:
    with bench.site("callboard") as site:
        return site.scenario(job, sizes=sizes)


def finished(bench: Bench) -> Iterator[Row]:
    sizes = [10, 100] if bench.quick else [10_000, 100_000]
    yield Row("callboard", "function", partial(_scenario, bench, "finished", sizes))


def mapping(bench: Bench) -> Iterator[Row]:
    sizes = [10, 100] if bench.quick else [1000, 10_000]
    yield Row("callboard", "function", partial(_scenario, bench, "map", sizes))


def waiting(bench: Bench) -> Iterator[Row]:
    small, large, repeats, idle = (10, 100, 1, 0.2) if bench.quick else (10_000, 100_000, 5, 5)

    def at_size(site: Site, first: int, size: int) -> Figures:
        # Each restart finishes one task, so there are that many to spare.
        last = size + repeats
        figures = site.scenario("park", first=first, last=last, idle_seconds=idle)
        restarts = [site.scenario("approve", number=first + index) for index in range(repeats)]
        return figures | {
            "tasks": size,
            "restart_seconds": median(restart["seconds"] for restart in restarts),
            "show_seconds": median(_show(site, f"task-{last - 1}") for _ in range(repeats)),
        }

    def measure() -> Figures:
        with bench.site("callboard") as site:
            return {
                "small": at_size(site, 0, small),
                "large": at_size(site, small + repeats, large),
            }

    yield Row("callboard", "gate", measure)


def _show(site: Site, id: str) -> float:
    start = time.perf_counter()
    shown = site.execute(site.cli("show", id))
    if id not in shown.stdout or "waiting" not in shown.stdout.lower():
        raise RuntimeError(f"`show` did not show a waiting task:\n{shown.stdout}{shown.stderr}")
    return time.perf_counter() - start


def replicas(bench: Bench) -> Iterator[Row]:
    def rate(system: str, count: int) -> Figures:
        with bench.site(system, delay_seconds=MODEL_SECONDS) as site, ExitStack() as stack:
            site.execute(site.cli("tasks"))  # Makes the keys and the store.
            for _ in range(count):
                actor = site.spawn(site.cli("actor", "capped"), CALLBOARD_LOG_LEVEL="WARNING")
                stack.enter_context(actor)
            figures = site.scenario("saturate", slots=CAP * count, seconds=1 if bench.quick else 10)
            most = site.model_stats()["most_in_flight"]
        if most > CAP * count:
            raise RuntimeError(f"{count} replicas had {most} calls in flight, over their cap.")
        return figures | {"replicas": count, "ideal_per_s": CAP * count / MODEL_SECONDS}

    def measure(system: str) -> Figures:
        return {"small": rate(system, 1), "large": rate(system, 4)}

    for system in BUSES:
        yield Row(system, "capped", partial(measure, system))


def commands(bench: Bench) -> Iterator[Row]:
    """The commands that should start without importing the SDK."""

    def measure(*arguments: str) -> Figures:
        with bench.site("callboard") as site:
            traced = site.execute(site.cli(*arguments), PYTHONPROFILEIMPORTTIME="1")
            start = time.perf_counter()
            timed = site.execute(site.cli(*arguments))
            seconds = time.perf_counter() - start
        imported = re.findall(r"^import time:.*\| +(\w+)", traced.stderr, re.MULTILINE)
        if traced.returncode or timed.returncode or "callboard" not in imported:
            raise RuntimeError(f"The command failed:\n{traced.stderr[-1000:]}")
        return {"seconds": seconds, "imports_sdk": "openai" in imported}

    for arguments in (["--help"], ["tasks"], ["submit", "17"]):
        yield Row("callboard", arguments[0], partial(measure, *arguments))
