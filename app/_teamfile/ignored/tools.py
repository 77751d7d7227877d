"""A tool's settings that its kind leaves unused. Those of another kind are errors."""

from collections.abc import Iterator

from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.contracts.team import ToolSpec

_BRAVE_MAX_RESULTS = 20
# The agent does the work of these two itself, so nothing that surrounds a call applies.
_UNUSED_BY = {
    "ask_human": ("timeout", "retries", "cache", "stale", "breaker"),
    "read_ref": ("description", "timeout", "retries", "cache", "stale"),
}


def ignored(definition: Definition) -> Iterator[Finding]:
    for name in definition.spec.tools:
        for key, cause in _causes(definition.tool_spec(name)):
            yield Finding(("tools", name, key), cause)


def _causes(tool: ToolSpec) -> Iterator[tuple[str, str]]:
    if unused := _UNUSED_BY.get(tool.builtin or ""):
        for key in (*unused, *["effect"] * (tool.effect != "read")):
            if getattr(tool, key):
                waits = (tool.builtin, key) == ("ask_human", "timeout")
                cure = "To limit the wait, give the task a `deadline`." if waits else "Remove it."
                yield key, f"{tool.builtin} does not use `{key}`. {cure}"
    if tool.provider == "searxng" and tool.api_key_env:
        yield (
            "api_key_env",
            "SearXNG is sent no key, so `api_key_env` is not used. Remove it. A user and "
            "password can go in `url`.",
        )
    if tool.provider == "brave" and (tool.max_results or 0) > _BRAVE_MAX_RESULTS:
        yield (
            "max_results",
            f"Brave gives at most {_BRAVE_MAX_RESULTS} results. Lower `max_results`.",
        )
