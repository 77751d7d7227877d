"""What one task costs a NATS server, by the server's own counters."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from benchmarks.servers import get_json, nats_streams
from benchmarks.sites import Bench, Figures, Row


def traffic(bench: Bench) -> Iterator[Row]:
    """Two lengths of chain, whose difference is the cost of a step."""

    def measure(workload: str) -> Figures:
        with bench.site("callboard:nats") as site:
            [monitor] = site.server.monitors
            site.measure(workload, "first")  # Makes the streams.
            before = _counters(monitor)
            batch = site.measure(workload, "batch", count=10 if bench.quick else 500, at_once=64)
            after = _counters(monitor)
        return {name: (after[name] - before[name]) / batch["runs"] for name in after}

    for workload in ("chain1", "chain5"):
        yield Row("callboard:nats", workload, partial(measure, workload))


def _counters(monitor: str) -> Counter[str]:
    server = get_json(monitor, "/varz")
    counters = Counter(
        messages=server["in_msgs"] + server["out_msgs"],
        wire_bytes=server["in_bytes"] + server["out_bytes"],
    )
    for stream in nats_streams(monitor):
        state, kind = stream["state"], stream["config"]["subjects"][0].split(".")[2]
        counters["writes"] += state["last_seq"]
        counters["appends"] += state["last_seq"] if kind == "journal" else 0
        counters["stored_bytes"] += state["bytes"]
        counters["subjects"] += state.get("num_subjects", 0)
    return counters
