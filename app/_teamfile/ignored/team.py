"""Finds limits that can never be reached, and `.env` variables that are never read."""

import os
from collections.abc import Iterator

from callboard._teamfile.document import read_text, variables_in
from callboard._teamfile.ignored.roles import approvers_of
from callboard._teamfile.plans import DEFAULT_TIMEOUT_SECONDS
from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.contracts.steps import Where
from callboard.contracts.team import BreakerSpec, BudgetSpec

_FOR_ANY_TEAM = ("CALLBOARD_LOG_LEVEL",)
_FOR_HOSTED_MODELS = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE")
_FOR_LOCAL_MODELS = ("CALLBOARD_LOCAL_LINGER_SECONDS", "HF_HOME", "HF_TOKEN", "XDG_CACHE_HOME")
_FOR_MEMORY = ("FASTEMBED_CACHE_PATH", "HF_HOME")


def ignored(definition: Definition) -> Iterator[Finding]:
    spec = definition.spec
    is_limited = _limits(spec.budget) or any(_limits(each.budget) for each in spec.agents.values())
    if spec.budget and "warn_at" in spec.budget.model_fields_set and not is_limited:
        cause = "`warn_at` is a share of a limit, and there is none. Add `tokens` or `usd`."
        yield Finding(("budget", "warn_at"), cause)
    if "longest" in spec.backoff.model_fields_set and spec.backoff.longest < spec.backoff.first:
        cause = "`longest` is shorter than `first`, so every wait is `first`. Lower `first`."
        yield Finding(("backoff", "longest"), cause)
    if "max_hops" in spec.model_fields_set and not any(
        agent.helpers or approvers_of(definition, name) for name, agent in spec.agents.items()
    ):
        cause = (
            "`max_hops` limits delegation, and no agent has `delegates` or `handoffs`. Remove it."
        )
        yield Finding(("max_hops",), cause)
    yield from _of_breakers(definition)
    yield from _of_timeouts(definition)
    yield from _of_variables(definition)


def _limits(budget: BudgetSpec | None) -> bool:
    return bool(budget and (budget.tokens or budget.usd))


def _of_breakers(definition: Definition) -> Iterator[Finding]:
    spec = definition.spec
    breakers: dict[Where, BreakerSpec | None] = {
        (): spec.breaker,
        **{("models", name): model.breaker for name, model in spec.models.items()},
        **{("tools", name): definition.tool_spec(name).breaker for name in spec.tools},
        **{("agents", name): agent.breaker for name, agent in spec.agents.items()},
    }
    for where, breaker in breakers.items():
        if breaker and breaker.failures > breaker.window:
            yield Finding(
                (*where, "breaker"),
                f"This breaker counts the last {breaker.window} tasks, so it never sees "
                f"{breaker.failures} failures. Raise `window`, or lower `failures`.",
            )


def _of_timeouts(definition: Definition) -> Iterator[Finding]:
    """Find call timeouts longer than the agent's own, which ends the call first."""
    spec = definition.spec
    for name, model in spec.models.items():
        if "timeout" in model.model_fields_set:
            users = [each for each in spec.agents if definition.needed_model_of(each) == name]
            yield from _outlasts(definition, ("models", name), model.timeout, users)
    for name in spec.tools:
        tool = definition.tool_spec(name)
        if tool.timeout and tool.builtin not in ("ask_human", "read_ref"):
            users = [each for each, agent in spec.agents.items() if name in agent.tools]
            yield from _outlasts(definition, ("tools", name), tool.timeout, users)


def _outlasts(
    definition: Definition, where: Where, seconds: float, users: list[str]
) -> Iterator[Finding]:
    allowed = {name: _working_seconds(definition, name) for name in users}
    if allowed and seconds > allowed[name := max(allowed, key=allowed.__getitem__)]:
        yield Finding(
            (*where, "timeout"),
            f"A call never gets this `timeout` of {seconds:g} s, because '{name}' stops after "
            f"{allowed[name]:g} s. Raise the agent's `timeout`.",
        )


def _working_seconds(definition: Definition, name: str) -> float:
    agent = definition.spec.agents[name]
    slowest = max((definition.tool_spec(tool).timeout or 0 for tool in agent.tools), default=0)
    return agent.timeout or DEFAULT_TIMEOUT_SECONDS + slowest


def _of_variables(definition: Definition) -> Iterator[Finding]:
    spec, wanted = definition.spec, {*_FOR_ANY_TEAM}
    for model in spec.models.values():
        wanted.update(_FOR_LOCAL_MODELS if model.local else _FOR_HOSTED_MODELS)
    if any(tool.collection for tool in spec.tools.values()):
        wanted.update(_FOR_MEMORY)
    if stranded := {name for name in wanted if definition.env.get(name)} - os.environ.keys():
        for name in sorted(stranded - _named_by_the_team(definition)):
            cause = f"{name} is in .env, but is read only from the environment. Export it."
            yield Finding((), cause)


def _named_by_the_team(definition: Definition) -> set[str | None]:
    spec = definition.spec
    embeddings = [tool.embeddings for tool in spec.tools.values() if tool.embeddings]
    named = {model.api_key_env for model in spec.models.values()}
    named |= {each.api_key_env for each in embeddings}
    return named | (variables_in(read_text(definition.file)) if definition.file else set())
