"""The same work on every system that can do it."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.environments import REQUIREMENTS
from benchmarks.servers import nats_streams
from benchmarks.sites import Bench, Figures, Row
from benchmarks.workloads import RESULT_BYTES

PEERS = list(REQUIREMENTS)
NATS_SETUPS = ["nats", "nats_always", "nats_cluster", "nats_cluster_always"]


def _speed(bench: Bench, system: str, workload: str, levels: list[int]) -> Figures:
    seconds, windows = (0.1, 1) if bench.quick else (1.5, 3)
    with bench.site(system) as site:
        figures = site.measure(workload, "speed", levels=levels, seconds=seconds, windows=windows)
        nodes = site.server.monitors
        replicas = {each["config"]["num_replicas"] for url in nodes for each in nats_streams(url)}
    if nodes and replicas != {len(nodes)}:
        raise RuntimeError(f"The streams have {replicas} replicas on {len(nodes)} servers.")
    return figures


def speed(workload: str, bench: Bench) -> Iterator[Row]:
    for peer in PEERS:
        yield Row(peer, workload, partial(_speed, bench, peer, workload, [1, 64]))


def nats(bench: Bench) -> Iterator[Row]:
    for system in [*(f"callboard:{setup}" for setup in NATS_SETUPS), "temporal"]:
        yield Row(system, "chain5", partial(_speed, bench, system, "chain5", [64]))


def start(bench: Bench) -> Iterator[Row]:
    """From the start of a process, with an empty store, to the result of one chain5."""

    def once(peer: str) -> float:
        with bench.site(peer) as site:
            return float(site.measure("chain5", "first")["seconds"])

    def measure(peer: str) -> Figures:
        return {"seconds": median(once(peer) for _ in range(1 if bench.quick else 5))}

    for peer in PEERS:
        yield Row(peer, "chain5", partial(measure, peer))


def conversation(bench: Bench) -> Iterator[Row]:
    def measure(peer: str, calls: int) -> Figures:
        with bench.site(peer, tool_calls=calls) as site:
            figures = site.measure(f"tool{calls}", "storage")
        return figures | {"calls": calls, "result_bytes": calls * RESULT_BYTES}

    short = 3 if bench.quick else 100
    yield Row("callboard", "short", partial(measure, "callboard", short))
    yield Row("callboard", "long", partial(measure, "callboard", 10 * short))
    for peer in ("langgraph", "dbos", "temporal"):
        yield Row(peer, "short", partial(measure, peer, short))


def in_flight(bench: Bench) -> Iterator[Row]:
    count, delay = (20, 0.2) if bench.quick else (1000, 2)

    def measure(system: str) -> Figures:
        with bench.site(system, {"concurrency": count}, delay_seconds=delay) as site:
            figures = site.output(site.command("chain1", "batch", count=count, at_once=count))
            stats = site.model_stats()
        return figures | {
            "calls": count,
            "delay_seconds": delay,
            "most_in_flight": stats["most_in_flight"],
            "repeated": stats["calls"] - figures["runs"],
        }

    for system in ("sdk", "callboard", "callboard:nats_always"):
        yield Row(system, "chain1", partial(measure, system))
