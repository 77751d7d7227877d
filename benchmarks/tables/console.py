"""What the console's pages ask of the gateway, among many tasks and for one long map."""

import json
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

from benchmarks.servers import ROOT
from benchmarks.sites import Bench, Figures, Row
from benchmarks.tables.listings import BUSES, MONTH, archive_job
from benchmarks.tables.memory import Gateway, serving

TEAM = ROOT / "benchmarks/team.yaml"
ACTORS = ("router", "watchdog")
PAGE = 30
REPEATS = 5


def console(bench: Bench) -> Iterator[Row]:
    sizes = (100, 400) if bench.quick else (10_000, 100_000)

    def measure(system: str) -> Figures:
        figures: Figures = {}
        now = time.time()
        for name, size in zip(("small", "large"), sizes, strict=True):
            with bench.site(system) as site:
                archive_job(site, "run_originals", overdue="overdue")
                spread = {"start": now - MONTH, "seconds_apart": MONTH / size}
                archive_job(site, "fill", first=0, last=size, **spread)
                with serving(site, TEAM, ACTORS) as gateway:
                    figures[name] = {"tasks": size, "ms": _lists(gateway, now) | _plots(gateway)}
        return figures

    for system in BUSES:
        yield Row(system, "copies", partial(measure, system))


def _lists(gateway: Gateway, now: float) -> Figures:
    [rare] = gateway.call("/v1/tasks?tenant=rare")
    # By its name in the table, each filter and whether it finds the one rare task alone.
    filters = {
        "no filter": ("", False),
        "status": ("status=waiting", False),
        "flow": ("flow=each", True),
        "session": ("session=rare/s", True),
        "tenant": ("tenant=rare", True),
        "error code": (f"code={rare['error']['code']}", True),
        "the last day": ("since=24h", False),
        "a range of time": (f"updated_from={now - MONTH}&updated_to={now - MONTH / 2}", False),
    }
    times = {}
    for name, (query, is_rare) in filters.items():
        times[f"Tasks: {name}"], found = _median(gateway, f"/v1/tasks?limit={PAGE}&{query}")
        _check(name, found == [rare] if is_rare else isinstance(found, list) and len(found) > 1)
    return times


def _plots(gateway: Gateway) -> Figures:
    plots = {
        "24 hours": "range=day",
        "30 days": "range=month",
        "30 days by agent": "range=month&by=agent",
        "30 days by tenant": "range=month&by=tenant",
    }
    times = {}
    for name, query in plots.items():
        times[f"Usage: {name}"], found = _median(gateway, f"/console/api/trends?{query}")
        _check(name, "total" in found and found["total"]["whole"]["tasks"] > 0)
    return times


def console_map(bench: Bench) -> Iterator[Row]:
    sizes = (5, 50) if bench.quick else (1000, 10_000)

    def measure(system: str) -> Figures:
        with bench.site(system) as site:
            for size in sizes:
                (site.folder / "input.json").write_text(json.dumps(list(range(size))))
                options = ("--input-file=input.json", f"--id=m{size}", "--flow=each_then_wait")
                site.execute(site.cli("run", *options))
            with serving(site, TEAM, ACTORS) as gateway:
                small, large = (_task_page(gateway, f"m{size}", size) for size in sizes)
        return {"small": small, "large": large}

    for system in BUSES:
        yield Row(system, "map", partial(measure, system))


def _task_page(gateway: Gateway, task: str, items: int) -> Figures:
    page = f"/console/api/task?id={task}"
    open_ms, view = _timed(gateway, page)
    _check("the first open", view.get("status") == "waiting" and view["steps"] > items)
    map_id = next(row["id"] for row in view["rows"] if row.get("variant") == "map")
    details_ms, item = _median(gateway, f"/console/api/node?task={task}&node={map_id}-{items - 1}")
    _check("the last item", item["values"]["output"]["text"] == str(2 * (items - 1)))

    def after_signal(number: int) -> float:
        gateway.call(f"/v1/tasks/{task}/signals/early", json.dumps({"key": str(number)}).encode())
        for _ in range(100):
            time.sleep(0.1)
            ms, view = _timed(gateway, page)
            if len(view["kept_signals"]) > number:
                return ms
        raise RuntimeError("The page never showed the signal.")

    return {
        "items": items,
        "open_seconds": open_ms / 1000,
        "refresh_ms": _median(gateway, page)[0],
        "changed_ms": median(map(after_signal, range(REPEATS))),
        "details_ms": details_ms,
    }


def _timed(gateway: Gateway, path: str) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = gateway.call(path)
    return (time.perf_counter() - start) * 1000, answer


def _median(gateway: Gateway, path: str) -> tuple[float, Any]:
    runs = [_timed(gateway, path) for _ in range(REPEATS)]
    return median(ms for ms, _ in runs), runs[-1][1]


def _check(name: str, is_right: object) -> None:
    if not is_right:
        raise RuntimeError(f"The gateway gave a wrong answer for {name}.")
