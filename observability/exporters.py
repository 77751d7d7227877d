"""OpenTelemetry's exporters, set up from a mapping: a team's `.env` is not in `os.environ`."""

import sys
from pathlib import Path
from urllib.parse import urlsplit

from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter

from callboard.contracts.errors import missing_extra
from callboard.observability.settings import Env, choice, is_true, number, otlp_setting, pairs

DEFAULT_TIMEOUT_SECONDS = 3.0
GRPC_PORT = 4317


def make_exporter(name: str, env: Env) -> SpanExporter:
    makers = {"otlp": _otlp, "zipkin": _zipkin, "console": _console}
    return makers[choice("OTEL_TRACES_EXPORTER", name, makers)](env)


def _otlp(env: Env) -> SpanExporter:
    on_grpc_port = urlsplit("//" + _address(env).split("//")[-1]).port == GRPC_PORT
    protocol = otlp_setting(env, "PROTOCOL") or ("grpc" if on_grpc_port else "http/protobuf")
    makers = {"http/protobuf": _otlp_http, "grpc": _otlp_grpc}
    return makers[choice("OTEL_EXPORTER_OTLP_PROTOCOL", protocol, makers)](env)


def _address(env: Env) -> str:
    return otlp_setting(env, "ENDPOINT") or ""


def _otlp_http(env: Env) -> SpanExporter:
    from opentelemetry.exporter.otlp.proto.http import Compression
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    url = env.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "").strip()
    return OTLPSpanExporter(
        endpoint=url or (_address(env) or "http://localhost:4318").rstrip("/") + "/v1/traces",
        certificate_file=otlp_setting(env, "CERTIFICATE"),
        client_key_file=otlp_setting(env, "CLIENT_KEY"),
        client_certificate_file=otlp_setting(env, "CLIENT_CERTIFICATE"),
        headers=otlp_headers(env),
        timeout=timeout_seconds("OTEL_EXPORTER_OTLP_TIMEOUT", otlp_setting(env, "TIMEOUT")),
        compression=Compression.Gzip if uses_gzip(env) else Compression.NoCompression,
    )


def _otlp_grpc(env: Env) -> SpanExporter:
    import grpc  # type: ignore[import-untyped]
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    def pem(name: str) -> bytes | None:
        path = otlp_setting(env, name)
        return Path(path).read_bytes() if path else None

    address = _address(env) or f"http://localhost:{GRPC_PORT}"
    return OTLPSpanExporter(
        endpoint=address,
        insecure=address.startswith("http://") or is_true(otlp_setting(env, "INSECURE")),
        credentials=grpc.ssl_channel_credentials(
            pem("CERTIFICATE"), pem("CLIENT_KEY"), pem("CLIENT_CERTIFICATE")
        ),
        headers=otlp_headers(env),
        timeout=timeout_seconds("OTEL_EXPORTER_OTLP_TIMEOUT", otlp_setting(env, "TIMEOUT")),
        compression=grpc.Compression.Gzip if uses_gzip(env) else grpc.Compression.NoCompression,
    )


def _zipkin(env: Env) -> SpanExporter:
    try:
        from opentelemetry.exporter.zipkin.json import ZipkinExporter
    except ImportError:
        raise missing_extra("zipkin", "OTEL_TRACES_EXPORTER=zipkin") from None

    timeout = timeout_seconds(
        "OTEL_EXPORTER_ZIPKIN_TIMEOUT", env.get("OTEL_EXPORTER_ZIPKIN_TIMEOUT")
    )
    endpoint = env.get("OTEL_EXPORTER_ZIPKIN_ENDPOINT") or None
    return ZipkinExporter(endpoint=endpoint, timeout=max(round(timeout), 1))


def _console(env: Env) -> SpanExporter:
    return ConsoleSpanExporter(out=sys.stderr, formatter=lambda s: s.to_json(indent=None) + "\n")


def otlp_headers(env: Env) -> dict[str, str]:
    headers = pairs("OTEL_EXPORTER_OTLP_HEADERS", otlp_setting(env, "HEADERS"))
    return {name.lower(): value for name, value in headers.items()}


def uses_gzip(env: Env) -> bool:
    method = otlp_setting(env, "COMPRESSION") or "none"
    return choice("OTEL_EXPORTER_OTLP_COMPRESSION", method, ("gzip", "none")) == "gzip"


def timeout_seconds(variable: str, text: str | None) -> float:
    """The standard says milliseconds, and Python's own exporters read seconds. Both are in use."""
    value = number(variable, text, DEFAULT_TIMEOUT_SECONDS) or DEFAULT_TIMEOUT_SECONDS
    return value if value < 100 else value / 1000
