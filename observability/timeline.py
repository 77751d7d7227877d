"""A task's record as a tree: steps, assignments, model and tool calls, sleeps and waits."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from callboard.contracts.base import Json
from callboard.contracts.entries import Entry, Event, span_id
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events import task as router
from callboard.contracts.messages import ROUTER, SYNTHESIZER, TASK, Assign, Submit
from callboard.contracts.routing import parent_of
from callboard.contracts.usage import Usage
from callboard.contracts.values import digest
from callboard.contracts.waits import SIGNALLED
from callboard.observability.calls import add_calls
from callboard.observability.nodes import Kind, Node, State
from callboard.observability.record import TaskRecord

_DECISIONS: dict[str, State] = {"withdrawn": "cancelled", "timeout": "failed"}


def timeline(record: TaskRecord, *, every_check: bool = False) -> Node:
    """Return the task's tree so far. A node that has not ended has no `end`.

    A remote agent's checks that brought no news are left out, unless `every_check` is set.
    """
    return Timeline(record.task, every_check=every_check).update(record)


class Timeline:
    """A task's tree, which can be brought up to date as the record grows.

    The router's events are applied to drafts, which have no children. `update` copies each draft
    that changed, and those above it, and adds calls, children and totals to the copy. So a tree
    that was returned never changes, and the next one shares its unchanged parts.
    """

    def __init__(self, task: str, *, every_check: bool = False) -> None:
        self._task, self._every_check = task, every_check
        self._entries_read = 0
        self._drafts: dict[str, Node] = {}
        self._changed: set[str] = set()
        self._built: dict[str, Node] = {}
        self._parents: dict[str, str] = {}
        self._children: dict[str, dict[str, None]] = defaultdict(dict)
        self._order: dict[str, int] = {}
        """Each node comes after its parent."""
        self._callers: dict[str, str] = {}
        """The call that each delegate's step, or wait for a signal, was started for."""
        self._sleeps: dict[str, float] = {}
        """When each call of `context.sleep` ends."""
        self._signals: dict[str, Json] = {}
        self._handed_by: dict[str, str] = {}
        self._assigned: dict[str, str] = {}
        """The latest assignment of each step."""
        self._joins: dict[str, str] = {}

    def update(self, record: TaskRecord, grown: Iterable[str] = ()) -> Node:
        """Return the tree. `grown` has the assignments whose journals have new entries."""
        if not record.router:
            raise CallboardError(
                "no_record",
                f"Task {self._task!r} has no journal: it has not been taken up yet, or was purged.",
            )
        if not self._drafts:
            self._add("task", TASK, "", ROUTER, record.router[0].time)
        try:
            for entry in record.router[self._entries_read :]:
                self._read(entry)
            self._entries_read = len(record.router)
            self._changed.update(grown)
            for id in sorted(self._stale(), key=self._order.__getitem__, reverse=True):
                self._built[id] = self._build(id, record)
        except KeyError as error:
            raise CallboardError(
                "bad_record",
                f"The record of task {record.task!r} has lost the start of {error}. "
                "`callboard verify` names what is missing.",
            ) from None
        self._changed.clear()
        root = self._built[TASK]
        if root.end is None and record.status and record.status.result.status == "waiting":
            return replace(root, status="waiting")
        return root

    def _draft(self, id: str) -> Node:
        """Return a node's draft, in order to change it."""
        self._changed.add(id)
        return self._drafts[id]

    def _read(self, entry: Entry) -> None:
        for event in entry.events:
            self._on_task(event, entry.time)
            self._on_step(event, entry.time)
            self._on_assignment(event, entry.time)
            self._on_question(event, entry.time)
            self._on_wait(event)
        for said in entry.said:
            if isinstance(said.body, Assign):
                node = self._draft(said.step)
                node.input, node.input_hash = said.body.input, digest(said.body.input)
                node.fallback_for = said.body.stands_in_for

    def _on_task(self, event: Event, time: float) -> None:
        root = self._draft(TASK)
        match event:
            case router.TaskOpened(request=request):
                root.name, root.input = request.flow, request.input
                root.input_hash = digest(request.input)
                root.details |= {"submitter": event.submitter, "session": request.session}
                root.details |= _share_of(request)
            case router.TaskQueued():
                root.status, root.details["behind"] = "queued", event.behind
            case router.TaskSteppedAside():
                root.details["overtaken"] = root.details.get("overtaken", 0) + 1
                root.details["stepped_aside"] = True
            case router.TaskAdmitted() | router.TaskReadmitted() if root.end is None:
                root.status = "running"
                root.details.pop("stepped_aside", None)
            case router.TaskDecided():
                root.output, root.failure = event.output, event.failure
            case router.TaskEnded():
                root.close(time, event.status, root.failure)
                root.details.pop("stepped_aside", None)
            case router.Degraded():
                node = self._draft(event.step) if event.step in self._drafts else root
                node.degraded.append(event.note)

    def _on_step(self, event: Event, time: float) -> None:
        match event:
            case router.StepStarted():
                node = self._add("step", event.step, event.name, ROUTER, time)
                node.variant, node.input = event.kind, event.input
            case router.StepEnded():
                node = self._draft(event.step)
                node.close(time, event.status, event.failure)
                node.output = event.output
                if event.kept:
                    node.details["kept"] = True
            case router.LoopStopped():
                self._draft(event.step).details["stopped"] = event.reason
            case router.JoinOpened():
                node = self._add("join", event.join, "join", SYNTHESIZER, time)
                node.details["branches"] = event.total
                self._joins[event.step] = node.id
            case router.JoinDecided(verdict=verdict):
                node = self._draft(self._joins[event.step])
                node.close(time, "failed" if verdict.failure else "completed", verdict.failure)
                node.output = msgspec.to_builtins(verdict, str_keys=True)
                node.details["missing"] = len(verdict.missing)

    def _on_assignment(self, event: Event, time: float) -> None:
        match event:
            case router.Dispatched():
                node = self._add("assignment", event.assignment, event.agent, event.agent, time)
                node.status, node.attempt = "queued", event.attempt
                self._assigned[event.step] = node.id
                if event.step in self._handed_by:
                    node.details["handed_by"] = self._handed_by[event.step]
            case router.HandedOff(step=step, handoff=handoff):
                self._handed_by[step] = handoff.by
                self._draft(self._assigned[step]).details["handed_to"] = handoff.to
                details = self._draft(step).details
                details["holders"] = [*details.get("holders", ()), handoff.to]
            case router.HolderResumed() if event.agent != self._draft(event.step).name:
                self._handed_by[event.step] = "an earlier turn"
                self._draft(event.step).details["holders"] = [event.agent]
            case router.Recalled():
                node = self._draft(event.assignment)
                if event.silent and node.details.get("recalled"):
                    node.close(time, node.status if node.end else "cancelled", node.failure)
                elif event.silent:
                    node.close(time, "failed", Failure("unavailable", "Its agent did not answer."))
                node.details["recalled"] = True
            case router.AssignmentClosed() if self._draft(event.assignment).end is None:
                self._draft(event.assignment).close(time, event.status, event.failure)
            case router.Delegated() if event.step.startswith(f"{event.assignment}-"):
                self._callers.setdefault(event.step, f"{event.assignment}/{event.call}")

    def _on_question(self, event: Event, time: float) -> None:
        match event:
            case router.QuestionAsked(question=question):
                name = question.tool or question.signal or event.purpose
                parent = event.assignment or event.step
                node = self._add("wait", f"question/{question.id}", name, ROUTER, time, parent)
                node.status, node.variant = "waiting", event.purpose
                node.input = msgspec.to_builtins(question)
                node.details["advisory"] = question.advisory
                node.until = question.expires_at
            case router.QuestionClosed(decision=decision):
                node = self._draft(f"question/{event.question}")
                late = Failure("timeout", "Nobody answered in time.")
                if node.variant == "signal":
                    late = Failure("timeout", f"the signal {node.name} did not come")
                state = _DECISIONS.get(decision, "completed")
                node.close(time, state, late if decision == "timeout" else None)
                node.details |= {"by": event.by, "reason": event.reason}
                node.details.setdefault("decision", decision)

    def _on_wait(self, event: Event) -> None:
        match event:
            # A timer that has rung is set again, with no time.
            case router.TimerSet() if event.due and self._draft(event.step).variant == "sleep":
                self._draft(event.step).until = event.due
            case router.CallTimerSet(is_poll=False):
                self._sleeps[f"{event.assignment}/{event.call}"] = event.due
                self._changed.add(event.assignment)
            case router.QuestionAsked(purpose="signal", call=str()):
                self._callers[f"question/{event.question.id}"] = f"{event.assignment}/{event.call}"
            case router.SignalReceived():
                self._signals[event.id] = event.signal.value
            case router.SignalTaken(question=str()):
                node = self._draft(f"question/{event.question}")
                node.output, node.details["decision"] = self._signals[event.id], SIGNALLED

    def _add(
        self, kind: Kind, id: str, name: str, actor: str, time: float, parent: str | None = None
    ) -> Node:
        parent = parent or parent_of(id)
        while parent is not None and parent not in self._drafts:
            parent = parent_of(parent)
        if id != TASK:
            self._parents[id] = parent or TASK
            self._children[parent or TASK][id] = None
        self._order.setdefault(id, len(self._order))
        span = span_id(self._task, id)
        self._drafts[id] = Node(id=id, span_id=span, kind=kind, name=name, actor=actor, start=time)
        return self._draft(id)

    def _stale(self) -> set[str]:
        """Return what changed, the children that `_reconcile` fits to it, and all above it."""
        stale = {
            child
            for id in self._changed
            for child in self._children.get(id, ())
            if self._drafts[child].kind in ("join", "assignment")
        }
        above: set[str] = set()
        for changed in self._changed:
            id: str | None = changed
            while id is not None and id not in above:
                above.add(id)
                id = self._parents.get(id)
        return stale | above

    def _build(self, id: str, record: TaskRecord) -> Node:
        """Complete a copy of the draft. Its children must be built already."""
        draft = self._drafts[id]
        node = replace(
            draft, details={**draft.details}, degraded=[*draft.degraded], takeovers=[], children=[]
        )
        if node.kind == "assignment":
            add_calls(
                self._task, node, record.journals.get((node.actor, id), []), self._every_check
            )
        calls = {call.id: call for call in node.children}
        for child in self._children.get(id, ()):
            calls.get(self._callers.get(child, ""), node).children.append(self._built[child])
        for call in calls.values():
            call.until = self._sleeps.get(call.id, call.until)
            _sum_up(call)
        if id != TASK:
            _reconcile(node, self._drafts[self._parents[id]])
        _sum_up(node)
        return node


def _reconcile(node: Node, parent: Node) -> None:
    if node.kind == "join" and node.end is None and parent.end is not None:
        node.close(parent.end, "cancelled")
    if node.kind == "assignment" and parent.degraded:
        # The router copies an agent's notes to its step, so drop the duplicates.
        repeated = {(note.code, note.message) for note in parent.degraded}
        node.degraded = [n for n in node.degraded if (n.code, n.message) not in repeated]


def _sum_up(node: Node) -> None:
    """Compute a node's totals and status. Its children's must be computed already."""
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


def _share_of(request: Submit) -> dict[str, Json]:
    """Return whichever of these options the submission gave."""
    given = {
        "tenant": request.tenant,
        "priority": None if request.priority == "normal" else request.priority,
        "if_busy": None if request.if_busy == "queue" else request.if_busy,
        "budget": request.budget and request.budget.shown(),
    }
    return {name: value for name, value in given.items() if value is not None}
