"""A task's plan as nested boxes, each in the state that its step has reached."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from callboard.actors.router.step_ids import ARBITER, MERGER, OTHERWISE
from callboard.contracts import plan as p
from callboard.contracts.events.task import StepStarted
from callboard.observability.nodes import Node
from callboard.observability.record import TaskRecord

MAX_BOXES = 400
MAX_DEPTH = 40
_MOST_TELLING = ("waiting", "running", "queued", "failed", "cancelled", "completed")


class Box(msgspec.Struct, kw_only=True):
    kind: str
    name: str
    note: str
    state: str
    """A node's state, `pending` if the step may yet run, or `skipped` if it will not."""
    node: str | None
    """The run that gave the box its state. A map's steps run once for each item."""
    runs: dict[str, int]
    degraded: bool
    edge: str = ""
    """Why its parent would run it: a case, or a role such as `else`."""
    children: list["Box"] = []
    cut: bool = False


def graph(record: TaskRecord, root: Node) -> Box | None:
    plan = record.opened.plan if record.opened else None
    if plan is None:
        return None
    drawing = _Drawing(plan, record, root)
    top = [node for start, node in drawing.started[None] if start.at == plan.root]
    return drawing.box(plan.root, top, "pending" if root.end is None else "skipped", 0)


class _Drawing:
    def __init__(self, plan: p.Plan, record: TaskRecord, root: Node) -> None:
        self._plan, self._boxes = plan, 0
        nodes = {node.id: node for node in root.walk()}
        self.started: dict[str | None, list[tuple[StepStarted, Node]]] = defaultdict(list)
        for event in (event for entry in record.router for event in entry.events):
            if isinstance(event, StepStarted):
                self.started[event.parent].append((event, nodes[event.step]))

    def box(self, at: int, runs: list[Node], unreached: str, depth: int) -> Box:
        self._boxes += 1
        step = self._plan.steps[at]
        kind = str(step.__struct_config__.tag)
        telling = min(runs, key=lambda run: _MOST_TELLING.index(run.status), default=None)
        box = Box(
            kind=kind,
            name=step.name or (step.agent if isinstance(step, p.AgentStep) else ""),
            note=_note(step),
            state=telling.status if telling else unreached,
            node=telling.id if telling else None,
            runs=dict(Counter(run.status for run in runs)),
            degraded=any(run.degraded for run in runs),
        )
        below = [pair for run in runs for pair in self._begun_by(step, run)]
        over = bool(runs) and all(run.end is not None for run in runs)
        chosen = isinstance(step, p.RouteStep) and bool(below)
        unreached = "skipped" if over or chosen else "pending" if runs else unreached
        for edge, child, slot in _parts(step, self._plan):
            if self._boxes >= MAX_BOXES or depth >= MAX_DEPTH:
                box.cut = True
                break
            own = [node for start, node in below if start.at == child and _fills(start.slot, slot)]
            box.children.append(self.box(child, own, unreached, depth + 1))
            box.children[-1].edge = edge
        return box

    def _begun_by(self, step: p.Step, run: Node) -> list[tuple[StepStarted, Node]]:
        """Of a loop, only the latest round and what followed it."""
        begun = self.started[run.id]
        if not isinstance(step, p.LoopStep):
            return begun
        latest = max((start.slot for start, _ in begun), default=0)
        return [(start, node) for start, node in begun if start.slot == latest or start.slot < 0]


def _parts(step: p.Step, plan: p.Plan) -> Iterator[tuple[str, int, int | None]]:
    """Each part's edge, position in the plan and slot. A body runs in every slot from 0 up."""
    match step:
        case p.DoStep():
            yield from (("", at, slot) for slot, at in enumerate(step.steps))
        case p.ParallelStep():
            yield from (("", at, slot) for slot, at in enumerate(step.branches.values()))
        case p.RouteStep():
            yield from ((case, at, slot) for slot, (case, at) in enumerate(step.cases.items()))
        case p.DebateStep():
            yield from (("", plan.agents[peer].step, slot) for slot, peer in enumerate(step.peers))
        case p.MapStep() | p.LoopStep() | p.FlowStep():
            yield "", step.body, None
    if isinstance(step, p.RouteStep | p.LoopStep | p.GateStep) and step.otherwise is not None:
        yield "else", step.otherwise, OTHERWISE
    if isinstance(step, p.ParallelStep | p.MapStep | p.DebateStep):
        if step.join.arbiter and step.join.arbiter != p.HUMAN:
            yield "arbiter", plan.agents[step.join.arbiter].step, ARBITER
        if step.join.merge:
            yield "merge", plan.agents[step.join.merge].step, MERGER


def _fills(taken: int, slot: int | None) -> bool:
    return taken >= 0 if slot is None else taken == slot


def _note(step: p.Step) -> str:
    match step:
        case p.AgentStep() if step.name not in (None, step.agent):
            return step.agent
        case p.MapStep():
            return step.items
        case p.RouteStep():
            return step.on
        case p.LoopStep():
            return f"until {step.until}" if step.until else f"up to {step.max_rounds} rounds"
        case p.DebateStep():
            return f"up to {step.max_rounds} rounds"
        case p.GateStep() if not step.blocking:
            return "advisory"
        case p.FlowStep():
            return step.flow
    return ""
