"""Sends samples with OpenTelemetry's exporters, under the names that Prometheus is given."""

import logging
import math
from collections.abc import Iterable
from contextvars import ContextVar
from functools import partial

from opentelemetry.sdk.metrics import export as otel
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from callboard.contracts.errors import CallboardError
from callboard.observability.exporters import deliver, metric_exporter, resource
from callboard.observability.metrics import BUCKET_SECONDS, Metric, Sample, by_metric
from callboard.observability.settings import MetricsSettings

UNASKED_TIMEOUT_SECONDS = 0.75
"""Less than the exporters' first backoff, so that an absent collector does not delay an exit."""
_CUMULATIVE = otel.AggregationTemporality.CUMULATIVE

# Silence the exporters' own error logs, which may quote the endpoint. The caller reports errors.
_sending = ContextVar("sending_metrics", default=False)
for _name in ("http.metric_exporter", "grpc.exporter"):
    _logger = logging.getLogger(f"opentelemetry.exporter.otlp.proto.{_name}")
    _logger.addFilter(lambda record: not _sending.get())


def send_metrics(team: str, samples: Iterable[Sample], settings: MetricsSettings) -> None:
    """Send the samples, blocking. Raises CallboardError if an exporter fails."""
    metrics = [_metric(metric, own, team) for metric, own in by_metric(samples).items()]
    scope = otel.ScopeMetrics(InstrumentationScope("callboard"), metrics, "")
    source = resource(settings.env, {"service.name": "callboard", "service.namespace": team})
    data = otel.MetricsData([otel.ResourceMetrics(source, [scope], "")])
    seconds = math.inf if settings.asked_for else UNASKED_TIMEOUT_SECONDS
    makers = [partial(metric_exporter, name, settings.env, seconds) for name in settings.exporters]
    token = _sending.set(True)
    try:
        faults = [fault for make in makers if (fault := deliver(make, [data]))]
    finally:
        _sending.reset(token)
    if faults:
        raise CallboardError(
            "export_failed",
            f"Could not send metrics ({faults[0]}). Check that the collector is running and takes "
            "metrics, or set OTEL_METRICS_EXPORTER=none.",
        )


def _metric(metric: Metric, samples: list[Sample], team: str) -> otel.Metric:
    points = [({"team": team, **s.labels}, int(s.since * 1e9), int(s.time * 1e9)) for s in samples]
    data: otel.Sum | otel.Gauge | otel.Histogram
    if metric.kind == "histogram":
        spreads = [
            otel.HistogramDataPoint(
                *point, sum(s.buckets), s.value, s.buckets, BUCKET_SECONDS, None, None
            )
            for point, s in zip(points, samples, strict=True)
        ]
        data = otel.Histogram(spreads, _CUMULATIVE)
    else:
        numbers = [
            otel.NumberDataPoint(*point, float(s.value))
            for point, s in zip(points, samples, strict=True)
        ]
        counter = metric.kind == "counter"
        data = otel.Sum(numbers, _CUMULATIVE, is_monotonic=True) if counter else otel.Gauge(numbers)
    return otel.Metric(metric.name, metric.help, "", data)
