"""The commands that look across all tasks, in a small store and in a large one."""

import json
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

from benchmarks.servers import wait_for
from benchmarks.sites import Bench, Figures, Row, Site

BUSES = ["callboard", "callboard:nats"]
COMMANDS = {
    "tenant": "tasks --tenant rare",
    "session": "tasks --session rare/s",
    "failed": "tasks --status failed --flow each",
    "usage": "usage --by tenant",
    "health": "health",
    "resume": "resume",
}
MONTH = 30 * 86_400


def listings(bench: Bench) -> Iterator[Row]:
    sizes, repeats = ((200, 600), 1) if bench.quick else ((10_000, 100_000), 3)

    def measure(system: str) -> Figures:
        figures: Figures = {}
        start = time.time() - MONTH
        with bench.site(system) as site:
            for name, first, size in zip(("small", "large"), (0, sizes[0]), sizes, strict=True):
                archive_job(site, "run_originals", overdue=name)
                spread = {"start": start, "seconds_apart": MONTH / sizes[1]}
                filled = archive_job(site, "fill", first=first, last=size, **spread)
                wait_for(lambda: _run(site, "health")[1]["overdue"])
                query_ms = archive_job(site, "queries", repeats=3 * repeats)
                # There are three originals, and an overdue task for each size so far.
                seconds = _commands(site, name, size + 3 + len(figures) + 1, repeats)
                figures[name] = filled | {"tasks": size, "seconds": seconds, "query_ms": query_ms}
        return figures

    for system in BUSES:
        yield Row(system, "copies", partial(measure, system))


def archive_job(site: Site, job: str, **arguments: Any) -> Figures:
    return site.output(site.command("", job, "benchmarks.archive", **arguments))


def _run(site: Site, name: str) -> tuple[float, Any]:
    start = time.perf_counter()
    ran = site.execute(site.cli(*COMMANDS[name].split(), "--json"))
    seconds = time.perf_counter() - start
    if ran.returncode > 1 or not ran.stdout:
        raise RuntimeError(f"`{COMMANDS[name]}` failed:\n{ran.stderr[-1000:]}")
    return seconds, json.loads(ran.stdout)


def _commands(site: Site, overdue: str, tasks: int, repeats: int) -> Figures:
    """Time each command, and check its answer. What it must find is older than all the copies."""
    seconds = {}
    for name, command in COMMANDS.items():
        runs = [_run(site, name) for _ in range(1 if name == "resume" else repeats)]
        answer = runs[0][1]
        found: object
        expected: object
        if name == "usage":
            found, expected = sum(each["tasks"] for each in answer), tasks
        else:
            found = [each["id"] for each in (answer["overdue"] if name == "health" else answer)]
            expected = [overdue if name in ("health", "resume") else "rare/t"]
        if found != expected:
            raise RuntimeError(f"`{command}` found {found}, and not {expected}.")
        seconds[name] = median(took for took, _ in runs)
    return seconds
