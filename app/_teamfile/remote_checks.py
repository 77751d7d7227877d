"""Finds the mistakes in an agent's `a2a`, and in the keys that go with it."""

from collections.abc import Iterator

from callboard._teamfile.problems import Finding
from callboard.actors.tools.base import HTTP_URL
from callboard.actors.tools.mcp_settings import check_headers
from callboard.contracts.team import AgentSpec

_DECIDED_THERE = (
    *("python", "model", "instructions", "tools", "delegates", "handoffs", "must_use"),
    *("max_steps", "max_children", "max_result_chars", "keep_rounds", "keep"),
)


def check_remote(name: str, agent: AgentSpec) -> Iterator[Finding]:
    """No message quotes a value, since any of them may be a secret."""
    where = ("agents", name)
    if agent.a2a is None:
        for key in ("headers", "skill"):
            if getattr(agent, key):
                yield Finding((*where, key), f"`{key}` is for a remote agent. Add `a2a`, its URL.")
        return
    if not HTTP_URL.fullmatch(agent.a2a):
        cause = "`a2a` is the remote agent's http:// or https:// URL, or that of its card."
        yield Finding((*where, "a2a"), cause)
    for key in _DECIDED_THERE:
        if getattr(agent, key) != AgentSpec.model_fields[key].default:
            cause = f"'{name}' is a remote agent, whose server does the work. Remove `{key}`."
            yield Finding((*where, key), cause)
    if agent.budget:
        cause = "A remote agent's spending is outside every budget. Remove it, or use `timeout`."
        yield Finding((*where, "budget"), cause)
    yield from (Finding((*where, *keys), cause) for keys, cause in check_headers(agent.headers))
