"""The standard OTEL_* variables, read without importing OpenTelemetry."""

from collections.abc import Mapping

Env = Mapping[str, str]


def is_true(value: str | None) -> bool:
    return (value or "").strip().lower() == "true"


def otlp_setting(env: Env, name: str) -> str | None:
    """The variable for traces, else the one for all signals. An empty one counts as unset."""
    specific, general = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return env.get(specific, "").strip() or env.get(general, "").strip() or None


def exporter_names(env: Env) -> list[str]:
    if is_true(env.get("OTEL_SDK_DISABLED")):
        return []
    names = env.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if not names and otlp_setting(env, "ENDPOINT"):
        return ["otlp"]
    return [name for name in dict.fromkeys(names) if name != "none"]


def tracing_enabled(env: Env) -> bool:
    """Whether `env` names somewhere to send traces."""
    return bool(exporter_names(env))


def captures_content(env: Env) -> bool:
    return is_true(env.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"))
