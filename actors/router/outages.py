"""Holds work that waits for a model or tool. `agent/outages.py` explains the exchange."""

from callboard.actors.router.agent_node import agent_node
from callboard.actors.router.state import Assignment, TaskState
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.messages import Outage, Wait, Wake
from callboard.contracts.plan import HUMAN


def wait(turn: RouterTurn, assignment: Assignment, request: Wait) -> None:
    node, outage = agent_node(turn.state, assignment.step), request.outage
    fallbacks = node.candidates(turn.state)[node.attempt + 1 :]
    has_fallback = HUMAN in fallbacks or (bool(fallbacks) and not node.acted)
    until = 0 if has_fallback and request.fails_step else outage.until
    tenant = turn.state.opening.request.tenant
    wake = Wake(request.call, outage.service, request.due, until, request.spread_seconds, tenant)
    turn.say(assignment.agent, assignment.id, wake, assignment.hops)


def outages_of(state: TaskState) -> list[Outage]:
    """Return what the task waits for, with one item for each agent and service."""
    found = {
        (outage.agent, outage.service): outage
        for assignment in state.assignments.values()
        if not assignment.recalled
        for outage in assignment.report.outages
    }
    return list(found.values())
