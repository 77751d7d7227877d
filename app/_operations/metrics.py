"""The team's metrics as Prometheus text."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric as Family

from callboard._operations.health import BUS_DOWN, unless_bus_down
from callboard._tasks.service import TaskService
from callboard.actors.watchdog.readings import read_metrics
from callboard.bus.base import BusError
from callboard.observability.metrics import BUCKET_SECONDS, Sample, by_metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = [*(str(float(seconds)) for seconds in BUCKET_SECONDS), "+Inf"]


async def exposition(tasks: TaskService) -> bytes:
    tasks.access.require("monitor")
    deployment = tasks.deployment
    reading = read_metrics(tasks.connection.signed, deployment.definition, deployment.plans)
    if (samples := await unless_bus_down(tasks, reading)) is None:
        raise BusError("bus_unreachable", BUS_DOWN)
    return generate_latest(_Scrape(deployment.name, samples))


@dataclass
class _Scrape:
    team: str
    samples: list[Sample]

    def collect(self) -> Iterator[Family]:
        for metric, samples in by_metric(self.samples).items():
            family = Family(metric.name.removesuffix("_total"), metric.help, metric.kind)
            for sample in samples:
                labels = {"team": self.team, **sample.labels}
                if metric.kind == "histogram":
                    _add_histogram(family, labels, sample)
                else:
                    family.add_sample(metric.name, labels, sample.value)
            yield family


def _add_histogram(family: Family, labels: dict[str, str], sample: Sample) -> None:
    for bound, count in zip(_BOUNDS, accumulate(sample.buckets), strict=True):
        family.add_sample(f"{family.name}_bucket", {**labels, "le": bound}, count)
    family.add_sample(f"{family.name}_count", labels, sum(sample.buckets))
    family.add_sample(f"{family.name}_sum", labels, sample.value)
