"""The team's metrics as Prometheus text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric as Family

from callboard._client import Client
from callboard.actors.watchdog.readings import read_metrics
from callboard.observability.metrics import BUCKET_SECONDS, Sample, by_metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = [*(str(float(seconds)) for seconds in BUCKET_SECONDS), "+Inf"]


async def exposition(client: Client, actors: Sequence[str]) -> bytes:
    desk = client._desk
    desk.require("read")
    samples = await read_metrics(desk.post, actors, client._flows)
    return generate_latest(_Scrape(desk.post.keys.team, samples))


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
