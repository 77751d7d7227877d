"""An assignment's part of a timeline: its model calls, tool calls and waits, from its journal."""

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.entries import Entry, Event, span_id
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as agent
from callboard.contracts.messages import Finished
from callboard.contracts.models import FAULT_CODES
from callboard.contracts.usage import Usage
from callboard.contracts.values import digest
from callboard.observability.nodes import Kind, Node, State
from callboard.observability.remote_checks import drop_idle_checks

_UNREPORTED = Usage(unreported_calls=1)
_TOOL_STATES: dict[str, State] = {
    "done": "completed",
    "failed": "failed",
    "lost": "lost",
    "unknown": "unknown",
}


def add_calls(task: str, assignment: Node, entries: list[Entry], every_check: bool) -> None:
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
