"""The standard OTEL_* variables, read without importing OpenTelemetry."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

from callboard.contracts.errors import CallboardError
from callboard.contracts.values import suggestion

Env = Mapping[str, str]
Signal = Literal["traces", "metrics"]
DEFAULT_INTERVAL_MILLISECONDS = 60_000
_EXPORTER, _ENDPOINT = "OTEL_METRICS_EXPORTER", "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"


def is_true(value: str | None) -> bool:
    return (value or "").strip().lower() == "true"


def otlp_variable(env: Env, signal: Signal, name: str) -> str:
    """Return the name of the signal's own variable if that is set, else of the general one."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}"
    return own if env.get(own, "").strip() else f"OTEL_EXPORTER_OTLP_{name}"


def exporter_names(env: Env, signal: Signal = "traces") -> list[str]:
    if is_true(env.get("OTEL_SDK_DISABLED")):
        return []
    names = env.get(f"OTEL_{signal.upper()}_EXPORTER", "").lower().replace(",", " ").split()
    if not names and env.get(otlp_variable(env, signal, "ENDPOINT"), "").strip():
        return ["otlp"]
    return [name for name in dict.fromkeys(names) if name != "none"]


def tracing_enabled(env: Env) -> bool:
    """Whether `env` names somewhere to send traces."""
    return bool(exporter_names(env))


def choice(variable: str, value: str, valid: Collection[str]) -> str:
    if value not in valid:
        raise CallboardError("bad_setting", f"{variable} is {value!r}. {suggestion(value, valid)}")
    return value


def number(env: Env, variable: str, default: float) -> float:
    if not (text := env.get(variable, "").strip()):
        return default
    if not re.fullmatch(r"\d{1,15}\.?\d*|\.\d+", text):
        raise CallboardError("bad_setting", f"{variable} is {text!r}. Give a number, 0 or more.")
    return float(text)


def pairs(env: Env, variable: str) -> dict[str, str]:
    """Parse `name=value` pairs. The error does not quote the text, which may hold a key."""
    parts = [part.partition("=") for part in env.get(variable, "").split(",") if part.strip()]
    found = {name.strip(): unquote(value).strip() for name, _, value in parts}
    if not all(equals for _, equals, _ in parts) or not "".join(found.values()).isprintable():
        raise CallboardError("bad_setting", f"{variable} must read name=value,name=value.")
    return found


@dataclass(frozen=True)
class MetricsSettings:
    exporters: tuple[str, ...]
    interval_seconds: float
    asked_for: bool
    """False if only the endpoint for all signals is set. That collector may not take metrics."""
    env: Env = field(repr=False)


def metrics_settings(env: Env) -> MetricsSettings | None:
    """Return the settings, or None if `env` names nowhere to send metrics."""
    names = exporter_names(env, "metrics")
    for name in names:
        choice(_EXPORTER, name, ("otlp", "console", "prometheus", "none"))
    # Prometheus is sent nothing: the gateway always has /metrics.
    if not (exporters := tuple(name for name in names if name != "prometheus")):
        return None
    interval = number(env, "OTEL_METRIC_EXPORT_INTERVAL", 0) or DEFAULT_INTERVAL_MILLISECONDS
    asked_for = any(env.get(variable, "").strip() for variable in (_EXPORTER, _ENDPOINT))
    return MetricsSettings(exporters, interval / 1000, asked_for, env)
