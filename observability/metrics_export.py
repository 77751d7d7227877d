"""Sends samples with OpenTelemetry's exporters, under the names that Prometheus is given."""

import logging
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import urlsplit

from opentelemetry.sdk.metrics import export as otel
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from callboard.contracts.errors import CallboardError
from callboard.observability.exporters import GRPC_PORT, otlp_headers, timeout_seconds, uses_gzip
from callboard.observability.metrics import BUCKET_SECONDS, Metric, Sample, by_metric
from callboard.observability.metrics_settings import MetricsSettings
from callboard.observability.settings import Env, choice, is_true, otlp_setting, pairs

UNASKED_TIMEOUT_SECONDS = 0.75
"""Less than the exporters' first backoff, so that an absent collector does not delay an exit."""
_CUMULATIVE = otel.AggregationTemporality.CUMULATIVE

# The exporters log each refusal, some with the endpoint. Here the caller decides what to say.
_sending = ContextVar("sending_metrics", default=False)
for _name in ("http.metric_exporter", "grpc.exporter"):
    _logger = logging.getLogger(f"opentelemetry.exporter.otlp.proto.{_name}")
    _logger.addFilter(lambda record: not _sending.get())


def send_metrics(team: str, samples: Iterable[Sample], settings: MetricsSettings) -> None:
    """Blocks. Raises CallboardError if they were not taken."""
    metrics = [_metric(metric, own, team) for metric, own in by_metric(samples).items()]
    scope = otel.ScopeMetrics(InstrumentationScope("callboard"), metrics, "")
    data = otel.MetricsData([otel.ResourceMetrics(_resource(team, settings.env), [scope], "")])
    token = _sending.set(True)
    try:
        faults = [fault for name in settings.exporters if (fault := _send(name, data, settings))]
    finally:
        _sending.reset(token)
    if faults:
        raise CallboardError(
            "export_failed",
            f"Could not send metrics ({faults[0]}). Check that the collector is running and takes "
            "metrics, or set OTEL_METRICS_EXPORTER=none.",
        )


def _send(name: str, data: otel.MetricsData, settings: MetricsSettings) -> str | None:
    try:
        exporter = _otlp(settings) if name == "otlp" else _console()
        try:
            taken = exporter.export(data) is otel.MetricExportResult.SUCCESS
        finally:
            exporter.shutdown()
    except (OSError, ValueError) as error:
        return type(error).__name__  # Its text may quote the endpoint, password and all.
    return None if taken else "the collector did not take them"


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


def _resource(team: str, env: Env) -> Resource:
    attributes = {"service.name": "callboard", "service.namespace": team}
    attributes |= pairs("OTEL_RESOURCE_ATTRIBUTES", env.get("OTEL_RESOURCE_ATTRIBUTES"))
    if service := env.get("OTEL_SERVICE_NAME"):
        attributes["service.name"] = service
    return Resource(attributes)


def _otlp(settings: MetricsSettings) -> otel.MetricExporter:
    env = settings.env
    address = otlp_setting(env, "ENDPOINT") or ""
    timeout = timeout_seconds("OTEL_EXPORTER_OTLP_TIMEOUT", otlp_setting(env, "TIMEOUT"))
    timeout = timeout if settings.asked_for else min(timeout, UNASKED_TIMEOUT_SECONDS)
    on_grpc_port = urlsplit("//" + address.split("//")[-1]).port == GRPC_PORT
    protocol = otlp_setting(env, "PROTOCOL") or ("grpc" if on_grpc_port else "http/protobuf")
    if choice("OTEL_EXPORTER_OTLP_PROTOCOL", protocol, ("http/protobuf", "grpc")) == "grpc":
        return _otlp_grpc(env, address or f"http://localhost:{GRPC_PORT}", timeout)
    url = settings.url or (address or "http://localhost:4318").rstrip("/") + "/v1/metrics"
    return _otlp_http(env, url, timeout)


def _otlp_http(env: Env, url: str, timeout: float) -> otel.MetricExporter:
    from opentelemetry.exporter.otlp.proto.http import Compression
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

    return OTLPMetricExporter(
        endpoint=url,
        certificate_file=otlp_setting(env, "CERTIFICATE"),
        client_key_file=otlp_setting(env, "CLIENT_KEY"),
        client_certificate_file=otlp_setting(env, "CLIENT_CERTIFICATE"),
        headers=otlp_headers(env),
        timeout=timeout,
        compression=Compression.Gzip if uses_gzip(env) else Compression.NoCompression,
    )


def _otlp_grpc(env: Env, address: str, timeout: float) -> otel.MetricExporter:
    import grpc  # type: ignore[import-untyped]
    from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter

    paths = [otlp_setting(env, n) for n in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")]
    return OTLPMetricExporter(
        endpoint=address,
        insecure=address.startswith("http://") or is_true(otlp_setting(env, "INSECURE")),
        credentials=grpc.ssl_channel_credentials(*(p and Path(p).read_bytes() for p in paths)),
        headers=otlp_headers(env),
        timeout=timeout,
        compression=grpc.Compression.Gzip if uses_gzip(env) else grpc.Compression.NoCompression,
    )


def _console() -> otel.MetricExporter:
    return otel.ConsoleMetricExporter(sys.stderr, lambda data: data.to_json(indent=None) + "\n")
