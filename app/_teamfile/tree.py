"""Walks a flow's steps, using the roles that each kind declares for its keys."""

from collections.abc import Iterator, Mapping, Sequence

from callboard.contracts.plan import HUMAN
from callboard.contracts.steps import CHILD_ROLES, AgentStepSpec, BaseStepSpec, Where
from callboard.contracts.team import TeamSpec

MAIN = "main"


def flows_of(spec: TeamSpec) -> Mapping[str, BaseStepSpec]:
    """Return the team's flows. A team of one agent that declares none gets `main`."""
    workers = [name for name in spec.agents if name != spec.screen]
    if not spec.flows and len(workers) == 1:
        return {MAIN: AgentStepSpec(agent=workers[0])}
    return spec.flows


def walk(step: BaseStepSpec, where: Where = ()) -> Iterator[tuple[Where, BaseStepSpec]]:
    """Yield the step and every step inside it, each with its place in the file."""
    yield where, step
    for keys, child in step.values(*CHILD_ROLES):
        yield from walk(child, (*where, *keys))


def name_of(step: BaseStepSpec) -> str | None:
    """Return the name by which expressions refer to the step's output."""
    return step.as_ or step.first("agent", "flow")


def agents_of(step: BaseStepSpec) -> list[tuple[Where, str]]:
    """Return the agents that the step itself runs, in order."""
    found = step.values("agent", "peers")
    for keys, join in step.values("join"):
        if join.arbiter and join.arbiter != HUMAN:
            found.append(((*keys, "arbiter"), join.arbiter))
        if join.merge:
            found.append(((*keys, "merge"), join.merge))
    return found


def names_bound(step: BaseStepSpec, *, inside_maps: bool) -> list[str]:
    """Return the names that the step and those inside it give to outputs."""
    names = [name] if (name := name_of(step)) else []
    if not step.first("agent"):
        names += [agent for _, agent in agents_of(step)]
    for _, child in step.values(*(role for role in CHILD_ROLES if inside_maps or role != "each")):
        names += names_bound(child, inside_maps=inside_maps)
    return list(dict.fromkeys(names))


def named_branches(steps: Sequence[BaseStepSpec]) -> dict[str, BaseStepSpec]:
    """Return the branches under the unique names that they have in the results."""
    wanted = [_branch_name(each) or f"branch_{n}" for n, each in enumerate(steps, 1)]
    branches: dict[str, BaseStepSpec] = {}
    for stem, branch in zip(wanted, steps, strict=True):
        name, count = stem, 1
        while name in branches or (name != stem and name in wanted):
            count += 1
            name = f"{stem}_{count}"
        branches[name] = branch
    return branches


def _branch_name(step: BaseStepSpec) -> str | None:
    """An unnamed sequence is named after its last step."""
    sequence = step.values("sequence")
    return name_of(step) or (_branch_name(sequence[-1][1]) if sequence else None)
