"""Limits that can never be reached, because of a setting elsewhere in the team."""

from collections.abc import Iterator

from callboard._teamfile.ignored.roles import approvers_of
from callboard._teamfile.plans import DEFAULT_TIMEOUT_SECONDS
from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.contracts.steps import Where
from callboard.contracts.team import BreakerSpec, BudgetSpec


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
        agent.delegates or approvers_of(definition, name) for name, agent in spec.agents.items()
    ):
        cause = "`max_hops` limits delegation, and no agent has `delegates`. Remove it."
        yield Finding(("max_hops",), cause)
    yield from _of_breakers(definition)
    yield from _of_timeouts(definition)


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
    """A call ends when its agent's time does, whatever its own `timeout`."""
    spec = definition.spec
    for name, model in spec.models.items():
        if "timeout" in model.model_fields_set:
            users = [each for each in spec.agents if definition.model_of(each) == name]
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
