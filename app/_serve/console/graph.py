"""Turns a task's plan into nested boxes, each showing the state of its step."""

from collections import Counter, defaultdict

import msgspec

from callboard._operations.watched import Snapshot
from callboard.actors.router.children import children_of
from callboard.actors.router.step_ids import SUMMARISER
from callboard.contracts import plan as p
from callboard.contracts.events.task import StepStarted
from callboard.contracts.steps import has_role
from callboard.observability.nodes import Node

MAX_BOXES = 400
MAX_DEPTH = 40
_STATUS_PRIORITY = ("waiting", "running", "queued", "failed", "cancelled", "completed")
"""A step that ran several times shows the first of these that any run has."""


class Box(msgspec.Struct, kw_only=True):
    kind: str
    name: str
    note: str
    state: str
    """The status of its run, `pending` if the step may yet run, or `skipped` if it will not."""
    node: str | None
    """The run that gave the box its state. A map's steps run once for each item."""
    runs: dict[str, int]
    degraded: bool
    edge: str = ""
    """Why its parent would start it: a case, or a role such as `else`."""
    holders: list[str] = []
    """The agents that the step was handed to, in order."""
    children: list["Box"] = []
    cut: bool = False
    """Some children were left out, because the graph is too large."""


def graph(task: Snapshot, nodes: list[Node]) -> Box | None:
    plan = task.record.opened.plan if task.record.opened else None
    if plan is None:
        return None
    drawing = _Drawing(plan, task.starts, nodes)
    top = [node for start, node in drawing.started[None] if start.at == plan.root]
    return drawing.box(plan.root, top, "pending" if task.root.end is None else "skipped", 0)


def summary_box(task: Snapshot, nodes: list[Node]) -> Box | None:
    """The session's summary is written beside the flow, and is no part of it."""
    ids = {start.step for start in task.starts if start.slot == SUMMARISER}
    if not (run := next((node for node in nodes if node.id in ids), None)):
        return None
    return Box(
        kind="agent",
        name=run.name,
        note="of earlier turns",
        state=run.status,
        node=run.id,
        runs={run.status: 1},
        degraded=bool(run.degraded),
    )


class _Drawing:
    def __init__(self, plan: p.Plan, starts: list[StepStarted], nodes: list[Node]) -> None:
        self._plan, self._boxes = plan, 0
        by_id = {node.id: node for node in nodes}
        self.started: dict[str | None, list[tuple[StepStarted, Node]]] = defaultdict(list)
        for start in starts:
            self.started[start.parent].append((start, by_id[start.step]))

    def box(self, at: int, runs: list[Node], unreached: str, depth: int) -> Box:
        self._boxes += 1
        step = self._plan.steps[at]
        shown = min(runs, key=lambda run: _STATUS_PRIORITY.index(run.status), default=None)
        box = Box(
            kind=step.kind(),
            name=step.title(),
            note=step.note(),
            state=shown.status if shown else unreached,
            node=shown.id if shown else None,
            runs=dict(Counter(run.status for run in runs)),
            degraded=any(run.degraded for run in runs),
            holders=shown.details.get("holders", []) if shown else [],
        )
        below = [pair for run in runs for pair in self._started_by(step, run)]
        over = bool(runs) and all(run.end is not None for run in runs)
        chosen = has_role(box.kind, "cases") and bool(below)
        unreached = "skipped" if over or chosen else "pending" if runs else unreached
        for child, slot, edge in children_of(step, self._plan):
            if self._boxes >= MAX_BOXES or depth >= MAX_DEPTH:
                box.cut = True
                break
            own = [run for start, run in below if start.at == child and _fits(start.slot, slot)]
            box.children.append(self.box(child, own, unreached, depth + 1))
            box.children[-1].edge = edge
        return box

    def _started_by(self, step: p.Step, run: Node) -> list[tuple[StepStarted, Node]]:
        """Return the children that this run started. For a loop, omit all rounds but the last."""
        started = self.started[run.id]
        if not has_role(step.kind(), "round"):
            return started
        latest = max((start.slot for start, _ in started), default=0)
        return [(start, node) for start, node in started if start.slot == latest or start.slot < 0]


def _fits(taken: int, slot: int | None) -> bool:
    return taken >= 0 if slot is None else taken == slot
