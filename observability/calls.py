"""Reads an agent's journal into its assignment's node: the model and tool calls beneath it."""

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.entries import Entry, Event, span_id
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import Finished
from callboard.contracts.models import FAULT_CODES
from callboard.contracts.values import digest
from callboard.observability.nodes import Kind, Node, State

_TOOL_STATES: dict[str, State] = {
    "done": "completed",
    "failed": "failed",
    "lost": "lost",
    "unknown": "unknown",
}


def add_calls(task: str, assignment: Node, entries: list[Entry]) -> None:
    reader = _Reader(task, assignment)
    for entry in entries:
        if entry.takeover:
            assignment.takeovers.append(entry.time)
        for event in entry.events:
            reader.on_assignment(event, entry.time)
            reader.on_model(event, entry.time)
            reader.on_tool(event, entry.time)
        for said in entry.said:
            if isinstance(said.body, Finished):
                assignment.output = said.body.output


class _Reader:
    def __init__(self, task: str, assignment: Node) -> None:
        self._task = task
        self._assignment = assignment
        self._brief = e.Brief()
        self._by_effect: dict[str, Node] = {}
        self._by_call: dict[str, Node] = {}
        """The latest start of each call, or the call itself until it has one."""
        self._started: set[str] = set()
        self._last_model: Node | None = None

    def on_assignment(self, event: Event, time: float) -> None:
        node = self._assignment
        match event:
            case e.Assigned(brief=brief):
                self._brief = brief
                node.model = brief.model_name or brief.model
                node.details["queued_seconds"] = round(max(time - node.start, 0), 6)
                node.details["instructions"] = brief.instructions
                if node.status == "queued":
                    node.status = "running"
            case e.Noted():
                node.degraded.append(event.note)
            case e.AssignmentEnded() if node.end is None:
                node.close(time, event.status, event.failure)
            case e.AssignmentEnded() if node.end is not None:
                # The router's word on the outcome stands: it is what the task went on with.
                node.close(min(time, node.end), node.status, node.failure)

    def on_model(self, event: Event, time: float) -> None:
        match event:
            case e.ModelRequested():
                self._request(event, time)
            case e.ModelAnswered(reply=reply):
                node = self._stop(event.effect, time, event.seconds, "completed")
                calls = [{"name": call.name, "arguments": call.arguments} for call in reply.calls]
                node.output, node.usage = {"text": reply.text, "calls": calls}, event.usage
                node.details |= {"cut_off": reply.cut_off, "estimated": reply.estimated}
                node.details["repairs"] = list(reply.repairs)
            case e.ModelFailed(fault=fault):
                failure = Failure(FAULT_CODES[fault.kind], fault.message)
                self._stop(event.effect, time, event.seconds, "failed", failure)
            case e.ModelLost(reason="aborted"):
                self._stop(event.effect, time, event.seconds, "cancelled")
            case e.ModelLost():
                failure = Failure("lost", "Its process stopped before the answer was stored.")
                self._stop(event.effect, time, event.seconds, "lost", failure)
            case e.ModelSettled():
                self._by_effect[event.effect].usage = event.usage
                self._by_effect[event.effect].details["settled"] = True
            case e.ReplyRefused() if self._last_model:
                self._last_model.details |= {"refused": True, "correction": event.correction}

    def on_tool(self, event: Event, time: float) -> None:
        match event:
            case e.CallMade():
                node = self._by_call[event.call] = self._add("tool", event.call, event.name, time)
                kinds = (o.kind for o in self._brief.offers if o.tool.name == event.name)
                node.variant = "delegate" if event.delegate else next(kinds, "tool")
                node.status, node.details["call"] = "queued", event.call
                _set_input(node, event.arguments)
            case e.CallSent() if (node := self._by_call[event.call]).end is None:
                node.status = "running" if node.variant == "delegate" else "waiting"
            case e.CallGranted():
                _set_input(self._next_start(event.call, time), event.arguments)
            case e.ToolStarted():
                node = self._by_effect[event.effect] = self._next_start(event.call, time)
                node.span_id = span_id(self._task, self._assignment.id, event.effect)
                node.start, node.status = time, "running"
                self._started.add(node.id)
            case e.ToolStopped():
                state = _TOOL_STATES[event.outcome]
                self._stop(event.effect, time, event.seconds, state, event.failure)
            case e.ToolSettled():
                self._by_effect[event.effect].status = _TOOL_STATES[event.outcome]
                self._by_effect[event.effect].details["settled"] = True
            case e.CallEnded():
                self._end_call(event, time)
            case e.AssignmentEnded():
                for node in self._by_call.values():
                    if node.end is None:
                        node.close(time, "cancelled")

    def _request(self, event: e.ModelRequested, time: float) -> None:
        model, before = self._assignment.model, self._last_model
        node = self._add("model", event.effect, model or "model", time)
        node.model, node.variant, node.input_hash = model, event.purpose, event.input_hash
        node.details["input_bytes"] = event.input_bytes
        if before and before.status != "completed":
            node.attempt = before.attempt + 1
        self._last_model = self._by_effect[event.effect] = node

    def _next_start(self, call: str, time: float) -> Node:
        """The call's own node serves for its first start. Each later one gets another."""
        last = self._by_call[call]
        if last.id not in self._started:
            return last
        node = self._add("tool", f"{call}.{last.attempt + 1}", last.name, time)
        node.input, node.input_hash, node.variant = last.input, last.input_hash, last.variant
        node.attempt, node.details["call"] = last.attempt + 1, call
        self._by_call[call] = node
        return node

    def _end_call(self, event: e.CallEnded, time: float) -> None:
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
