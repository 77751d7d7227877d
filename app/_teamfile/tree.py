"""Ways to look at a flow's steps that the checks, the plans and the graph share."""

from collections.abc import Iterator
from typing import TypeAlias

from callboard.contracts import team as t
from callboard.contracts.plan import HUMAN

MAIN = "main"
Where: TypeAlias = tuple[object, ...]
"""The keys and positions that lead to a value, from the top of the team file."""


def flows_of(spec: t.TeamSpec) -> dict[str, t.AnyStep]:
    """The team's flows, with the one that a team of one agent need not write."""
    workers = [name for name in spec.agents if name != spec.screen]
    if not spec.flows and len(workers) == 1:
        return {MAIN: t.AgentStepSpec(agent=workers[0])}
    return spec.flows


def children(step: t.AnyStep) -> list[tuple[Where, t.AnyStep]]:
    """The steps directly inside this one, each with the keys that lead to it."""
    found: list[tuple[Where, t.AnyStep]] = []
    match step:
        case t.DoSpec():
            found += [(("do", n), each) for n, each in enumerate(step.do)]
        case t.ParallelSpec():
            found += [(("parallel", n), each) for n, each in enumerate(step.parallel)]
        case t.MapSpec():
            found.append((("do",), step.do))
        case t.RouteSpec():
            found += [(("cases", key), each) for key, each in step.cases.items()]
        case t.LoopSpec():
            found.append((("loop",), step.loop))
    if isinstance(step, t.RouteSpec | t.LoopSpec | t.GateSpec) and step.else_:
        found.append((("else",), step.else_))
    return found


def walk(step: t.AnyStep, where: Where = ()) -> Iterator[tuple[Where, t.AnyStep]]:
    yield where, step
    for keys, child in children(step):
        yield from walk(child, (*where, *keys))


def join_of(step: t.AnyStep) -> t.JoinSpec | None:
    return step.join if isinstance(step, t.ParallelSpec | t.MapSpec | t.DebateSpec) else None


def name_of(step: t.AnyStep) -> str | None:
    """What expressions call the step's output."""
    if step.as_:
        return step.as_
    if isinstance(step, t.AgentStepSpec):
        return step.agent
    return step.flow if isinstance(step, t.FlowSpec) else None


def agents_of(step: t.AnyStep) -> list[tuple[Where, str]]:
    """The agents that this step itself runs, in order."""
    found: list[tuple[Where, str]] = []
    if isinstance(step, t.AgentStepSpec):
        found.append((("agent",), step.agent))
    if isinstance(step, t.DebateSpec):
        found += [(("debate", n), peer) for n, peer in enumerate(step.debate)]
    if join := join_of(step):
        if join.arbiter and join.arbiter != HUMAN:
            found.append((("join", "arbiter"), join.arbiter))
        if join.merge:
            found.append((("join", "merge"), join.merge))
    return found


def names_bound(step: t.AnyStep, *, inside_maps: bool) -> list[str]:
    """The names that the step and those inside it give to outputs."""
    names = [name] if (name := name_of(step)) else []
    if not isinstance(step, t.AgentStepSpec):
        names += [agent for _, agent in agents_of(step)]
    if inside_maps or not isinstance(step, t.MapSpec):
        for _, child in children(step):
            names += names_bound(child, inside_maps=inside_maps)
    return list(dict.fromkeys(names))


def branches_of(step: t.ParallelSpec) -> dict[str, t.AnyStep]:
    """The branches, under the names that they have in the results."""
    wanted = [_branch_name(each) or f"branch_{n}" for n, each in enumerate(step.parallel, 1)]
    branches: dict[str, t.AnyStep] = {}
    for stem, branch in zip(wanted, step.parallel, strict=True):
        name, count = stem, 1
        while name in branches or (name != stem and name in wanted):
            count += 1
            name = f"{stem}_{count}"
        branches[name] = branch
    return branches


def _branch_name(step: t.AnyStep) -> str | None:
    return name_of(step) or (_branch_name(step.do[-1]) if isinstance(step, t.DoSpec) else None)
