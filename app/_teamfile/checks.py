"""Finds the mistakes in a team's models, tools and agents that its schema cannot."""

from collections.abc import Iterable, Iterator

from callboard._teamfile.conversation_checks import check_conversation, check_input_guard
from callboard._teamfile.deps import check_deps
from callboard._teamfile.exposure import check_exposure
from callboard._teamfile.flow_checks import (
    check_expression,
    check_flows,
    check_known,
    check_unreserved,
)
from callboard._teamfile.problems import Finding, Problem, located_in
from callboard._teamfile.remote_checks import check_remote
from callboard._teamfile.schedule_checks import check_schedules
from callboard._teamfile.tool_checks import check_tool
from callboard.actors.definition import DEFAULT_MODEL, Definition
from callboard.actors.expressions import template_names
from callboard.actors.models.address import check_key_name
from callboard.actors.models.prices import price_of
from callboard.actors.tools.builtin import BUILTINS
from callboard.actors.tools.mcp_names import offered_names
from callboard.actors.tools.python import bind_agent
from callboard.contracts.errors import CallboardError
from callboard.contracts.plan import HUMAN
from callboard.contracts.steps import Where
from callboard.contracts.team import TEMPLATE_NAMES, AgentSpec, ModelSpec, Schema
from callboard.contracts.values import suggestion

_MANY_TOOLS = 5
_MODEL_KEYS = ("instructions", "must_use", "keep_rounds", "keep")
_SCHEMA_KEYS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def check(definition: Definition) -> list[Problem]:
    """Every error and warning, in the file's order. Imports the team's Python code."""
    spec = definition.spec
    findings: list[Finding] = []
    for name, model in spec.models.items():
        findings += _check_model(name, model)
    for name in spec.tools:
        findings += check_tool(definition, name)
    for name, agent in spec.agents.items():
        findings += _check_agent(definition, name, agent)
    if spec.screen:
        findings += check_known(("screen",), "agent", spec.screen, spec.agents)
    findings += check_input_guard(definition)
    findings += check_deps(definition)
    findings += check_flows(definition)
    findings += check_schedules(definition)
    findings += check_exposure(definition)
    for flow, exposed in spec.expose.items():
        findings += _check_schema(definition, ("expose", flow, "accepts"), exposed.accepts)
    findings += _check_prices(definition)
    return located_in(definition, findings)


def _check_model(name: str, model: ModelSpec) -> Iterator[Finding]:
    if not model.name and not model.local:
        yield Finding(
            ("models", name),
            f"The model '{name}' needs `name` (hosted) or `local` (runs here), and not empty.",
        )
    if model.base_url == "":
        yield Finding(
            ("models", name, "base_url"),
            "`base_url` is empty. Set its variable, or remove the key to use the default endpoint.",
        )
    yield from (Finding(*issue) for issue in check_key_name(model.api_key_env, "models", name))


def _check_agent(definition: Definition, name: str, agent: AgentSpec) -> Iterator[Finding]:
    where, agents = ("agents", name), definition.spec.agents
    yield from check_unreserved(where, name)
    yield from _check_worker(definition, name, agent)
    yield from check_remote(name, agent)
    yield from _check_schema(definition, (*where, "accepts"), agent.accepts)
    yield from _check_schema(definition, (*where, "output"), agent.output)
    for key in ("tools", "delegates", "handoffs", "fallback"):
        listed = getattr(agent, key)
        if twice := next((each for n, each in enumerate(listed) if each in listed[:n]), None):
            yield Finding((*where, key), f"'{twice}' is listed twice. Keep only one.")
    for n, tool in enumerate(agent.tools):
        yield from _check_use(definition, (*where, "tools", n), name, tool)
    yield from _check_clashes(definition, name, agent)
    yield from _check_instructions(definition, (*where, "instructions"), agent)
    yield from _check_must_use(definition, name, agent)
    yield from check_conversation(definition, name, agent)
    for n, delegate in enumerate(agent.delegates):
        yield from check_known((*where, "delegates", n), "agent", delegate, agents)
        if delegate in agent.tools:
            cause = f"'{delegate}' is both a tool and a delegate of '{name}'. Rename one."
            yield Finding((*where, "delegates", n), cause)
    for n, other in enumerate(agent.fallback):
        yield from check_known((*where, "fallback", n), "agent", other, [*agents, HUMAN])
        if other == name:
            cause = f"'{name}' cannot be its own fallback. Use `retries`."
            yield Finding((*where, "fallback", n), cause)
    if agent.python is None and len(agent.tools) > _MANY_TOOLS:
        yield Finding(
            (*where, "tools"),
            f"'{name}' has {len(agent.tools)} tools. Models choose worse among many: consider "
            f"splitting it into agents with up to {_MANY_TOOLS} each.",
            "warning",
        )


def _check_worker(definition: Definition, name: str, agent: AgentSpec) -> Iterator[Finding]:
    where, models = ("agents", name), definition.spec.models
    if agent.python is not None:
        for key in _MODEL_KEYS:
            if getattr(agent, key):
                yield Finding((*where, key), f"A `python` agent has no model loop. Remove `{key}`.")
        try:
            bind_agent(definition.function(agent.python))
        except CallboardError as error:
            yield Finding((*where, "python"), error.message)
    if agent.model:
        yield from check_known((*where, "model"), "entry of `models`", agent.model, models)
    elif agent.has_model_loop and DEFAULT_MODEL not in models:
        cause = f"'{name}' names no `model`, and `models` has no `default`. Add one of the two."
        yield Finding(where, cause)


def _check_instructions(
    definition: Definition, where: Where, agent: AgentSpec
) -> Iterator[Finding]:
    if isinstance(source := agent.instructions, str):
        return
    yield from check_expression(where, source.template, TEMPLATE_NAMES, template_names)
    try:
        if source.python is not None:
            bind_agent(definition.function(source.python))
    except CallboardError as error:
        yield Finding(where, error.message)


def _check_must_use(definition: Definition, name: str, agent: AgentSpec) -> Iterator[Finding]:
    """An MCP server's tools are known only once it has started."""
    where, declared = ("agents", name, "must_use"), definition.spec.tools
    if not any(tool in declared and declared[tool].mcp for tool in agent.tools):
        own = [*agent.tools, *agent.delegates]
        for n, needed in enumerate(agent.must_use):
            if needed not in own:
                cause = (
                    f"'{name}' must use '{needed}', which is not among its `tools` or `delegates`."
                )
                yield Finding((*where, n), f"{cause} {suggestion(needed, own)}")
    if agent.must_use and agent.max_steps == 1:
        yield Finding(where, "A call and then an answer take two model calls. Raise `max_steps`.")


def _check_schema(definition: Definition, where: Where, schema: Schema | None) -> Iterator[Finding]:
    if isinstance(schema, str) and ":" not in schema and schema != "report":
        yield Finding(where, f"'{schema}' is not a schema. Write file.py:Name, or `report`.")
    elif isinstance(schema, dict) and not schema.keys() & _SCHEMA_KEYS:
        yield Finding(
            where,
            "This JSON Schema has no `type`, so it would accept anything. Write it as "
            "`{type: object, properties: {field: {type: string}}}`.",
        )
    elif schema is not None:
        try:
            definition.shape(schema)
        except CallboardError as error:
            yield Finding(where, error.message)


def _check_use(definition: Definition, where: Where, agent: str, tool: str) -> Iterator[Finding]:
    if tool not in definition.spec.tools:
        servers = any(each.mcp for each in definition.spec.tools.values())
        hint = " For an MCP server's tools, name its entry." * servers
        for unknown in check_known(where, "tool", tool, {*definition.spec.tools, *BUILTINS}):
            yield Finding(where, unknown.cause + hint)
        if tool in BUILTINS and (required := BUILTINS[tool].required):
            yield Finding(where, f"{tool} needs `{required[0]}`. Declare it under `tools`.")
        return
    try:
        approval = definition.approval_of(tool)
    except CallboardError:
        return  # The tool's own check reports this.
    if approval and agent in approval.by:
        yield Finding(where, f"'{agent}' would approve its own use of '{tool}'. Name another.")
    for reviewer in approval.by if approval else ():
        if reviewer == agent or reviewer not in definition.spec.agents:
            continue
        if path := definition.helpers_of(reviewer).get(agent):
            yield Finding(
                where,
                f"'{reviewer}' approves '{agent}' using '{tool}', but can also hand it work "
                f"({' > '.join((reviewer, *path))}), so either could approve its own call through "
                "the other. Name a reviewer that does not delegate to it.",
            )


def _check_clashes(definition: Definition, name: str, agent: AgentSpec) -> Iterator[Finding]:
    """Find duplicate names among those in `allow`. Others are found when the servers start."""
    declared = definition.spec.tools
    servers = [tool for tool in agent.tools if tool in declared and declared[tool].mcp]
    taken = {each: each for each in ("read_ref", *agent.tools) if each not in servers}
    taken |= {each: each for each in agent.delegates}
    for server in dict.fromkeys(servers):
        for offered in offered_names(
            declared[server].allow or (), declared[server].prefix
        ).values():
            if taken.setdefault(offered, server) != server:
                yield Finding(
                    ("agents", name, "tools"),
                    f"'{name}' would be offered two things called '{offered}', from "
                    f"'{taken[offered]}' and from '{server}'. Leave one out, or give "
                    "the server a `prefix`.",
                )


def _check_prices(definition: Definition) -> Iterator[Finding]:
    spec = definition.spec
    limited = [name for name, agent in spec.agents.items() if agent.budget and agent.budget.usd]
    shared = [spec.budget, spec.quotas.team, spec.quotas.tenant, *spec.quotas.tenants.values()]
    if any(limit and limit.usd for limit in shared):
        limited = list(spec.agents)
    for name in limited:  # An agent's budget covers its delegates, and so their fallbacks.
        helpers = {*spec.agents[name].helpers} & spec.agents.keys()
        helpers |= {each for helper in helpers for each in spec.agents[helper].fallback}
        limited += helpers & spec.agents.keys() - set(limited)
    yield from unpriced_models(definition, limited)


def unpriced_models(definition: Definition, agents: Iterable[str]) -> Iterator[Finding]:
    """Find the models of these agents that a `usd` budget cannot be held against."""
    used = {definition.needed_model_of(name) for name in agents}
    for name, model in definition.spec.models.items():
        if name in used and model.name and price_of(model, definition.env) is None:
            yield Finding(
                ("models", name),
                f"A `usd` budget or quota needs prices, and that of '{model.name}' is not known. "
                "Add `price: {input: ..., output: ...}`, in USD per million tokens.",
            )
