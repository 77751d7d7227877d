"""The standard OTEL_* variables, read without importing OpenTelemetry."""

import re
from collections.abc import Collection, Mapping
from urllib.parse import unquote

from callboard.contracts.errors import CallboardError
from callboard.contracts.values import suggestion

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


def choice(variable: str, value: str, valid: Collection[str]) -> str:
    if value not in valid:
        raise CallboardError("bad_setting", f"{variable} is {value!r}. {suggestion(value, valid)}")
    return value


def number(variable: str, text: str | None, default: float) -> float:
    if not text:
        return default
    if not re.fullmatch(r"\s*(\d{1,15}\.?\d*|\.\d+)\s*", text):
        raise CallboardError("bad_setting", f"{variable} is {text!r}. Give a number, 0 or more.")
    return float(text)


def pairs(variable: str, text: str | None) -> dict[str, str]:
    """The error does not quote the text, which may hold a key."""
    parts = [part.partition("=") for part in (text or "").split(",") if part.strip()]
    found = {name.strip(): unquote(value).strip() for name, _, value in parts}
    if not all(equals for _, equals, _ in parts) or not "".join(found.values()).isprintable():
        raise CallboardError("bad_setting", f"{variable} must read name=value,name=value.")
    return found
