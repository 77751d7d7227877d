"""An agent's settings that its kind or its place in the team leaves unused."""

from collections.abc import Iterator

from callboard._teamfile.ignored.roles import Roles, approvers_of
from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.actors.tools.wrappers import settings_of
from callboard.contracts.plan import HUMAN
from callboard.contracts.team import AgentSpec, BudgetSpec, Schema

Causes = Iterator[tuple[str, str]]
"""Pairs of an agent's key and the warning about it."""
_IF_A_GUEST = "If it uses `context.openai()`, name its `model`."
_WHILE_REVIEWING = {
    "handoffs": "A verdict cannot be handed off. Remove `handoffs`.",
    "guard": "No user sees its verdict. Remove `guard`.",
    "output": "It always answers {approve, reason}. Remove `output`.",
    "accepts": "Its input is not checked. Remove `accepts`, and test the input in the agent.",
    "fallback": "If it fails, the answer is no. Remove `fallback`.",
}


def ignored(definition: Definition, roles: Roles) -> Iterator[Finding]:
    for name, agent in definition.spec.agents.items():
        by_kind = _of_model_agent if agent.python is None else _of_function_agent
        causes = [
            *(by_kind(definition, name, agent) if agent.a2a is None else ()),
            *_of_any_agent(definition, name, agent),
            *_of_role(definition, roles, name, agent),
        ]
        yield from (Finding(("agents", name, key), cause) for key, cause in causes)


def _is_changed(agent: AgentSpec, key: str) -> bool:
    return bool(getattr(agent, key) != AgentSpec.model_fields[key].default)


def _of_function_agent(definition: Definition, name: str, agent: AgentSpec) -> Causes:
    assert agent.python is not None
    if _is_changed(agent, "max_steps"):
        yield (
            "max_steps",
            f"`max_steps` counts model calls, and '{name}' is a function. Use `timeout`.",
        )
    if agent.retries and "retries" in agent.model_fields_set and not agent.model:
        yield (
            "retries",
            f"`retries` repeats model calls, and '{name}' is a function, which is not run "
            "again if it raises. Give it a `fallback`, or use a tool with `retries`. "
            + _IF_A_GUEST,
        )
    pages = any(definition.tool_spec(tool).builtin == "read_ref" for tool in agent.tools)
    if _is_changed(agent, "max_result_chars") and not pages:
        yield (
            "max_result_chars",
            f"'{name}' is a function, and gets every result whole. Remove `max_result_chars`.",
        )
    if agent.budget and not (agent.model or agent.helpers or approvers_of(definition, name)):
        yield (
            "budget",
            f"A `budget` counts the team's model calls, and '{name}' is a function with no "
            f"delegates. Remove it. {_IF_A_GUEST}",
        )
    mark = settings_of(definition.function(agent.python))
    # Warn even if the function is also a tool, since as an agent it runs with no approval.
    if marked := sorted(mark.model_fields_set - {"description"}):
        yield (
            "python",
            f"'{name}' runs its function as an agent, so what @tool sets ({', '.join(marked)}) "
            "does not apply. List the function in an agent's `tools` instead, or remove @tool.",
        )


def _of_model_agent(definition: Definition, name: str, agent: AgentSpec) -> Causes:
    if not agent.tools and not agent.delegates:
        for key in ("max_result_chars", "keep_rounds", "keep"):
            if _is_changed(agent, key):
                yield (
                    key,
                    f"`{key}` is about the results of calls, and '{name}' has no tools or "
                    "delegates. Remove it.",
                )
    elif agent.max_steps == 1:
        yield (
            "max_steps",
            f"With `max_steps: 1`, '{name}' has no step left to read a result, so its tools "
            "and delegates never run. Raise it.",
        )
    elif agent.keep_rounds and agent.keep_rounds >= agent.max_steps:
        yield (
            "keep_rounds",
            f"'{name}' stops at {agent.max_steps} model calls, so it never passes "
            "`keep_rounds`. Lower it, or raise `max_steps`.",
        )


def _of_any_agent(definition: Definition, name: str, agent: AgentSpec) -> Causes:
    if _is_changed(agent, "max_children") and not agent.delegates:
        yield (
            "max_children",
            f"`max_children` limits delegates, and '{name}' has none. To limit its own "
            "assignments, use `concurrency`.",
        )
    if HUMAN in agent.fallback[:-1]:
        yield "fallback", "No fallback after `human` is ever tried. Put `human` last."
    shared = (definition.spec.budget or BudgetSpec()).warn_at
    if (own := agent.budget) and "warn_at" in own.model_fields_set:
        if own.tokens is None and own.usd is None:
            yield (
                "budget",
                "`warn_at` is a share of a limit, and there is none. Add `tokens` or `usd`.",
            )
        elif own.warn_at != shared:
            yield (
                "budget",
                f"An agent's `warn_at` is not used: it warns at the team's, {shared:g}. "
                "Set it in the team's `budget`.",
            )


def _of_role(definition: Definition, roles: Roles, name: str, agent: AgentSpec) -> Causes:
    if name in roles.workers:
        return
    if covered := sorted(roles.fallbacks.get(name, ())):
        if agent.fallback:
            yield (
                "fallback",
                f"'{name}' runs only as a fallback, so its own `fallback` is not tried. "
                f"Move it to that of '{covered[0]}'.",
            )
        theirs = [_schema(definition, definition.spec.agents[each].output) for each in covered]
        if agent.output is not None and _schema(definition, agent.output) not in theirs:
            yield (
                "output",
                f"'{name}' runs only as a fallback, which is held to the `output` of the agent "
                f"that it stands in for. Set it on '{covered[0]}', or remove it.",
            )
    elif name in roles.reviewers:
        for key, cure in _WHILE_REVIEWING.items():
            if getattr(agent, key):
                yield key, f"'{name}' only screens or approves, so `{key}` is not used. {cure}"


def _schema(definition: Definition, schema: Schema | None) -> object:
    return None if schema is None else definition.shape(schema).schema
