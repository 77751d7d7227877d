"""Applies the events that grow and prune the tree of steps."""

from typing import Any

from callboard.actors.router.node import Node
from callboard.actors.router.state import TaskState, evolve
from callboard.actors.router.steps.agent import AgentNode
from callboard.actors.router.steps.debate import DebateNode
from callboard.actors.router.steps.do import DoNode
from callboard.actors.router.steps.flow import FlowNode
from callboard.actors.router.steps.gate import GateNode
from callboard.actors.router.steps.loop import LoopNode
from callboard.actors.router.steps.map import MapNode
from callboard.actors.router.steps.parallel import ParallelNode
from callboard.actors.router.steps.route import RouteNode
from callboard.actors.router.steps.value import ValueNode
from callboard.contracts.events import task as e

NODES: dict[str, type[Node[Any]]] = {
    "agent": AgentNode,
    "debate": DebateNode,
    "do": DoNode,
    "flow": FlowNode,
    "gate": GateNode,
    "loop": LoopNode,
    "map": MapNode,
    "parallel": ParallelNode,
    "route": RouteNode,
    "value": ValueNode,
}


@evolve.on(e.StepStarted)
def _started(state: TaskState, event: e.StepStarted, time: float) -> None:
    parent = state.nodes[event.parent] if event.parent else None
    node = state.nodes[event.step] = NODES[event.kind](event, state.plan.steps[event.at], parent)
    if parent:
        parent.children[node.id] = node
        parent.adopt(node)


@evolve.on(e.StepEnded)
def _ended(state: TaskState, event: e.StepEnded, time: float) -> None:
    node = state.nodes.pop(event.step)
    state.timers.pop(node.id, None)
    node.retire(state, event)
    if event.status == "completed" and not node.hops:
        state.partial = event.output
    if node.parent:
        del node.parent.children[node.id]
        node.parent.absorb(node, event)


@evolve.on(e.TimerSet)
def _timer_set(state: TaskState, event: e.TimerSet, time: float) -> None:
    if event.due is None:
        state.timers.pop(event.step, None)
    else:
        state.timers[event.step] = event.due


@evolve.on(e.Degraded)
def _degraded(state: TaskState, event: e.Degraded, time: float) -> None:
    state.degraded.append(event)
