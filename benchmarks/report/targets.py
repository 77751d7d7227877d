"""What callboard aims for, judged from the results."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from benchmarks.report.markdown import NAMES, cell, table
from benchmarks.results import Results
from benchmarks.tables import chats, listings, long_work

WORKLOADS = ("chain5", "fan8", "tool1")
_WORDS = {
    "at least": operator.ge,
    "over": operator.gt,
    "at most": operator.le,
    "under": operator.lt,
}


class Target(NamedTuple):
    work: str
    comparison: str
    bound: float
    unit: str
    values: Callable[[], list[float]]
    """All must be within the bound. Raises KeyError if one is not measured."""


def _figure(results: Results, name: str, system: str, case: str, path: str) -> float:
    found = results.tables[name][system][case]
    if results.runs[found["run"]]["quick"]:
        raise KeyError(name)  # Its sizes are not those that the target names.
    *parts, last = path.split(".")
    for part in parts:
        found = found[part]
    return float(found[last])


def _short(system: str) -> str:
    return NAMES[system].partition(",")[0]


def _beside_peers(results: Results) -> Iterator[Target]:
    figure = partial(_figure, results)

    def ratios(path: str, peer: str, names: Sequence[str] = WORKLOADS) -> list[float]:
        return [figure(w, "callboard", w, path) / figure(w, peer, w, path) for w in names]

    def ratio(name: str, system: str, peer: str, path: str) -> list[float]:
        return [figure(name, system, "chain5", path) / figure(name, peer, "chain5", path)]

    each, rate, latency = ", ".join(WORKLOADS), "at_64.runs_per_s", "at_1.median_ms"
    for name, bound in zip(WORKLOADS, (4, 2.5, 3), strict=True):
        work = f"Runs/s at 64 against LangGraph: {name}"
        yield Target(work, "at least", bound, "times", partial(ratios, rate, "langgraph", [name]))
    for name, bound in zip(WORKLOADS, (0.65, 0.75, 1), strict=True):
        work = f"Median latency at 1 against LangGraph: {name}"
        yield Target(work, "at most", bound, "times", partial(ratios, latency, "langgraph", [name]))
    for peer in ("dbos", "openai_agents", "pydantic_ai"):
        work = f"Runs/s at 64 against {_short(peer)}: {each}"
        yield Target(work, "over", 1, "times", partial(ratios, rate, peer))
    work = f"Median latency at 1 against DBOS: {each}"
    yield Target(work, "under", 1, "times", partial(ratios, latency, "dbos"))
    on_nats = partial(ratio, "nats", "callboard:nats", "temporal", rate)
    yield Target("chain5 on NATS against Temporal's dev server", "at least", 5, "times", on_nats)
    start = partial(ratio, "start", "callboard", "sdk", "seconds")
    yield Target("Start to first result against the SDK alone", "at most", 1.25, "times", start)
    memory = partial(ratios, "peak_mb", "langgraph")
    yield Target(f"Memory at 64 against LangGraph: {each}", "at most", 1, "times", memory)


def _at_scale(results: Results) -> Iterator[Target]:
    figure, buses = partial(_figure, results), ("callboard", "callboard:nats_always")

    def growth(name: str, case: str, *keys: str, system: str = "callboard") -> list[float]:
        size = partial(figure, name, system, case)
        return [size(f"large.{key}") / size(f"small.{key}") for key in keys]

    def stored(case: str) -> float:
        return figure("conversation", "callboard", case, "bytes")

    def flight(system: str, key: str) -> float:
        return figure("in_flight", system, "chain1", key)

    def importers() -> list[float]:
        commands = ("--help", "tasks", "submit")
        return [sum(figure("commands", "callboard", each, "imports_sdk") for each in commands)]

    def replicas() -> list[float]:
        return [growth("replicas", "capped", "tasks_per_s", system=bus)[0] for bus in buses]

    yield Target("Of `--help`, `tasks` and `submit`, import the SDK", "at most", 0, "", importers)
    work = "Memory at 100,000 finished tasks against 10,000"
    yield Target(work, "at most", 1.1, "times", partial(growth, "finished", "function", "mb"))
    work = "Stored by a conversation of 100 tool calls"
    yield Target(work, "under", 600, "KB", lambda: [stored("short") / 1000])
    work = "Stored by 1,000 tool calls against 100"
    yield Target(work, "at most", 11, "times", lambda: [stored("long") / stored("short")])
    cpu = partial(figure, "conversation", "callboard", "long", "cpu_seconds")
    yield Target("CPU for a conversation of 1,000 tool calls", "under", 5, "s", lambda: [cpu()])
    work = "Time for an item of a `map` of 10,000 against 1,000"
    yield Target(work, "at most", 1.3, "times", partial(growth, "map", "function", "ms_per_item"))
    work = "100,000 waiting tasks against 10,000: memory, restart, `show`"
    costs = partial(growth, "waiting", "gate", "mb", "restart_seconds", "show_seconds")
    yield Target(work, "at most", 1.5, "times", costs)
    for bus, name in zip(listings.BUSES, ("SQLite", "NATS"), strict=True):
        work = f"100,000 tasks against 10,000 on {name}: three filters, `usage`, `health`, `resume`"
        times = (f"seconds.{command}" for command in listings.COMMANDS)
        costs = partial(growth, "listings", "copies", *times, system=bus)
        yield Target(work, "at most", 2, "times", costs)
    work = "Idle CPU with 100,000 waiting"
    idle = partial(figure, "waiting", "callboard", "gate", "large.idle_cpu_percent")
    yield Target(work, "at most", 2, "% of a core", lambda: [idle()])
    yield Target(
        "1,000 calls in flight, leases lost and calls repeated: SQLite, NATS",
        *("at most", 0, ""),
        lambda: [flight(bus, "takeovers") + flight(bus, "repeated") for bus in buses],
    )
    yield Target(
        "1,000 calls in flight, wall time against the SDK alone: SQLite, NATS",
        *("at most", 1.4, "times"),
        lambda: [flight(bus, "seconds") / flight("sdk", "seconds") for bus in buses],
    )
    yield Target("Four replicas against one: SQLite, NATS", "at least", 3.5, "times", replicas)


def _long_work(results: Results) -> Iterator[Target]:
    figure = partial(_figure, results)

    def crowd(bus: str, case: str, *keys: str) -> float:
        if figure("sleepers", bus, case, "tasks") < long_work.CROWD:
            raise KeyError(case)
        return sum(figure("sleepers", bus, case, key) for key in keys)

    def memory(bus: str) -> list[float]:
        asleep, waiting = (crowd(bus, case, "mb", "server_mb") for case in ("asleep", "waiting"))
        return [asleep / waiting]

    def extra(bus: str, *keys: str) -> list[float]:
        return [crowd(bus, "asleep", key) - crowd(bus, "waiting", key) for key in keys]

    def growth(bus: str) -> list[float]:
        rows = [partial(figure, "calls", bus, effect) for effect in long_work.EFFECTS]
        return [row("large.cpu_seconds") / row("small.cpu_seconds") for row in rows]

    for bus, name in zip(listings.BUSES, ("SQLite", "NATS"), strict=True):
        work = f"100,000 asleep against as many waiting on {name}:"
        yield Target(f"{work} memory", "at most", 1.25, "times", partial(memory, bus))
        idle = partial(extra, bus, "idle_cpu_percent")
        yield Target(f"{work} idle CPU added", "at most", 0.5, "% of a core", idle)
        work = f"CPU for a function agent's 1,000 calls against 100 on {name}: `read`, `once`"
        yield Target(work, "at most", 12, "times", partial(growth, bus))


def _conversations(results: Results) -> Iterator[Target]:
    def delays(bus: str) -> list[float]:
        return [_figure(results, "first_text", bus, case, "median_ms") for case in chats.LISTENERS]

    def growth(bus: str, way: str) -> list[float]:
        figure = partial(_figure, results, "turns", bus, "clerk")
        keys = ("ms", "stored_kb", "prompt_kb")
        return [figure(f"{way}.large.{key}") / figure(f"{way}.small.{key}") for key in keys]

    for bus, name in zip(listings.BUSES, ("SQLite", "NATS"), strict=True):
        work = f"First streamed text on {name}, at the median: Python, the gateway"
        yield Target(work, "at most", 30, "ms", partial(delays, bus))
        for way, by in (("service", "in a service"), ("fresh", "by `team.run`")):
            work = f"A turn after 1,000 against 10, on {name} {by}: time, storage, prompts"
            yield Target(work, "at most", 1.25, "times", partial(growth, bus, way))


def _memory(results: Results) -> Iterator[Target]:
    def peaks(name: str, cases: tuple[str, ...], *paths: str) -> list[float]:
        return [
            max(_figure(results, name, bus, case, path) for case in cases for path in paths)
            for bus in ("callboard", "callboard:nats")
        ]

    unread = partial(peaks, "streams", ("journal", "value", "text", "chats"), "mb")
    yield Target("100 event streams that nobody reads: SQLite, NATS", "under", 200, "MB", unread)
    ways = ("command.peak_mb", "post.peak_mb")
    largest = partial(peaks, "inputs", ("records", "numbers", "string", "tiny objects"), *ways)
    yield Target("Peak memory with a 63 MB input: SQLite, NATS", "under", 2000, "MB", largest)


def _under_strain(results: Results) -> Iterator[Target]:
    figure, buses = partial(_figure, results), ("callboard", "callboard:nats_always")
    limits = ("retry_after", "throttled")

    def failed(*cases: str) -> list[float]:
        return [sum(figure("outages", bus, case, "failed") for case in cases) for bus in buses]

    def ratios(name: str, cases: tuple[str, ...], top: str, bottom: str) -> list[float]:
        rows = [partial(figure, name, bus, case) for bus in buses for case in cases]
        return [row(top) / row(bottom) for row in rows]

    work = "Rows lost to 10 s of 503s, or to a rate limit: SQLite, NATS"
    yield Target(work, "at most", 0, "", partial(failed, "down", *limits))
    work = "Rows lost to other inputs' or another tenant's errors: SQLite, NATS"
    yield Target(work, "at most", 0, "", partial(failed, "model", "tool", "tenant"))
    work = "Time under a rate limit against the least: with and without Retry-After, on each bus"
    slowness = partial(ratios, "outages", limits, "seconds", "least_seconds")
    yield Target(work, "at most", 1.25, "times", slowness)
    yield Target(
        "Requests refused in those four runs",
        *("under", 15, "%"),
        lambda: [100 * share for share in ratios("outages", limits, "refused", "calls")],
    )
    yield Target(
        "The freed slot that a task behind a batch of 1,000 gets: SQLite, NATS",
        *("at most", 1, ""),
        lambda: [figure("sharing", bus, "clerk", "batch.place") for bus in buses],
    )
    work = "Entries for 200 messages queued in a session against 20: SQLite, NATS"
    growth = partial(ratios, "sharing", ("clerk",), "large.entries", "small.entries")
    yield Target(work, "at most", 11, "times", growth)


def targets(results: Results) -> str:
    rows = []
    aims = (
        *_beside_peers(results),
        *_at_scale(results),
        *_long_work(results),
        *_conversations(results),
        *_memory(results),
        *_under_strain(results),
    )
    for work, comparison, bound, unit, values in aims:
        reach = f"{comparison} {bound:g} {unit}".strip()
        try:
            measured = values()
        except KeyError:
            rows.append([work, reach, "", "not measured"])
            continue
        met = [_WORDS[comparison](value, bound) for value in measured]
        verdict = "yes" if all(met) else f"**{sum(met)} of {len(met)}**" if any(met) else "**no**"
        rows.append([work, reach, ", ".join(map(cell, measured)), verdict])
    return table(["Work", "Reach", "Measured", "Met"], rows)
