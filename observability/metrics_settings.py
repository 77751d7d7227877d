"""What the standard OTEL_* variables say of metrics, read without importing OpenTelemetry."""

from dataclasses import dataclass, field

from callboard.observability.settings import Env, choice, is_true, number

DEFAULT_INTERVAL_MILLISECONDS = 60_000
_GENERAL, _SPECIFIC = "OTEL_EXPORTER_OTLP_", "OTEL_EXPORTER_OTLP_METRICS_"
_SERVED = ("none", "prometheus")
"""Nothing to push: the gateway always has /metrics."""


@dataclass(frozen=True)
class MetricsSettings:
    exporters: tuple[str, ...]
    interval_seconds: float
    asked_for: bool
    """False if only the endpoint for all signals is set. That collector may not take metrics."""
    url: str | None = field(repr=False)
    """The endpoint for metrics alone, to which no path is added."""
    env: Env = field(repr=False)
    """With the `_METRICS_` variables in place of the general ones, and no `_TRACES_` ones."""


def metrics_settings(env: Env) -> MetricsSettings | None:
    """None if `env` names nowhere to send metrics."""
    given = {k: v.strip() for k, v in env.items() if k.startswith("OTEL_") and v.strip()}
    if is_true(given.get("OTEL_SDK_DISABLED")):
        return None
    own = {k: v for k, v in given.items() if "_TRACES_" not in k}
    own |= {k.replace(_SPECIFIC, _GENERAL): v for k, v in given.items() if k.startswith(_SPECIFIC)}
    named = given.get("OTEL_METRICS_EXPORTER", "").lower().replace(",", " ").split()
    for name in named:
        choice("OTEL_METRICS_EXPORTER", name, ("otlp", "console", *_SERVED))
    names = named or (["otlp"] if f"{_GENERAL}ENDPOINT" in own else [])
    exporters = tuple(name for name in dict.fromkeys(names) if name not in _SERVED)
    if not exporters:
        return None
    variable, url = "OTEL_METRIC_EXPORT_INTERVAL", given.get(f"{_SPECIFIC}ENDPOINT")
    interval = number(variable, given.get(variable), 0) or DEFAULT_INTERVAL_MILLISECONDS
    return MetricsSettings(exporters, interval / 1000, bool(named or url), url, own)
