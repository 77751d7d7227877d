"""The built-ins `read_ref` and `ask_human`, whose calls the agent handles itself."""

from functools import partial

from callboard.actors.tools.base import Issues, ToolKind
from callboard.contracts.team import ToolSpec


def _check(spec: ToolSpec) -> Issues:
    if spec.approval:
        yield ("approval",), f"{spec.builtin} does not act, and takes no `approval`. Remove it."


def _ignored(also_unused: str, spec: ToolSpec, timeout_advice: str = "Remove it.") -> Issues:
    """No function is called, so the settings for running one do not apply."""
    for key in ("timeout", "retries", "cache", "stale", "poll", also_unused, "effect"):
        if getattr(spec, key) and (key, spec.effect) != ("effect", "read"):
            advice = timeout_advice if key == "timeout" else "Remove it."
            yield (key,), f"{spec.builtin} does not use `{key}`. {advice}"


READ_REF = ToolKind("read", check=_check, ignored=partial(_ignored, "description"))
ASK_HUMAN = ToolKind(
    "read",
    check=_check,
    ignored=partial(
        _ignored, "breaker", timeout_advice="To limit the wait, give the task a `deadline`."
    ),
)
