"""Which children a stored step can start, read from the roles that its kind declares."""

from collections.abc import Iterator
from typing import NamedTuple

from callboard.actors.router.step_ids import ARBITER, MERGER, OTHERWISE, ROOT, child_id
from callboard.contracts import plan as p
from callboard.contracts.steps import SPECS, has_role, keys_of


class Child(NamedTuple):
    """A step that its parent may start."""

    at: int
    """Its position in the plan."""
    slot: int | None
    """None for a body, which takes a new slot from 0 up each time that it runs."""
    label: str = ""
    """Why the parent would start it: a case, or a role such as `else`."""


def children_of(step: p.Step, plan: p.Plan) -> Iterator[Child]:
    """Yield the children that the step's kind declares."""
    for key in keys_of(SPECS[step.kind()]).values():
        value = getattr(step, "body" if key.role == "flow" else key.stored_as)
        match key.role:
            case "sequence":
                yield from (Child(at, slot) for slot, at in enumerate(value))
            case "branches":
                yield from (Child(at, slot) for slot, at in enumerate(value.values()))
            case "cases":
                yield from (Child(value[case], slot, case) for slot, case in enumerate(value))
            case "peers":
                yield from (Child(plan.agents[peer].step, slot) for slot, peer in enumerate(value))
            case "each" | "round" | "flow":
                yield Child(value, None)
            case "else" if value is not None:
                yield Child(value, OTHERWISE, "else")
            case "join":
                if value.arbiter and value.arbiter != p.HUMAN:
                    yield Child(plan.agents[value.arbiter].step, ARBITER, "arbiter")
                if value.merge:
                    yield Child(plan.agents[value.merge].step, MERGER, "merge")


def last_steps(
    plan: p.Plan, at: int | None = None, id: str = ROOT
) -> Iterator[tuple[str, p.AgentStep]]:
    """Yield each agent's step whose output can become the task's unchanged, with its id."""
    step = plan.steps[plan.root if at is None else at]
    children = list(children_of(step, plan))
    if isinstance(step, p.AgentStep):
        yield id, step
    elif has_role(step.kind(), "sequence", "cases", "flow"):
        for child in children[-1:] if has_role(step.kind(), "sequence") else children:
            yield from last_steps(plan, child.at, child_id(id, child.slot or 0))
