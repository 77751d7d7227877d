"""Finds the roles in which a team's flows can run each agent. Some settings apply in only one."""

from dataclasses import dataclass, field

from callboard._teamfile import tree
from callboard._teamfile.plans import summariser_of
from callboard.actors.definition import Definition
from callboard.contracts.plan import HUMAN


@dataclass
class Roles:
    workers: set[str] = field(default_factory=set)
    """The agents that run as a step or as a delegate."""
    reviewers: set[str] = field(default_factory=set)
    """The screen, and the agents that approve calls."""
    fallbacks: dict[str, set[str]] = field(default_factory=dict)
    """Each fallback agent, with the agents that it replaces."""
    summarisers: set[str] = field(default_factory=set)

    @property
    def everyone(self) -> set[str]:
        return {*self.workers, *self.reviewers, *self.fallbacks, *self.summarisers}

    @classmethod
    def of(cls, definition: Definition) -> "Roles":
        spec, roles = definition.spec, cls()
        for body in tree.flows_of(spec).values():
            for _, step in tree.walk(body):
                roles.workers.update(name for _, name in tree.agents_of(step))
                if step.summarize and (summariser := summariser_of(definition, step)):
                    roles.summarisers.add(summariser)
        roles.reviewers.update([spec.screen] if spec.screen else [])
        before = None
        while before != (
            reached := (len(roles.everyone), len(roles.workers), len(roles.reviewers))
        ):
            before = reached
            roles._widen(definition)
        return roles

    def _widen(self, definition: Definition) -> None:
        agents = definition.spec.agents
        for name in self.workers:
            for other in set(agents[name].fallback) - {HUMAN}:
                self.fallbacks.setdefault(other, set()).add(name)
        for name in {*self.workers, *self.reviewers, *self.fallbacks}:
            self.workers.update(agents[name].helpers)
            self.reviewers |= approvers_of(definition, name)


def approvers_of(definition: Definition, agent: str) -> set[str]:
    """Return the agents that review this one's calls."""
    approvals = map(definition.approval_of, definition.spec.agents[agent].tools)
    return {name for approval in approvals if approval for name in approval.by} - {HUMAN}
