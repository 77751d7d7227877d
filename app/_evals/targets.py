"""Targets, the flows or agents that cases run on, and the checks that cases fit them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from callboard._evals.cases import Case, CaseSpec, bad_eval
from callboard._evals.gates import Measure, measures_in
from callboard._hosting.deployment import Deployment
from callboard._teamfile import compile_plans
from callboard._teamfile.problems import Problem
from callboard.actors.definition import Definition
from callboard.actors.expressions import free_names
from callboard.contracts.durations import seconds_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.plan import Plan
from callboard.contracts.steps import AgentStepSpec
from callboard.contracts.values import suggestion
from callboard.contracts.waits import signal_fault

GIVEN_NAMES = ("input", "metadata", "output", "result")


@dataclass(frozen=True)
class Target:
    label: str
    flow: str
    plan: Plan
    is_guarded: bool = True
    """Whether the team's input guard applies. One agent's input is not the team's."""

    measures: tuple[Measure, ...] = ()
    """The numbers for which the report plots a gate."""

    @property
    def step_names(self) -> set[str]:
        return {step.name for step in self.plan.steps if step.name}


def flow_target(definition: Definition, flow: str) -> Target:
    return Target(flow, flow, Deployment.of(definition).plan_of(flow))


def agent_target(definition: Definition, agent: str) -> Target:
    """Return a target of one agent, with its delegates and fallbacks but without the screen."""
    if agent not in definition.spec.agents:
        hint = suggestion(agent, definition.spec.agents)
        raise CallboardError("unknown_actor", f"There is no agent '{agent}'. {hint}")
    alone = {"flows": {"main": AgentStepSpec(agent=agent)}, "screen": None}
    plans = compile_plans(replace(definition, spec=definition.spec.model_copy(update=alone)))
    return Target(f"agent {agent}", "main", plans["main"], is_guarded=False)


def with_measures(
    targets: Sequence[Target], cases: Sequence[Case], expressions: Sequence[str]
) -> list[Target]:
    """Give each target the measures that it has the names for.

    Without `expressions`, those are what its gates test, and the graded outputs' `confidence`.
    """

    def can_use(target: Target, expression: str) -> bool:
        return free_names(expression) <= {*GIVEN_NAMES, *target.step_names}

    def chosen(target: Target) -> tuple[Measure, ...]:
        graded = {path.partition(".")[0] for case in cases for path in case.spec.expect}
        roots = [*sorted(filter(str.isidentifier, graded & target.step_names)), "output"]
        found = [*measures_in(target.plan), *(Measure(f"{root}.confidence") for root in roots)]
        wanted = map(Measure, expressions) if expressions else found
        return tuple(dict.fromkeys(each for each in wanted if can_use(target, each.expression)))

    for expression in expressions:
        if not any(can_use(target, expression) for target in targets):
            known = {*GIVEN_NAMES, *targets[0].step_names}
            name = min(free_names(expression) - known)
            cause = f"In --gate: {targets[0].label} has no step '{name}'."
            raise CallboardError("usage", f"{cause} {suggestion(name, known)}")
    return [replace(target, measures=chosen(target)) for target in targets]


def check_cases(cases: Sequence[Case], targets: Sequence[Target], definition: Definition) -> None:
    if problems := _problems(cases, lambda case: _mistakes(case, targets, definition)):
        raise bad_eval(*problems)


def ignored_in_cases(
    cases: Sequence[Case], targets: Sequence[Target], definition: Definition
) -> list[Problem]:
    """Find tool results and faults that no run can reach, which leave a case testing nothing."""
    return _problems(cases, lambda case: _unreachable(case.spec, targets, definition))


def _problems(cases: Sequence[Case], find: Callable[[Case], Iterable[str]]) -> list[Problem]:
    """Give each cause only once, since one that comes from the defaults is in every case."""
    problems: dict[str, Problem] = {}
    for case in cases:
        try:
            causes = list(find(case))
        except CallboardError as error:
            causes = [error.message]
        for cause in causes:
            problems.setdefault(cause, Problem(case.file, case.line, cause))
    return list(problems.values())


def _mistakes(case: Case, targets: Sequence[Target], definition: Definition) -> Iterator[str]:
    spec, agents = case.spec, definition.spec.agents
    for target in targets:
        known = {*GIVEN_NAMES, *target.step_names}
        for name in sorted({name for check in case.checks for name in free_names(check)} - known):
            yield f"In `check`: {target.label} has no step '{name}'. {suggestion(name, known)}"
    if spec.python:
        definition.function(spec.python)
    if spec.judge and spec.judge.agent not in agents:
        hint = suggestion(spec.judge.agent, agents)
        yield f"In `judge`: there is no agent '{spec.judge.agent}'. {hint}"
    with_models = [name for name in agents if definition.needed_model_of(name)]
    for name in spec.faults.models:
        if name in agents and agents[name].a2a:
            yield f"In `faults`: '{name}' is a remote agent. Name it under `tools`."
        elif name not in with_models:
            yield f"In `faults`: no agent '{name}' has a model. {suggestion(name, with_models)}"
    decisions = spec.person if isinstance(spec.person, list) else [spec.person]
    if any(isinstance(each, dict) and len(each) != 1 for each in decisions):
        yield "In `person`: a decision has one key, `approve` or `reject`."
    for signal in spec.signals:
        if fault := signal_fault(signal.name):
            yield f"In `signals`: {fault}"
        try:
            seconds_of(signal.after)
        except ValueError as error:
            yield f"In `signals`: {error}."


def _unreachable(
    case: CaseSpec, targets: Sequence[Target], definition: Definition
) -> Iterator[str]:
    unreached = f"is not used by {' or '.join(target.label for target in targets)}. Remove it."
    for name in case.faults.models:
        if not any(name in target.plan.agents for target in targets):
            yield f"In `faults`: '{name}' {unreached}"
    for key, names in (("tools", case.tools), ("faults", case.faults.tools)):
        for name in names:
            agent = definition.spec.agents.get(name)
            if agent and agent.a2a and not any(name in target.plan.agents for target in targets):
                yield f"In `{key}`: '{name}' {unreached}"
            # Any other name is either an MCP server's tool, or a mistake that is refused later.
            if not any(name in agent.tools for agent in definition.spec.agents.values()):
                continue
            if definition.tool_spec(name).builtin in ("ask_human", "read_ref"):
                cure = "Remove it. A question is answered with `person`."
                yield f"In `{key}`: the agent handles '{name}' itself, so this is ignored. {cure}"
            elif not any(name in target.plan.tools for target in targets):
                yield f"In `{key}`: '{name}' {unreached}"
