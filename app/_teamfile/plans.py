"""Compiles a checked team into the plans that the router records."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from callboard._teamfile import tree
from callboard.actors.definition import Definition
from callboard.actors.tools.python import declared_types
from callboard.actors.tools.type_shape import TypeShape, decimal_fields_of
from callboard.contracts import plan as p
from callboard.contracts import team as t
from callboard.contracts.steps import CHILD_ROLES, BaseStepSpec, JoinSpec, Key, keys_of
from callboard.contracts.usage import Amount
from callboard.contracts.values import as_text, plain

DEFAULT_TIMEOUT_SECONDS = 600
DEFAULT_REMOTE_SECONDS = 30 * 86_400
SESSION_SUMMARY_TOKENS = 600


def compile_plans(definition: Definition) -> dict[str, p.Plan]:
    """Compile each flow. A plan is stored with every task, so it omits what its flow cannot use."""
    return {flow: _Compiler(definition).plan(flow) for flow in tree.flows_of(definition.spec)}


def summariser_of(definition: Definition, step: BaseStepSpec) -> str | None:
    """Return the step's last agent that has a model, or else the team's first that has one."""
    agents = definition.spec.agents
    candidates = [*reversed(_agents_inside(definition.spec, step, set())), *agents]
    return next((name for name in candidates if name in agents and definition.model_of(name)), None)


def _agents_inside(spec: t.TeamSpec, step: BaseStepSpec, entered: set[str]) -> list[str]:
    inner = [child for _, child in step.values(*CHILD_ROLES)]
    if (flow := step.first("flow")) in spec.flows.keys() - entered:
        entered.add(flow)
        inner.append(spec.flows[flow])
    names = [name for child in inner for name in _agents_inside(spec, child, entered)]
    return names + [name for _, name in tree.agents_of(step)]


@dataclass
class _Compiler:
    definition: Definition
    steps: list[p.Step] = field(default_factory=list)
    positions: dict[bytes, int] = field(default_factory=dict)
    flows: dict[str, p.FlowStep] = field(default_factory=dict)
    reached: list[str] = field(default_factory=list)

    def plan(self, flow: str) -> p.Plan:
        spec = self.definition.spec
        root = self._store(self._flow(flow))
        self.reached += [spec.screen] if spec.screen else []
        agents: dict[str, p.AgentRule] = {}
        tools: dict[str, p.ToolRule] = {}
        for name in self.reached:  # Grows as delegates, fallbacks and approvers are found.
            if name in agents or name == p.HUMAN:
                continue
            rule = agents[name] = self._agent_rule(name)
            tools |= {tool: self.definition.rule_of(tool) for tool in rule.tools}
            approvers = [each for tool in rule.tools for each in tools[tool].approvers]
            self.reached += [*rule.delegates, *rule.handoffs, *rule.fallback, *approvers]
        summary, histories = self._summary_rule(agents), [a.history for a in spec.agents.values()]
        forms = [each for each in histories if not isinstance(each, int)]
        return p.Plan(
            steps=tuple(self.steps),
            root=root,
            agents=agents,
            max_hops=spec.max_hops,
            silence_seconds=spec.silence,
            tools=tools,
            budget=_amount(spec.budget),
            warn_at=(spec.budget or t.BudgetSpec()).warn_at,
            deadline_seconds=spec.deadline,
            screen=spec.screen,
            history=max((each for each in histories if isinstance(each, int)), default=0),
            decimals=tuple(sorted(self._decimal_fields(agents, tools))),
            full_history=max((form.turns for form in forms), default=0),
            summarises=any(form.summary for form in forms),
            summary=summary,
        )

    def _summary_rule(self, reached: Iterable[str]) -> p.SummaryRule | None:
        """A session has one summary, which the flow's first agent that reads it writes."""
        agents = self.definition.spec.agents
        readers = {
            name: agent.history
            for name, agent in agents.items()
            if isinstance(agent.history, t.HistorySpec) and agent.history.summary
        }
        if not (writer := next((name for name in reached if name in readers), None)):
            return None
        step = p.AgentStep(name="summary", agent=writer, summary_tokens=SESSION_SUMMARY_TOKENS)
        # An agent that is handed the writer's step may be given its history.
        holders = [agents[name] for name in (writer, *agents[writer].fallback) if name in agents]
        is_shared = len(readers) > 1 or any(each.handoffs for each in holders)
        is_private = readers[writer].tools and not is_shared
        turns = min(form.turns for form in readers.values())
        return p.SummaryRule(self._store(step), turns, writer if is_private else None)

    def _decimal_fields(self, agents: Iterable[str], tools: Iterable[str]) -> set[str]:
        definition = self.definition
        specs = [definition.spec.agents[name] for name in agents]
        schemas = [each for spec in specs for each in (spec.accepts, spec.output) if each]
        shapes = map(definition.shape, schemas)
        types = [("", shape.annotation) for shape in shapes if isinstance(shape, TypeShape)]
        functions = [spec.python for spec in specs]
        functions += [definition.tool_spec(name).python for name in tools]
        for function in filter(None, functions):
            types += declared_types(definition.function(function))
        return {field for name, kind in types for field in decimal_fields_of(name, kind)}

    def _store(self, step: p.Step) -> int:
        """Add the step to the table, unless an equal one is there, and return its position."""
        position = self.positions.setdefault(msgspec.json.encode(step), len(self.steps))
        if position == len(self.steps):
            self.steps.append(step)
        return position

    def _flow(self, flow: str) -> p.FlowStep:
        if flow not in self.flows:
            body = tree.flows_of(self.definition.spec)[flow]
            names = tuple(tree.names_bound(body, inside_maps=True))
            self.flows[flow] = p.FlowStep(flow=flow, body=self._step(body), names=names)
        return self.flows[flow]

    def _step(self, spec: BaseStepSpec) -> int:
        self.reached += [name for _, name in tree.agents_of(spec)]
        step = replace(self._bare(spec), name=tree.name_of(spec))
        if "input" in spec.model_fields_set:
            step = replace(step, input=plain(spec.input, "A step's input"))
        position = self._store(step)
        if spec.summarize is None:
            return position
        summariser = summariser_of(self.definition, spec)
        assert summariser, "check() refuses `summarize` in a team with no model"
        self.reached.append(summariser)
        summary = self._store(p.AgentStep(agent=summariser, summary_tokens=spec.summarize))
        return self._store(p.DoStep(name=step.name, steps=(position, summary)))

    def _bare(self, spec: BaseStepSpec) -> p.Step:
        """Compile the step, apart from its name and input."""
        if flow := spec.first("flow"):
            return self._flow(flow)
        keys = keys_of(type(spec)).items()
        return spec.compiles_to(
            **{key.stored_as: self._stored(key, getattr(spec, name)) for name, key in keys}
        )

    def _stored(self, key: Key, value: Any) -> Any:
        """Return a key's value as the plan stores it. A step becomes its position."""
        match key.role:
            case "sequence":
                return tuple(map(self._step, value))
            case "branches":
                return {name: self._step(s) for name, s in tree.named_branches(value).items()}
            case "cases":
                return {as_text(case): self._step(each) for case, each in value.items()}
            case "each" | "round" | "else":
                return None if value is None else self._step(value)
            case "peers":
                return tuple(value)
            case "join":
                return _join(value or JoinSpec())
            case "template":
                return plain(value, "A step's value")
        return key.convert(value)

    def _agent_rule(self, name: str) -> p.AgentRule:
        agent = self.definition.spec.agents[name]
        tool_timeouts = [self.definition.tool_spec(tool).timeout or 0 for tool in agent.tools]
        asked_of_human = agent.output if p.HUMAN in agent.fallback or agent.handoffs else None
        past, usual = agent.history, DEFAULT_TIMEOUT_SECONDS + max(tool_timeouts, default=0)
        return p.AgentRule(
            step=self._store(p.AgentStep(name=name, agent=name)),
            timeout_seconds=agent.timeout or (DEFAULT_REMOTE_SECONDS if agent.a2a else usual),
            tools=tuple(self.definition.tools_of(name)),
            delegates=tuple(agent.delegates),
            fallback=tuple(agent.fallback),
            budget=_amount(agent.budget),
            history=past if isinstance(past, int) else past.turns,
            output_schema=self.definition.shape(asked_of_human).schema if asked_of_human else None,
            max_wait=self.definition.max_waits_of(name),
            history_form=None if isinstance(past, int) else p.HistoryForm(past.tools, past.summary),
            handoffs=tuple(agent.handoffs),
            guarded=agent.guard is not None,
        )


def _join(spec: JoinSpec) -> p.Join:
    return p.Join(
        need=None if spec.need == "all" else spec.need or (1 if spec.first else None),
        first=spec.first,
        timeout_seconds=spec.timeout,
        vote=spec.vote,
        agree_on=tuple(spec.agree_on),
        arbiter=spec.arbiter,
        merge=spec.merge,
    )


def _amount(budget: t.BudgetSpec | None) -> Amount | None:
    return Amount.limit(budget.tokens, budget.usd) if budget else None
