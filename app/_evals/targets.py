"""What cases are run on, and whether they fit it. Nothing here calls a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from callboard._evals.cases import Case, bad_eval
from callboard._hosting.deployment import Deployment
from callboard._teamfile import compile_plans
from callboard._teamfile.problems import Problem
from callboard.actors.definition import Definition
from callboard.actors.expressions import free_names
from callboard.contracts.errors import CallboardError
from callboard.contracts.plan import Plan
from callboard.contracts.steps import AgentStepSpec
from callboard.contracts.values import suggestion

GIVEN_NAMES = ("input", "metadata", "output", "result")


@dataclass(frozen=True)
class Target:
    label: str
    flow: str
    plan: Plan

    @property
    def step_names(self) -> set[str]:
        return {step.name for step in self.plan.steps if step.name}


def flow_target(definition: Definition, flow: str) -> Target:
    return Target(flow, flow, Deployment.of(definition).plan_of(flow))


def agent_target(definition: Definition, agent: str) -> Target:
    """The agent with its delegates and fallbacks, and without the team's screen."""
    if agent not in definition.spec.agents:
        hint = suggestion(agent, definition.spec.agents)
        raise CallboardError("unknown_actor", f"There is no agent '{agent}'. {hint}")
    alone = {"flows": {"main": AgentStepSpec(agent=agent)}, "screen": None}
    plans = compile_plans(replace(definition, spec=definition.spec.model_copy(update=alone)))
    return Target(f"agent {agent}", "main", plans["main"])


def check_cases(cases: Sequence[Case], targets: Sequence[Target], definition: Definition) -> None:
    """A mistake in the defaults is in every case, so each cause is given once."""
    problems: dict[str, Problem] = {}
    for case in cases:
        try:
            causes = list(_mistakes(case, targets, definition))
        except CallboardError as error:
            causes = [error.message]
        for cause in causes:
            problems.setdefault(cause, Problem(case.file, case.line, cause))
    if problems:
        raise bad_eval(*problems.values())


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
    thinkers = [name for name in agents if definition.model_of(name)]
    for name in spec.faults.models:
        if name not in thinkers:
            yield f"In `faults`: no agent '{name}' has a model. {suggestion(name, thinkers)}"
    decisions = spec.person if isinstance(spec.person, list) else [spec.person]
    if any(isinstance(each, dict) and len(each) != 1 for each in decisions):
        yield "In `person`: a decision has one key, `approve` or `reject`."
