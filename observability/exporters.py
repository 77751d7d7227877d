"""OpenTelemetry's exporters, set up from a mapping: a team's `.env` is not in `os.environ`."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, MetricExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter

from callboard.contracts.errors import missing_extra
from callboard.observability.settings import (
    Env,
    Signal,
    choice,
    is_true,
    number,
    otlp_variable,
    pairs,
)

DEFAULT_TIMEOUT_SECONDS = 3.0
GRPC_PORT, HTTP_PORT = 4317, 4318
_OTLP_CLASSES = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}


def span_exporter(name: str, env: Env) -> SpanExporter:
    if choice("OTEL_TRACES_EXPORTER", name, ("otlp", "zipkin", "console")) == "otlp":
        return cast(SpanExporter, _Otlp(env, "traces").exporter())
    if name == "zipkin":
        return _zipkin(env)
    return ConsoleSpanExporter(out=sys.stderr, formatter=_json_line)


def metric_exporter(name: str, env: Env, max_seconds: float) -> MetricExporter:
    if name == "otlp":
        return cast(MetricExporter, _Otlp(env, "metrics", max_seconds).exporter())
    return ConsoleMetricExporter(sys.stderr, _json_line)


def deliver(make: Callable[[], Any], batches: Iterable[object]) -> str | None:
    """Export the batches, blocking. Return the reason if the exporter failed."""
    try:
        exporter = make()
        try:
            taken = all(exporter.export(batch).name == "SUCCESS" for batch in batches)
        finally:
            exporter.shutdown()
    except (OSError, ValueError) as error:
        return type(error).__name__  # The error's text may quote the endpoint and its password.
    return None if taken else "the collector did not take it"


def resource(env: Env, defaults: dict[str, str]) -> Resource:
    attributes = defaults | pairs(env, "OTEL_RESOURCE_ATTRIBUTES")
    if service := env.get("OTEL_SERVICE_NAME", "").strip():
        attributes["service.name"] = service
    return Resource(attributes)


@dataclass(frozen=True)
class _Otlp:
    env: Env
    signal: Signal
    max_seconds: float = math.inf

    def exporter(self) -> Any:
        transport, options = ("grpc", self._grpc()) if self._is_grpc() else ("http", self._http())
        module, name = _OTLP_CLASSES[self.signal]
        library = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}")
        headers = pairs(self.env, self._variable("HEADERS"))
        return getattr(library, name)(
            headers={name.lower(): value for name, value in headers.items()},
            timeout=min(_timeout_seconds(self.env, self._variable("TIMEOUT")), self.max_seconds),
            **options,
        )

    def _is_grpc(self) -> bool:
        port = urlsplit("//" + self._get("ENDPOINT").split("//")[-1]).port
        usual = "grpc" if port == GRPC_PORT else "http/protobuf"
        return self._choice("PROTOCOL", usual, "http/protobuf", "grpc") == "grpc"

    def _http(self) -> dict[str, object]:
        from opentelemetry.exporter.otlp.proto.http import Compression

        url = self._get("ENDPOINT") or f"http://localhost:{HTTP_PORT}"
        for_all_signals = self._variable("ENDPOINT") == "OTEL_EXPORTER_OTLP_ENDPOINT"
        return {
            "endpoint": f"{url.rstrip('/')}/v1/{self.signal}" if for_all_signals else url,
            "certificate_file": self._get("CERTIFICATE") or None,
            "client_key_file": self._get("CLIENT_KEY") or None,
            "client_certificate_file": self._get("CLIENT_CERTIFICATE") or None,
            "compression": Compression.Gzip if self._gzips() else Compression.NoCompression,
        }

    def _grpc(self) -> dict[str, object]:
        from grpc import Compression, ssl_channel_credentials  # type: ignore[import-untyped]

        address = self._get("ENDPOINT") or f"http://localhost:{GRPC_PORT}"
        paths = map(self._get, ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"))
        pems = [Path(path).read_bytes() if path else None for path in paths]
        return {
            "endpoint": address,
            "insecure": address.startswith("http://") or is_true(self._get("INSECURE")),
            "credentials": ssl_channel_credentials(*pems),
            "compression": Compression.Gzip if self._gzips() else Compression.NoCompression,
        }

    def _gzips(self) -> bool:
        return self._choice("COMPRESSION", "none", "gzip", "none") == "gzip"

    def _choice(self, name: str, default: str, *valid: str) -> str:
        return choice(self._variable(name), self._get(name) or default, valid)

    def _get(self, name: str) -> str:
        return self.env.get(self._variable(name), "").strip()

    def _variable(self, name: str) -> str:
        return otlp_variable(self.env, self.signal, name)


def _zipkin(env: Env) -> SpanExporter:
    try:
        from opentelemetry.exporter.zipkin.json import ZipkinExporter
    except ImportError:
        raise missing_extra("zipkin", "OTEL_TRACES_EXPORTER=zipkin") from None

    timeout = _timeout_seconds(env, "OTEL_EXPORTER_ZIPKIN_TIMEOUT")
    endpoint = env.get("OTEL_EXPORTER_ZIPKIN_ENDPOINT") or None
    return ZipkinExporter(endpoint=endpoint, timeout=max(round(timeout), 1))


def _json_line(data: Any) -> str:
    return f"{data.to_json(indent=None)}\n"


def _timeout_seconds(env: Env, variable: str) -> float:
    """Read a timeout in either unit: the standard has milliseconds, Python's exporters seconds."""
    value = number(env, variable, 0) or DEFAULT_TIMEOUT_SECONDS
    return value if value < 100 else value / 1000
