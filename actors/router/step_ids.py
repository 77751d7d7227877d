"""How steps get their ids. An id is the parent's, a dash, and the step's slot in that parent."""

from collections.abc import Iterator

from callboard.contracts import plan as p

ROOT = "0"
OTHERWISE, ARBITER, MERGER, DELEGATE, REVIEWER = -1, -2, -3, -4, -5
"""The slots of children that are not a position, branch, item or round."""
_ROLE_NAMES = {OTHERWISE: "else", ARBITER: "arbiter", MERGER: "merge"}


def child_id(parent: str, slot: int) -> str:
    return f"{parent}-{_ROLE_NAMES.get(slot, slot)}"


def last_steps(
    plan: p.Plan, at: int | None = None, id: str = ROOT
) -> Iterator[tuple[str, p.AgentStep]]:
    """Yield each agent's step whose output can become the task's unchanged, with its id."""
    children: dict[int, int | None] = {}
    match step := plan.steps[plan.root if at is None else at]:
        case p.AgentStep():
            yield id, step
        case p.FlowStep():
            children = {0: step.body}
        case p.DoStep():
            children = {len(step.steps) - 1: step.steps[-1]}
        case p.RouteStep():
            children = {**dict(enumerate(step.cases.values())), OTHERWISE: step.otherwise}
    for slot, child in children.items():
        if child is not None:
            yield from last_steps(plan, child, child_id(id, slot))
