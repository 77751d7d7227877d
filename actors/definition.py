"""A loaded team: resolves the functions, schemas, tools and models that it declares."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from callboard.actors.secrets import Secrets, team_secrets
from callboard.actors.team_source import TeamSource
from callboard.actors.tools.a2a.kind import A2A
from callboard.actors.tools.base import Shape, ToolKind
from callboard.actors.tools.builtin import BUILTINS
from callboard.actors.tools.imports import resolve
from callboard.actors.tools.mcp_settings import MCP
from callboard.actors.tools.shapes import REPORT, JsonShape, ReportOutput
from callboard.actors.tools.type_shape import TypeShape
from callboard.actors.tools.wrappers import settings_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.plan import MODEL, UNDO_SUFFIX, ToolEffect, ToolRule
from callboard.contracts.quotas import Quota, Quotas
from callboard.contracts.remote import SOURCE_SUFFIX
from callboard.contracts.team import (
    ApprovalSpec,
    BreakerSpec,
    Function,
    QuotaSpec,
    Schema,
    ToolSpec,
)
from callboard.contracts.usage import Amount
from callboard.contracts.values import suggestion

DEFAULT_MODEL = "default"


@dataclass(frozen=True)
class Definition(TeamSource):
    _shapes: dict[object, tuple[Schema, Shape]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _tools: dict[str, ToolSpec] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def secrets(self) -> Secrets:
        return team_secrets(self.spec, self.env, self.expanded)

    def muted(self) -> "Definition":
        """A copy for evals and simulations, which purges nothing and sends nothing out."""
        env = {name: value for name, value in self.env.items() if not name.startswith("OTEL_")}
        unset: dict[str, Any] = {"webhook": None, "retention": None, "schedules": {}}
        return replace(self, spec=self.spec.model_copy(update=unset), env=env)

    def function(self, ref: Function) -> Callable[..., Any]:
        """Resolve `file.py:name` or `module:name`. A function is returned as it is."""
        found = resolve(ref, self.base) if isinstance(ref, str) else ref
        if not callable(found):
            raise CallboardError(
                "bad_reference", f"'{ref}' is of type {type(found).__name__}. Name a function."
            )
        return found

    def shape(self, schema: Schema) -> Shape:
        key = schema if isinstance(schema, str) else id(schema)
        if key not in self._shapes:
            # Holding the schema stops Python from reusing its id for another object.
            self._shapes[key] = schema, self._new_shape(schema)
        return self._shapes[key][1]

    def _new_shape(self, schema: Schema) -> Shape:
        if schema == REPORT:
            return TypeShape(ReportOutput)
        found = resolve(schema, self.base) if isinstance(schema, str) else schema
        return JsonShape(found) if isinstance(found, dict) else TypeShape(found)

    def tools_of(self, agent_name: str) -> list[str]:
        """Its entries of `tools`. A remote agent has one of its own, for its requests."""
        agent = self.spec.agents[agent_name]
        return agent.tools if agent.a2a is None else [agent_name + SOURCE_SUFFIX]

    def tool_spec(self, tool_name: str) -> ToolSpec:
        """The settings of `@tool`, overridden by the team's. A built-in has `builtin` set."""
        if tool_name not in self._tools:
            self._tools[tool_name] = self._merged_spec(tool_name)
        return self._tools[tool_name]

    def _merged_spec(self, tool_name: str) -> ToolSpec:
        if tool_name.endswith(UNDO_SUFFIX):
            undo = self.tool_spec(tool_name.removesuffix(UNDO_SUFFIX)).undo
            return ToolSpec(python=undo, effect="once")
        if tool_name.endswith(SOURCE_SUFFIX):
            agent = self.spec.agents.get(tool_name.removesuffix(SOURCE_SUFFIX))
            return ToolSpec(breaker=agent.breaker if agent else None, untrusted=True)
        if tool_name not in self.spec.tools and tool_name not in BUILTINS:
            hint = suggestion(tool_name, {*self.spec.tools, *BUILTINS})
            raise CallboardError("unknown_tool", f"There is no tool '{tool_name}'. {hint}")
        declared = self.spec.tools.get(tool_name) or ToolSpec()
        if declared.python is None:
            if declared.builtin is None and declared.mcp is None and tool_name in BUILTINS:
                return declared.model_copy(update={"builtin": tool_name})
            return declared
        given = {k: v for k, v in declared if k in declared.model_fields_set and v is not None}
        return settings_of(self.function(declared.python)).model_copy(update=given)

    def kind_of(self, tool_name: str) -> ToolKind | None:
        """None for a Python function, or for an unknown built-in."""
        if tool_name.endswith(SOURCE_SUFFIX):
            return A2A
        spec = self.tool_spec(tool_name)
        return BUILTINS.get(spec.builtin or "", None if spec.mcp is None else MCP)

    def effect_of(self, tool_name: str) -> ToolEffect:
        kind = self.kind_of(tool_name)
        return self.tool_spec(tool_name).effect or (kind.effect if kind else "once")

    def approval_of(self, tool_name: str) -> ApprovalSpec | None:
        return self.tool_spec(tool_name).approval

    def rule_of(self, tool_name: str) -> ToolRule:
        approval = self.approval_of(tool_name)
        return ToolRule(
            effect=self.effect_of(tool_name),
            approvers=tuple(approval.by) if approval else (),
            when=approval.when if approval else None,
            cache=self.tool_spec(tool_name).cache,
            timeout_seconds=approval.timeout if approval else None,
            undo=self.tool_spec(tool_name).undo is not None,
        )

    def breaker_of(self, name: str) -> BreakerSpec:
        """The settings of `agent:NAME`, `model:NAME` or `tool:NAME`, apart from `max_wait`."""
        own = self._own_breaker(name)
        is_set = own and own.model_fields_set != {"max_wait"}
        return own if own and is_set else self.spec.breaker

    def quotas(self) -> Quotas:
        def compiled(spec: QuotaSpec) -> Quota:
            limit = Amount.limit(spec.tokens, spec.usd)
            assert limit, "QuotaSpec requires one"
            return Quota(limit, spec.per)

        team, tenant = self.spec.quotas.team, self.spec.quotas.tenant
        named = {name: compiled(each) for name, each in self.spec.quotas.tenants.items()}
        return Quotas(compiled(team) if team else None, compiled(tenant) if tenant else None, named)

    def max_waits_of(self, agent_name: str, model: str | None = None) -> dict[str, float]:
        """How long the agent waits for its model and tools, for those where that is set.

        A function that names no model has no wait for one, unless `model` says which it called.
        With such a wait, the router would send it work while its own breaker is open.
        """
        agent, model = self.spec.agents[agent_name], model or self.needed_model_of(agent_name)
        services = {MODEL: f"model:{model}"} if model else {}
        services |= {f"tool:{tool}": f"tool:{tool}" for tool in self.tools_of(agent_name)}
        waits = {}
        for key, service in services.items():
            # The later holds: the team's, the agent's, and then the service's own.
            for spec in (self.spec.breaker, agent.breaker, self._own_breaker(service)):
                if spec and spec.max_wait is not None:
                    waits[key] = spec.max_wait
        return waits

    def _own_breaker(self, breaker: str) -> BreakerSpec | None:
        """None also for a name that a task under way still uses, and the team no longer has."""
        kind, _, name = breaker.partition(":")
        if kind == "tool":
            is_known = name in self.spec.tools or name.endswith(SOURCE_SUFFIX)
            return self.tool_spec(name).breaker if is_known else None
        owner = self.spec.agents.get(name) if kind == "agent" else self.spec.models.get(name)
        return owner.breaker if owner else None

    def helpers_of(self, agent_name: str) -> dict[str, tuple[str, ...]]:
        """Each agent that this one's work can reach, with the shortest path to it.

        Those are its delegates and handoffs and, recursively, theirs and their fallbacks.
        """
        agents = self.spec.agents
        paths: dict[str, tuple[str, ...]] = {}
        frontier: list[tuple[str, ...]] = [(name,) for name in agents[agent_name].helpers]
        for path in frontier:
            if (name := path[-1]) in agents and name not in paths:
                paths[name] = path
                frontier += [(*path, n) for n in (*agents[name].helpers, *agents[name].fallback)]
        return paths

    def model_of(self, agent_name: str) -> str | None:
        """The agent's key in `models`, or None for a function or a remote agent."""
        agent = self.spec.agents[agent_name]
        return agent.model or DEFAULT_MODEL if agent.has_model_loop else None

    def needed_model_of(self, agent_name: str) -> str | None:
        """The model that must work for the agent to start. For a function, only one it names."""
        return self.model_of(agent_name) or self.spec.agents[agent_name].model

    def callable_model_of(self, agent_name: str) -> str | None:
        """The model that the agent's calls go to. A function may never make any."""
        has_default = DEFAULT_MODEL in self.spec.models and self.spec.agents[agent_name].a2a is None
        return self.needed_model_of(agent_name) or (DEFAULT_MODEL if has_default else None)
