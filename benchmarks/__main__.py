"""Measures callboard beside its peers. docs/benchmarks.md explains the tables."""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.environments import HOME
from benchmarks.report.page import publish, render
from benchmarks.results import Results, circumstances
from benchmarks.servers import ROOT
from benchmarks.sites import Bench, Row
from benchmarks.tables import (
    chats,
    console,
    kill,
    listings,
    long_work,
    memory,
    outages,
    peers,
    scale,
    traffic,
)

TABLES: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "chain5": partial(peers.speed, "chain5"),
    "fan8": partial(peers.speed, "fan8"),
    "tool1": partial(peers.speed, "tool1"),
    "nats": peers.nats,
    "start": peers.start,
    "commands": scale.commands,
    "kill": kill.kill,
    "conversation": peers.conversation,
    "first_text": chats.first_text,
    "turns": chats.turns,
    "in_flight": peers.in_flight,
    "replicas": scale.replicas,
    "outages": outages.outages,
    "sharing": outages.sharing,
    "traffic": traffic.traffic,
    "map": scale.mapping,
    "finished": scale.finished,
    "waiting": scale.waiting,
    "sleepers": long_work.sleepers,
    "waking": long_work.waking,
    "calls": long_work.calls,
    "listings": listings.listings,
    "console": console.console,
    "console_map": console.console_map,
    "streams": memory.streams,
    "inputs": memory.inputs,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    add = parser.add_argument
    add("tables", nargs="*", metavar="TABLE", help=f"by default all: {', '.join(TABLES)}")
    add("--only", action="append", choices=peers.PEERS, help="this peer alone; may be repeated")
    add("--quick", action="store_true", help="tiny sizes, only to see that it works")
    add("--in-place", action="store_true", help="use this Python's packages, and install no peer")
    add("--results", type=Path, metavar="FILE", help="by default benchmarks/results.json")
    add("--report", action="store_true", help="measure nothing: write the results into the page")
    add("--page", type=Path, default=ROOT / "docs/benchmarks.md", help="the page for --report")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.tables if name not in TABLES]:
        parser.error(f"there is no table {unknown[0]!r}. Choose from {', '.join(TABLES)}.")
    usual = HOME / "quick.json" if arguments.quick else ROOT / "benchmarks/results.json"
    arguments.results = arguments.results or usual
    return arguments


def measure(bench: Bench, plan: dict[str, list[Row]], path: Path) -> list[str]:
    """Measure and save each row, and return the names of those that failed."""
    for rows in plan.values():  # Install first, so that installing slows no measurement.
        for row in rows:
            bench.python(row.system)
    results, failed = Results.load(path), []
    run, started = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime()), time.monotonic()
    results.runs[run] = circumstances(bench.quick)
    for table, rows in plan.items():
        for system, case, take in rows:
            name, elapsed = f"{table}: {system}, {case}", int(time.monotonic() - started)
            print(f"{elapsed // 60:2}:{elapsed % 60:02} {name}", file=sys.stderr, flush=True)
            try:
                results.cases(table, system)[case] = take() | {"run": run}
            except (RuntimeError, subprocess.SubprocessError) as error:
                results.cases(table, system).pop(case, None)
                failed.append(name)
                print(error, file=sys.stderr)
            results.save(path)
        print(f"\n{render(table, results)}\n", flush=True)
    if not bench.quick:
        print(render("targets", results))
    return failed


def main() -> str | None:
    arguments = parse_arguments()
    if arguments.report:
        if not arguments.results.exists():
            return f"There are no results in {arguments.results}. Run scripts/benchmark first."
        publish(Results.load(arguments.results), arguments.page)
        return None
    bench, only = Bench(arguments.quick, arguments.in_place), arguments.only or peers.PEERS
    plan = {
        name: rows
        for name in arguments.tables or TABLES
        if (rows := [row for row in TABLES[name](bench) if row.system.partition(":")[0] in only])
    }
    if not plan:
        return "Those tables have no row for that peer."
    # Each model call in flight is an open file, in the model's process and in the peer's.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(10_000, most_files), most_files))
    failed = measure(bench, plan, arguments.results)
    return f"Failed: {'; '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
