"""Handoffs: an agent gives its step to another, whose answer is then the step's output.

The step stays one node, with a new assignment. So whatever binds the step binds its new holder:
its schema and guard, the ban on fallback after a `once` call, and the budgets of those before.
"""

from callboard.actors.router.agent_node import BaseAgentNode, agent_node
from callboard.actors.router.state import Assignment, TaskState
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.conversation import Handoff
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.plan import Plan


def hops_left(state: TaskState, node: BaseAgentNode) -> int:
    return state.plan.max_hops - node.hops - len(node.handoffs)


def refusal(
    state: TaskState, node: BaseAgentNode, assignment: Assignment, handoff: Handoff
) -> Failure | None:
    """The agent was told its limits. This holds them against one that has other ideas."""
    allowed = state.plan.agents[assignment.agent].handoffs if node.is_own_work else ()
    if handoff.by != assignment.agent or handoff.to not in allowed:
        return Failure("not_allowed", f"{assignment.agent} may not hand off to {handoff.to[:64]}.")
    if hops_left(state, node) <= 0:
        return Failure("max_hops", f"It would pass the team's `max_hops`, {state.plan.max_hops}.")
    return None


def resume_holder(turn: RouterTurn, node: BaseAgentNode) -> None:
    """Give the step to the agent that had it in the session's last task, if the plan allows."""
    state = turn.state
    holder = state.holders.get(_key(state, node) or "", node.step.agent)
    if holder == node.step.agent:
        return
    if holder in _reach(state.plan, node.step.agent):
        turn.record(e.HolderResumed(node.id, holder))
    else:
        message = f"{holder} had this conversation, but can no longer be handed it."
        turn.degrade(node, node.failure("not_allowed", f"{message} {node.step.agent} takes it."))
        turn.record(e.HolderResumed(node.id, node.step.agent))


def _reach(plan: Plan, agent: str) -> list[str]:
    """Return the agents to which handoffs can lead, also those of fallbacks."""
    found, reached = [agent], list[str]()
    for name in found:
        if rule := plan.agents.get(name):
            reached += rule.handoffs
            found += [each for each in (*rule.handoffs, *rule.fallback) if each not in found]
    return reached


def _key(state: TaskState, node: BaseAgentNode) -> str | None:
    """A step is known by name, which outlasts an edit of the flow. A delegate's has no holder."""
    is_in_flow = state.opening.request.session is not None and node.is_own_work and not node.hops
    return f"{state.opening.request.flow} {node.label}" if is_in_flow else None


def apply_handed_off(state: TaskState, event: e.HandedOff) -> None:
    node = agent_node(state, event.step)
    node.handoffs.append(event.handoff)
    node.holder, node.inherited_pools = event.handoff.to, node.last_pools
    if key := _key(state, node):
        state.new_holders[key] = node.holder


def apply_holder_resumed(state: TaskState, event: e.HolderResumed) -> None:
    node = agent_node(state, event.step)
    node.holder = event.agent
    if event.agent == node.step.agent and (key := _key(state, node)):
        state.new_holders[key] = event.agent
