"""Fills the page: each `<!-- NAME -->` to its `<!-- end -->` becomes the section of that name."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.report import capacity, tables
from benchmarks.report.chart import chart
from benchmarks.report.targets import WORKLOADS, targets
from benchmarks.results import Results

SECTIONS: dict[str, Callable[[Results], str]] = {
    "chart": lambda _: "![Runs a second for each system, as in the tables below](benchmarks.svg)",
    "targets": targets,
    "machine": tables.machine,
    **{workload: partial(tables.speed, workload) for workload in WORKLOADS},
    "nats": tables.nats,
    "start": tables.start,
    "commands": tables.commands,
    "kill": tables.kill,
    "conversation": tables.conversation,
    "first_text": tables.first_text,
    "turns": tables.turns,
    "in_flight": tables.in_flight,
    "replicas": tables.replicas,
    "outages": tables.outages,
    "sharing": tables.sharing,
    "map": tables.mapping,
    "finished": tables.finished,
    "waiting": tables.waiting,
    "sleepers": tables.sleepers,
    "waking": tables.waking,
    "calls": tables.calls,
    "listings": tables.listings,
    "console": tables.console,
    "console_map": tables.console_map,
    "streams": tables.streams,
    "inputs": tables.inputs,
    "traffic": capacity.traffic,
    "capacity": capacity.capacity,
}
_PLACE = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def render(section: str, results: Results) -> str:
    return SECTIONS[section](results)


def publish(results: Results, page: Path) -> None:
    def filled(place: re.Match[str]) -> str:
        return f"<!-- {place[1]} -->\n\n{render(place[1], results)}\n\n<!-- end -->"

    page.write_text(_PLACE.sub(filled, page.read_text()))
    page.with_name("benchmarks.svg").write_text(chart(results))
