"""A task's record as a tree: steps, assignments, model and tool calls, sleeps and waits."""

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.entries import Entry, Event, span_id
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events import assignment as agent
from callboard.contracts.events import task as router
from callboard.contracts.messages import ROUTER, SYNTHESIZER, TASK, Assign, Finished, Submit
from callboard.contracts.models import FAULT_CODES
from callboard.contracts.routing import parent_of
from callboard.contracts.usage import Usage
from callboard.contracts.values import digest
from callboard.contracts.waits import SIGNALLED
from callboard.observability.nodes import Kind, Node, State
from callboard.observability.record import TaskRecord
from callboard.observability.remote_checks import drop_idle_checks

_DECISIONS: dict[str, State] = {"withdrawn": "cancelled", "timeout": "failed"}
_UNREPORTED = Usage(unreported_calls=1)
_TOOL_STATES: dict[str, State] = {
    "done": "completed",
    "failed": "failed",
    "lost": "lost",
    "unknown": "unknown",
}


def timeline(record: TaskRecord, *, every_check: bool = False) -> Node:
    """Return the task's tree so far. A node that has not ended has no `end`.

    A remote agent's checks that brought no news are left out, unless `every_check` is set.
    """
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
                entries = record.journals.get((node.actor, node.id), [])
                _add_calls(record.task, node, entries, every_check)
    except KeyError as error:
        raise CallboardError(
            "bad_record",
            f"The record of task {record.task!r} has lost the start of {error}. "
            "`callboard verify` names what is missing.",
        ) from None
    root = tree.assembled()
    if root.end is None and record.status and record.status.result.status == "waiting":
        root.status = "waiting"
    return root


class _Tree:
    """Reads the router's journal into nodes. They are linked last, once the calls are known too."""

    def __init__(self, task: str, time: float) -> None:
        self._task = task
        self._root = Node(
            id=TASK, span_id=span_id(task, TASK), kind="task", name="", actor=ROUTER, start=time
        )
        self.nodes = {TASK: self._root}
        self._parents: dict[str, str] = {}
        self._callers: dict[str, str] = {}
        """The call that each delegate's step, or wait for a signal, was started for."""
        self._sleeps: dict[str, float] = {}
        """When each call of `context.sleep` ends."""
        self._signals: dict[str, Json] = {}
        self._handed_by: dict[str, str] = {}
        self._assigned: dict[str, Node] = {}
        """The latest assignment of each step."""
        self._joins: dict[str, Node] = {}

    def read(self, entry: Entry) -> None:
        for event in entry.events:
            self._on_task(event, entry.time)
            self._on_step(event, entry.time)
            self._on_assignment(event, entry.time)
            self._on_question(event, entry.time)
            self._on_wait(event)
        for said in entry.said:
            if isinstance(said.body, Assign):
                node = self.nodes[said.step]
                node.input, node.input_hash = said.body.input, digest(said.body.input)
                node.fallback_for = said.body.stands_in_for

    def _on_task(self, event: Event, time: float) -> None:
        root = self._root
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
                self.nodes.get(event.step, root).degraded.append(event.note)

    def _on_step(self, event: Event, time: float) -> None:
        match event:
            case router.StepStarted():
                node = self._add("step", event.step, event.name, ROUTER, time)
                node.variant, node.input = event.kind, event.input
            case router.StepEnded():
                node = self.nodes[event.step]
                node.close(time, event.status, event.failure)
                node.output = event.output
                if event.kept:
                    node.details["kept"] = True
            case router.LoopStopped():
                self.nodes[event.step].details["stopped"] = event.reason
            case router.JoinOpened():
                node = self._add("join", event.join, "join", SYNTHESIZER, time)
                node.details["branches"] = event.total
                self._joins[event.step] = node
            case router.JoinDecided(verdict=verdict):
                node = self._joins[event.step]
                node.close(time, "failed" if verdict.failure else "completed", verdict.failure)
                node.output = msgspec.to_builtins(verdict, str_keys=True)
                node.details["missing"] = len(verdict.missing)

    def _on_assignment(self, event: Event, time: float) -> None:
        match event:
            case router.Dispatched():
                node = self._add("assignment", event.assignment, event.agent, event.agent, time)
                node.status, node.attempt = "queued", event.attempt
                self._assigned[event.step] = node
                if event.step in self._handed_by:
                    node.details["handed_by"] = self._handed_by[event.step]
            case router.HandedOff(step=step, handoff=handoff):
                self._handed_by[step] = handoff.by
                self._assigned[step].details["handed_to"] = handoff.to
                self.nodes[step].details.setdefault("holders", []).append(handoff.to)
            case router.HolderResumed() if event.agent != self.nodes[event.step].name:
                self._handed_by[event.step] = "an earlier turn"
                self.nodes[event.step].details["holders"] = [event.agent]
            case router.Recalled():
                node = self.nodes[event.assignment]
                if event.silent and node.details.get("recalled"):
                    node.close(time, node.status if node.end else "cancelled", node.failure)
                elif event.silent:
                    node.close(time, "failed", Failure("unavailable", "Its agent did not answer."))
                node.details["recalled"] = True
            case router.AssignmentClosed() if self.nodes[event.assignment].end is None:
                self.nodes[event.assignment].close(time, event.status, event.failure)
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
                node = self.nodes[f"question/{event.question}"]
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
            case router.TimerSet() if event.due and self.nodes[event.step].variant == "sleep":
                self.nodes[event.step].until = event.due
            case router.CallTimerSet(is_poll=False):
                self._sleeps[f"{event.assignment}/{event.call}"] = event.due
            case router.QuestionAsked(purpose="signal", call=str()):
                self._callers[f"question/{event.question.id}"] = f"{event.assignment}/{event.call}"
            case router.SignalReceived():
                self._signals[event.id] = event.signal.value
            case router.SignalTaken(question=str()):
                node = self.nodes[f"question/{event.question}"]
                node.output, node.details["decision"] = self._signals[event.id], SIGNALLED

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

    def assembled(self) -> Node:
        calls = {call.id: call for node in self.nodes.values() for call in node.children}
        for id in self._sleeps.keys() & calls.keys():
            calls[id].until = self._sleeps[id]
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


def _add_calls(task: str, assignment: Node, entries: list[Entry], every_check: bool) -> None:
    reader = _AssignmentReader(task, assignment)
    for entry in entries:
        if entry.takeover:
            assignment.takeovers.append(entry.time)
        for event in entry.events:
            reader.on_assignment(event, entry.time)
            reader.on_model(event, entry.time)
            reader.on_tool(event, entry.time)
            reader.on_wait(event, entry.time)
        for said in entry.said:
            if isinstance(said.body, Finished):
                assignment.output = said.body.output
    if reader.is_remote and not every_check:
        drop_idle_checks(assignment)


class _AssignmentReader:
    def __init__(self, task: str, assignment: Node) -> None:
        self._task = task
        self._assignment = assignment
        self._brief = agent.Brief()
        self._by_effect: dict[str, Node] = {}
        self._by_call: dict[str, Node] = {}
        """The latest start of each call, or the call itself until it has one."""
        self._started: set[str] = set()
        self._last_model: Node | None = None
        self._last_try: dict[str, Node] = {}
        self._waits: dict[str, Node] = {}

    @property
    def is_remote(self) -> bool:
        return self._brief.is_remote

    def on_assignment(self, event: Event, time: float) -> None:
        node = self._assignment
        match event:
            case agent.Assigned(brief=brief):
                self._brief = brief
                node.model = brief.model_name or brief.model
                node.details["queued_seconds"] = round(max(time - node.start, 0), 6)
                node.details["instructions"] = brief.instructions
                if node.status == "queued":
                    node.status = "running"
            case agent.ModelAdopted():
                node.model = event.model_name
            case agent.Instructed():
                node.details["instructions"] = event.instructions
            case agent.Noted():
                node.degraded.append(event.note)
            case agent.AssignmentEnded() if node.end is None:
                node.close(time, event.status, event.failure)
            case agent.AssignmentEnded() if node.end is not None:
                # The router's outcome takes precedence, since the task continued with that one.
                node.close(min(time, node.end), node.status, node.failure)

    def on_model(self, event: Event, time: float) -> None:
        match event:
            case agent.ModelRequested():
                self._request(event, time)
            case agent.ModelAnswered(reply=reply):
                node = self._stop(event.effect, time, event.seconds, "completed")
                calls = [{"name": call.name, "arguments": call.arguments} for call in reply.calls]
                node.output, node.usage = {"text": reply.text, "calls": calls}, event.usage
                node.details |= {"cut_off": reply.cut_off, "estimated": reply.estimated}
                node.details["repairs"] = list(reply.repairs)
            case agent.ModelFailed(fault=fault):
                failure = Failure(FAULT_CODES[fault.kind], fault.message)
                node = self._stop(event.effect, time, event.seconds, "failed", failure)
                node.usage = event.usage or (_UNREPORTED if fault.maybe_billed else Usage())
            case agent.ModelLost(reason="aborted"):
                self._stop(event.effect, time, event.seconds, "cancelled").usage = _UNREPORTED
            case agent.ModelLost():
                failure = Failure("lost", "Its process stopped before the answer was stored.")
                self._stop(event.effect, time, event.seconds, "lost", failure).usage = _UNREPORTED
            case agent.ModelSettled():
                self._by_effect[event.effect].usage = event.usage
                self._by_effect[event.effect].details["settled"] = True
            case agent.ReplyRefused() if self._last_model:
                self._last_model.details |= {"refused": True, "correction": event.correction}

    def on_tool(self, event: Event, time: float) -> None:
        match event:
            case agent.CallMade():
                node = self._by_call[event.call] = self._add("tool", event.call, event.name, time)
                kinds = (o.kind for o in self._brief.offers if o.tool.name == event.name)
                node.variant = event.kind or ("delegate" if event.delegate else next(kinds, "tool"))
                node.status, node.details["call"] = "queued", event.call
                _set_input(node, event.arguments)
            case agent.CallSent() if (node := self._by_call[event.call]).end is None:
                node.status = "running" if node.variant in ("delegate", "sleep") else "waiting"
            case agent.CallGranted():
                _set_input(self._next_start(event.call, time), event.arguments)
            case agent.ToolStarted():
                node = self._by_effect[event.effect] = self._next_start(event.call, time)
                node.span_id = span_id(self._task, self._assignment.id, event.effect)
                node.start, node.status = time, "running"
                self._started.add(node.id)
            case agent.ToolStopped():
                state = _TOOL_STATES[event.outcome]
                self._stop(event.effect, time, event.seconds, state, event.failure)
            case agent.ToolSettled():
                self._by_effect[event.effect].status = _TOOL_STATES[event.outcome]
                self._by_effect[event.effect].details["settled"] = True
            case agent.CallEnded():
                self._end_call(event, time)
            case agent.AssignmentEnded():
                for node in self._by_call.values():
                    if node.end is None:
                        node.close(time, "cancelled")

    def on_wait(self, event: Event, time: float) -> None:
        match event:
            case agent.Parked(call=call, outage=outage):
                place = f"w{len(self._assignment.children)}"
                node = self._waits[call] = self._add("wait", place, outage.service, time)
                node.status, node.variant, node.output = "queued", "outage", outage.reason
            case agent.SleepStarted(call=call):
                place, tool = f"w{len(self._assignment.children)}", self._by_call[call].name
                node = self._waits[call] = self._add("wait", place, tool, time)
                node.status, node.variant, node.until = "queued", "poll", time + event.seconds
            case agent.Woken(call=call) | agent.SleepEnded(call=call):
                self._waits.pop(call).close(time, "completed")
            case agent.AssignmentEnded():
                for node in self._waits.values():
                    node.close(time, "cancelled")

    def _request(self, event: agent.ModelRequested, time: float) -> None:
        model, before = self._assignment.model, self._last_try.get(event.call)
        node = self._add("model", event.effect, model or "model", time)
        node.model, node.variant, node.input_hash = model, event.purpose, event.input_hash
        node.details["input_bytes"] = event.input_bytes
        if before and before.status != "completed":
            node.attempt = before.attempt + 1
        self._last_model = self._last_try[event.call] = self._by_effect[event.effect] = node

    def _next_start(self, call: str, time: float) -> Node:
        """Return the node for a call's next start: the call's own node first, and then new ones."""
        last = self._by_call[call]
        if last.id not in self._started:
            return last
        node = self._add("tool", f"{call}.{last.attempt + 1}", last.name, time)
        node.input, node.input_hash, node.variant = last.input, last.input_hash, last.variant
        node.attempt, node.details["call"] = last.attempt + 1, call
        self._by_call[call] = node
        return node

    def _end_call(self, event: agent.CallEnded, time: float) -> None:
        node = self._by_call[event.call]
        if node.end is None:
            node.close(time, "failed" if event.failure else "completed", event.failure)
        node.output, node.failure = event.output, node.failure or event.failure
        marks = ("ref", "characters", "untrusted", "stale", "warning")
        node.details |= {k: v for k, v in msgspec.structs.asdict(event).items() if k in marks and v}

    def _add(self, kind: Kind, place: str, name: str, time: float) -> Node:
        owner = self._assignment
        node = Node(
            id=f"{owner.id}/{place}",
            span_id=span_id(self._task, owner.id, place),
            kind=kind,
            name=name,
            actor=owner.actor,
            start=time,
        )
        owner.children.append(node)
        return node

    def _stop(
        self, effect: str, time: float, seconds: float, status: State, why: Failure | None = None
    ) -> Node:
        node = self._by_effect[effect]
        if seconds:
            node.start = max(node.start, time - seconds)
        node.close(time, status, why)
        return node


def _set_input(node: Node, arguments: Json) -> None:
    node.input, node.input_hash = arguments, digest(arguments)


def _share_of(request: Submit) -> dict[str, Json]:
    """Return whichever of these options the submission gave."""
    given = {
        "tenant": request.tenant,
        "priority": None if request.priority == "normal" else request.priority,
        "if_busy": None if request.if_busy == "queue" else request.if_busy,
        "budget": request.budget and request.budget.shown(),
    }
    return {name: value for name, value in given.items() if value is not None}
