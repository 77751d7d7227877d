"""What the standard OTEL_* variables say of metrics, read without importing OpenTelemetry."""

from dataclasses import dataclass, field

from callboard.observability.settings import Env, choice, exporter_names, number

DEFAULT_INTERVAL_MILLISECONDS = 60_000
_EXPORTER, _ENDPOINT = "OTEL_METRICS_EXPORTER", "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"


@dataclass(frozen=True)
class MetricsSettings:
    exporters: tuple[str, ...]
    interval_seconds: float
    asked_for: bool
    """False if only the endpoint for all signals is set. That collector may not take metrics."""
    env: Env = field(repr=False)


def metrics_settings(env: Env) -> MetricsSettings | None:
    """None if `env` names nowhere to send metrics."""
    names = exporter_names(env, "metrics")
    for name in names:
        choice(_EXPORTER, name, ("otlp", "console", "prometheus", "none"))
    # Prometheus is sent nothing: the gateway always has /metrics.
    if not (exporters := tuple(name for name in names if name != "prometheus")):
        return None
    interval = number(env, "OTEL_METRIC_EXPORT_INTERVAL", 0) or DEFAULT_INTERVAL_MILLISECONDS
    asked_for = any(env.get(variable, "").strip() for variable in (_EXPORTER, _ENDPOINT))
    return MetricsSettings(exporters, interval / 1000, asked_for, env)
