"""The metrics, and the counting of journal entries.

An entry is counted by the one process whose append stored it. So a replay, a takeover or a
duplicate, which only read entries, count nothing.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

from cachetools import LRUCache

from callboard.contracts.entries import Entry
from callboard.contracts.events import assignment as agent
from callboard.contracts.events import task as router
from callboard.contracts.messages import ROUTER, SYSTEM_ACTORS
from callboard.contracts.signals import Count, Heartbeat, Signal
from callboard.contracts.status import ENDED
from callboard.contracts.usage import Usage

BUCKET_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600, 21600, 86400)
UNKNOWN_FLOW = "(unknown)"
ENDINGS_REMEMBERED = 10_000


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "histogram", "gauge"]
    labels: tuple[str, ...]
    help: str


TASKS = Metric("callboard_tasks_total", "counter", ("flow", "status"), "Tasks that have ended.")
DURATION = Metric(
    "callboard_task_duration_seconds",
    "histogram",
    ("flow",),
    "From a task's opening to its end, waits for people included.",
)
MODEL_CALLS = Metric(
    "callboard_model_calls_total", "counter", ("agent", "outcome"), "Model calls that have ended."
)
TOKENS = Metric(
    "callboard_tokens_total", "counter", ("agent", "direction"), "Tokens that models have reported."
)
CACHED_TOKENS = Metric(
    "callboard_cached_tokens_total", "counter", ("agent",), "Input tokens read from a cache."
)
REASONING_TOKENS = Metric(
    "callboard_reasoning_tokens_total", "counter", ("agent",), "Output tokens spent on reasoning."
)
UNREPORTED_CALLS = Metric(
    "callboard_unreported_calls_total",
    "counter",
    ("agent",),
    "Model calls that were cut off, and perhaps billed.",
)
COST = Metric("callboard_cost_usd_total", "counter", ("agent",), "Cost of priced model calls.")
RETRIES = Metric("callboard_retries_total", "counter", ("agent", "kind"), "Retries decided on.")
TAKEOVERS = Metric(
    "callboard_takeovers_total", "counter", ("actor",), "Interrupted work that was taken over."
)
QUEUE_DEPTH = Metric(
    "callboard_queue_depth", "gauge", ("actor",), "Messages that no replica has taken yet."
)
REPLICAS = Metric("callboard_replicas", "gauge", ("actor",), "Replicas with a recent heartbeat.")
DEAD_LETTERS = Metric("callboard_dead_letters", "gauge", ("actor",), "Dead letters kept.")
BREAKER_STATE = Metric(
    "callboard_breaker_state", "gauge", ("breaker",), "0 closed, 1 half-open, 2 open."
)
WAITING_APPROVALS = Metric(
    "callboard_waiting_approvals", "gauge", (), "Questions that tasks need a person to answer."
)
HEALTHY = Metric("callboard_healthy", "gauge", (), "1 if there is no problem, and else 0.")
PROBLEM = Metric(
    "callboard_problem", "gauge", ("kind", "subject"), "1 while `callboard health` names it."
)

_OF_AN_AGENT: dict[Metric, list[tuple[str, ...]]] = {
    MODEL_CALLS: [("answered", "failed", "lost")],
    TOKENS: [("input", "output")],
    CACHED_TOKENS: [],
    REASONING_TOKENS: [],
    UNREPORTED_CALLS: [],
    COST: [],
    RETRIES: [("model", "tool", "output")],
    TAKEOVERS: [],
}
_Key = tuple[str, tuple[str, ...]]


class Sample(NamedTuple):
    metric: Metric
    labels: dict[str, str]
    value: float
    time: float
    since: float = 0
    buckets: tuple[int, ...] = ()


class Tally:
    """One process's totals, for each of its actors."""

    def __init__(self) -> None:
        self._totals: dict[str, dict[_Key, float]] = defaultdict(lambda: defaultdict(float))
        self._buckets: dict[_Key, list[int]] = defaultdict(lambda: list(_EMPTY))
        self._endings = LRUCache[str, tuple[str, float]](ENDINGS_REMEMBERED)

    def expect_end(self, task: str, flow: str | None, opened_at: float) -> None:
        """Remember the task's flow and start.

        Only the replica that stores its end will count it.
        """
        self._endings[task] = (flow or UNKNOWN_FLOW, opened_at)

    def add(self, entry: Entry) -> None:
        """Call once for each entry that this process has appended."""
        totals = self._totals[entry.actor]
        if entry.takeover:
            totals[TAKEOVERS.name, ()] += 1
        for event in entry.events:
            if count := _COUNTED.get(type(event)):
                for metric, labels, amount in count(event):
                    totals[metric.name, labels] += amount
            elif type(event) is router.TaskEnded:
                flow, opened_at = self._endings.pop(entry.task, (UNKNOWN_FLOW, entry.time))
                seconds, key = max(entry.time - opened_at, 0), (DURATION.name, (flow,))
                totals[TASKS.name, (flow, event.status)] += 1
                totals[key] += seconds
                self._buckets[key][bisect_left(BUCKET_SECONDS, seconds)] += 1

    def counts(self, actor: str) -> tuple[Count, ...]:
        return tuple(
            Count(*key, round(value, 9), tuple(self._buckets.get(key, ())))
            for key, value in self._totals[actor].items()
        )


_EMPTY = (0,) * (len(BUCKET_SECONDS) + 1)
_Amounts = list[tuple[Metric, tuple[str, ...], float]]


def _spent(usage: Usage) -> _Amounts:
    return [
        (TOKENS, ("input",), usage.input_tokens),
        (TOKENS, ("output",), usage.output_tokens),
        (CACHED_TOKENS, (), usage.cached_tokens),
        (REASONING_TOKENS, (), usage.reasoning_tokens),
        (COST, (), usage.usd or 0),
    ]


def _failed(event: agent.ModelFailed) -> _Amounts:
    unreported: _Amounts = [(UNREPORTED_CALLS, (), 1)] if event.fault.maybe_billed else []
    return [(MODEL_CALLS, ("failed",), 1), *(_spent(event.usage) if event.usage else unreported)]


_COUNTED: dict[type, Callable[[Any], _Amounts]] = {
    agent.ModelAnswered: lambda event: [(MODEL_CALLS, ("answered",), 1), *_spent(event.usage)],
    agent.ModelFailed: _failed,
    agent.ModelLost: lambda event: [(MODEL_CALLS, ("lost",), 1), (UNREPORTED_CALLS, (), 1)],
    agent.ModelSettled: lambda event: _spent(event.usage),  # Already counted as a lost call.
    agent.Paused: lambda event: [(RETRIES, ("tool" if event.call else "model",), 1)],
    agent.ReplyRefused: lambda event: [(RETRIES, ("output",), 1)],
}


def samples_of(signal: Signal, beat: Heartbeat, flows: Collection[str]) -> Iterator[Sample]:
    """Yield a heartbeat's samples, only for the series that belong to its sender.

    A series with no count yet is 0, or Prometheus would miss its first increase.
    """
    actor, kinds = signal.sender, _series_of(signal.sender, flows)
    reported = {(count.metric, count.labels): count for count in beat.counts}
    for metric, choices in kinds.items():
        own = () if metric in (TASKS, DURATION) else (actor,)
        empty = _EMPTY if metric is DURATION else ()
        counted = (labels for name, labels in reported if name == metric.name)
        for labels in dict.fromkeys([*product(*choices), *counted]):
            count = reported.get((metric.name, labels)) or Count(metric.name, labels, 0, empty)
            if len(labels) == len(choices) and len(count.buckets) == len(empty):
                named = dict(zip(metric.labels, (*own, *labels), strict=True))
                named["replica"] = signal.replica
                yield Sample(metric, named, count.value, signal.time, beat.started, count.buckets)


def _series_of(actor: str, flows: Collection[str]) -> Mapping[Metric, Sequence[Collection[str]]]:
    if actor == ROUTER:
        return {TASKS: [flows, ENDED], DURATION: [flows], TAKEOVERS: []}
    return {TAKEOVERS: []} if actor in SYSTEM_ACTORS else _OF_AN_AGENT


def by_metric(samples: Iterable[Sample]) -> dict[Metric, list[Sample]]:
    grouped: dict[Metric, list[Sample]] = defaultdict(list)
    for sample in samples:
        grouped[sample.metric].append(sample)
    return grouped
