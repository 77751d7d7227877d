"""A task's record as a tree: steps, assignments, model and tool calls, and waits for people."""

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.entries import Entry, Event, span_id
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import ROUTER, SYNTHESIZER, TASK, Assign
from callboard.contracts.routing import parent_of
from callboard.contracts.usage import Usage
from callboard.contracts.values import digest
from callboard.observability.calls import add_calls
from callboard.observability.nodes import Kind, Node, State
from callboard.observability.record import TaskRecord

__all__ = ["Node", "timeline"]

_DECISIONS: dict[str, State] = {"withdrawn": "cancelled", "timeout": "failed"}


def timeline(record: TaskRecord) -> Node:
    """The task as far as it has got. What has not ended has no `end`."""
    if not record.router:
        raise CallboardError(
            "no_record",
            f"Task {record.task!r} has no journal: it has not been taken up yet, or was purged.",
        )
    tree = _Tree(record.task, record.router[0].time)
    try:
        for entry in record.router:
            tree.read(entry)
        for node in list(tree.nodes.values()):
            if node.kind == "assignment":
                add_calls(record.task, node, record.journals.get((node.actor, node.id), []))
    except KeyError as error:
        raise CallboardError(
            "bad_record",
            f"The record of task {record.task!r} has lost the start of {error}. "
            "`callboard verify` names what is missing.",
        ) from None
    root = tree.joined_up()
    if root.end is None and record.status and record.status.result.status == "waiting":
        root.status = "waiting"
    return root


class _Tree:
    """What the router's journal says. Nodes are joined up last, when the calls are known too."""

    def __init__(self, task: str, time: float) -> None:
        self._task = task
        self._root = Node(
            id=TASK, span_id=span_id(task, TASK), kind="task", name="", actor=ROUTER, start=time
        )
        self.nodes = {TASK: self._root}
        self._parents: dict[str, str] = {}
        self._callers: dict[str, str] = {}
        """The call that each delegate's step was started for."""
        self._joins: dict[str, Node] = {}

    def read(self, entry: Entry) -> None:
        for event in entry.events:
            self._on_task(event, entry.time)
            self._on_step(event, entry.time)
            self._on_assignment(event, entry.time)
            self._on_question(event, entry.time)
        for said in entry.said:
            if isinstance(said.body, Assign):
                node = self.nodes[said.step]
                node.input, node.input_hash = said.body.input, digest(said.body.input)
                node.fallback_for = said.body.stands_in_for

    def _on_task(self, event: Event, time: float) -> None:
        root = self._root
        match event:
            case e.TaskOpened(request=request):
                root.name, root.input = request.flow, request.input
                root.input_hash = digest(request.input)
                root.details |= {"submitter": event.submitter, "session": request.session}
            case e.TaskQueued():
                root.status, root.details["behind"] = "queued", event.behind
            case e.TaskAdmitted() if root.end is None:
                root.status = "running"
            case e.TaskDecided():
                root.output, root.failure = event.output, event.failure
            case e.TaskEnded():
                root.close(time, event.status, root.failure)
            case e.Degraded():
                self.nodes.get(event.step, root).degraded.append(event.note)

    def _on_step(self, event: Event, time: float) -> None:
        match event:
            case e.StepStarted():
                node = self._add("step", event.step, event.name, ROUTER, time)
                node.variant, node.input = event.kind, event.input
            case e.StepEnded():
                node = self.nodes[event.step]
                node.close(time, event.status, event.failure)
                node.output = event.output
                if event.kept:
                    node.details["kept"] = True
            case e.LoopStopped():
                self.nodes[event.step].details["stopped"] = event.reason
            case e.JoinOpened():
                node = self._add("join", event.join, "join", SYNTHESIZER, time)
                node.details["branches"] = event.total
                self._joins[event.step] = node
            case e.JoinDecided(verdict=verdict):
                node = self._joins[event.step]
                node.close(time, "failed" if verdict.failure else "completed", verdict.failure)
                node.output = msgspec.to_builtins(verdict, str_keys=True)
                node.details["missing"] = len(verdict.missing)

    def _on_assignment(self, event: Event, time: float) -> None:
        match event:
            case e.Dispatched():
                node = self._add("assignment", event.assignment, event.agent, event.agent, time)
                node.status, node.attempt = "queued", event.attempt
            case e.Recalled():
                node = self.nodes[event.assignment]
                if event.silent and node.details.get("recalled"):
                    node.close(time, node.status if node.end else "cancelled", node.failure)
                elif event.silent:
                    node.close(time, "failed", Failure("unavailable", "Its agent did not answer."))
                node.details["recalled"] = True
            case e.AssignmentClosed() if self.nodes[event.assignment].end is None:
                self.nodes[event.assignment].close(time, event.status, event.failure)
            case e.Delegated() if event.step.startswith(f"{event.assignment}-"):
                self._callers.setdefault(event.step, f"{event.assignment}/{event.call}")

    def _on_question(self, event: Event, time: float) -> None:
        match event:
            case e.QuestionAsked(question=question):
                name, parent = question.tool or event.purpose, event.assignment or event.step
                node = self._add("wait", f"question/{question.id}", name, ROUTER, time, parent)
                node.status, node.variant = "waiting", event.purpose
                node.input = msgspec.to_builtins(question)
                node.details["advisory"] = question.advisory
            case e.QuestionClosed(decision=decision):
                node = self.nodes[f"question/{event.question}"]
                late = Failure("timeout", "Nobody answered in time.")
                state = _DECISIONS.get(decision, "completed")
                node.close(time, state, late if decision == "timeout" else None)
                node.details |= {"decision": decision, "by": event.by, "reason": event.reason}

    def _add(
        self, kind: Kind, id: str, name: str, actor: str, time: float, parent: str | None = None
    ) -> Node:
        parent = parent or parent_of(id)
        while parent is not None and parent not in self.nodes:
            parent = parent_of(parent)
        self._parents[id] = parent or TASK
        span = span_id(self._task, id)
        self.nodes[id] = Node(id=id, span_id=span, kind=kind, name=name, actor=actor, start=time)
        return self.nodes[id]

    def joined_up(self) -> Node:
        calls = {call.id: call for node in self.nodes.values() for call in node.children}
        for id, parent_id in self._parents.items():
            node, parent = self.nodes[id], self.nodes[parent_id]
            calls.get(self._callers.get(id, ""), parent).children.append(node)
            _reconcile(node, parent)
        for node in reversed(list(self._root.walk())):
            _sum_up(node)
        return self._root


def _reconcile(node: Node, parent: Node) -> None:
    if node.kind == "join" and node.end is None and parent.end is not None:
        node.close(parent.end, "cancelled")
    if node.kind == "assignment" and parent.degraded:
        # The router repeats an agent's notes on its step once it has heard of them.
        repeated = {(note.code, note.message) for note in parent.degraded}
        node.degraded = [n for n in node.degraded if (n.code, n.message) not in repeated]


def _sum_up(node: Node) -> None:
    """Its children have been summed up already."""
    node.children.sort(key=lambda child: child.start)
    if node.kind == "assignment":
        node.usage = sum((c.usage for c in node.children if c.kind == "model"), Usage())
    own = node.usage if node.kind == "model" else Usage()
    node.total = sum((child.total for child in node.children), own)
    node.confidence = _confidence(node.output)
    active = [c for c in node.children if c.end is None and not c.details.get("advisory")]
    waits = active and all(c.status == "waiting" or c.kind == "join" for c in active)
    if node.status == "running" and waits and any(c.kind != "join" for c in active):
        node.status = "waiting"


def _confidence(output: Json) -> float | None:
    value = output.get("confidence") if isinstance(output, dict) else None
    # JSON's integers have no bound, and floats do.
    numeric = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300
    return float(output["confidence"]) if numeric else None
