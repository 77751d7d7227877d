"""A task's timeline as OpenTelemetry spans, with the ids and times that were stored."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.messages import TASK
from callboard.contracts.values import as_text, digest
from callboard.observability.nodes import Node
from callboard.observability.record import TaskRecord
from callboard.observability.timeline import timeline

MAX_NAME_CHARACTERS = 128
_SPAN_ID = re.compile(r"(?!0{16})[0-9a-f]{16}")
_SCOPE = InstrumentationScope("callboard")
_OPERATIONS = {
    "task": "invoke_workflow",
    "assignment": "invoke_agent",
    "model": "chat",
    "tool": "execute_tool",
}
_NAME_KEYS = {
    "task": "gen_ai.workflow.name",
    "assignment": "gen_ai.agent.name",
    "tool": "gen_ai.tool.name",
}
_ERRORS = ("failed", "lost", "unknown")
# A list of what may leave, so that a detail added later cannot leak text.
_PUBLIC_DETAILS = (
    *("submitter", "queued_seconds", "kept", "stopped", "branches", "missing"),
    *("estimated", "settled", "refused", "stale", "untrusted", "decision", "by"),
)


def spans_of(
    record: TaskRecord, resource_of: Callable[[str], Resource], content_characters: int = 0
) -> Iterator[ReadableSpan]:
    """Users' and models' texts are cut to `content_characters` each, and left out if it is 0."""
    if (opened := record.opened) is None:
        return
    last_time = max(entries[-1].time for entries in record.journals.values() if entries)
    trace = _Trace(record, trace_number(record.task, opened), last_time, content_characters)
    # A client may have written anything there.
    caller = opened.parent_span_id if _SPAN_ID.fullmatch(opened.parent_span_id or "") else None
    stack = [(timeline(record), caller, True)]
    while stack:
        node, parent_id, only_child = stack.pop()
        if not _is_wrapper(node, only_child):
            yield trace.span(node, parent_id, resource_of(node.actor))
            parent_id = node.span_id
        stack += [(child, parent_id, len(node.children) == 1) for child in reversed(node.children)]


def trace_number(task: str, opened: TaskOpened) -> int:
    """A task opened by an unreadable message has all zeros for its id, which collectors refuse."""
    return int(opened.trace_id, 16) or int(digest(task), 16)


def _is_wrapper(node: Node, only_child: bool) -> bool:
    """Whether a step says nothing that the span above or below it does not."""
    if node.kind != "step" or node.degraded or not node.children:
        return False
    if node.variant == "agent":
        return [(c.kind, c.status) for c in node.children] == [("assignment", node.status)]
    return only_child and (node.variant == "do" or (node.variant == "flow" and node.id == "0"))


@dataclass(frozen=True)
class _Trace:
    record: TaskRecord
    trace_id: int
    last_time: float
    content_characters: int

    def span(self, node: Node, parent_id: str | None, resource: Resource) -> ReadableSpan:
        end = max(self.last_time, node.start) if node.end is None else node.end
        attributes = {**self._identity(node), **_outcome(node), **_usage(node)}
        if self.content_characters:
            attributes |= self._content(node)
        events = [Event("takeover", {}, _nanoseconds(time)) for time in node.takeovers]
        events += [
            Event("degraded", {"reason": self._describe(note)}, _nanoseconds(end))
            for note in node.degraded
        ]
        return ReadableSpan(
            name=_span_name(node),
            context=self._context(node.span_id),
            parent=self._context(parent_id, remote=node.id == TASK) if parent_id else None,
            resource=resource,
            attributes={name: value for name, value in attributes.items() if value is not None},
            events=events,
            kind=SpanKind.CLIENT if node.kind == "model" else SpanKind.INTERNAL,
            status=self._status(node),
            start_time=_nanoseconds(node.start),
            end_time=_nanoseconds(end),
            instrumentation_scope=_SCOPE,
        )

    def _context(self, span_id: str, remote: bool = False) -> SpanContext:
        return SpanContext(self.trace_id, int(span_id, 16), remote, TraceFlags(TraceFlags.SAMPLED))

    def _identity(self, node: Node) -> dict[str, Json]:
        attributes = {
            "callboard.task.id": self.record.task,
            "callboard.id": node.id,
            "callboard.kind": node.kind,
            "callboard.variant": node.variant or None,
            "callboard.input_hash": node.input_hash,
            "gen_ai.operation.name": _OPERATIONS.get(node.kind),
            "gen_ai.request.model": node.model,
            # The conventions name the API that was spoken, whoever serves it.
            "gen_ai.provider.name": "openai" if node.model else None,
            "gen_ai.conversation.id": node.details.get("session"),
            "gen_ai.tool.call.id": node.details.get("call"),
        }
        if node.kind in ("model", "tool"):
            attributes["gen_ai.agent.name"] = node.actor
        if key := _NAME_KEYS.get(node.kind):
            attributes[key] = node.name[:MAX_NAME_CHARACTERS]
        return attributes

    def _status(self, node: Node) -> Status:
        if node.status not in _ERRORS:
            return Status(StatusCode.UNSET)
        why = self._describe(node.failure) if node.failure else node.status
        return Status(StatusCode.ERROR, why)

    def _describe(self, failure: Failure) -> str:
        """A failure's message may quote a prompt or a result, so it counts as content."""
        message = self._cut(failure.message)
        return f"{failure.code}: {message}" if message else failure.code

    def _content(self, node: Node) -> dict[str, Json]:
        given, made = node.input is not None, node.output is not None
        if node.kind == "tool":
            return {
                "gen_ai.tool.call.arguments": self._cut(node.input),
                "gen_ai.tool.call.result": self._cut(node.output) if made else None,
            }
        if node.kind == "model" and made:
            parts = [self._text(node.output["text"])] if node.output["text"] else []
            parts += [
                {"type": "tool_call", "name": c["name"], "arguments": self._cut(c["arguments"])}
                for c in node.output["calls"]
            ]
            return {"gen_ai.output.messages": _reply(parts, _finish_reason(node))}
        if node.kind not in ("task", "assignment"):
            return {}
        attributes = {}
        if instructions := node.details.get("instructions"):
            attributes["gen_ai.system_instructions"] = as_text([self._text(instructions)])
        if given:
            asked = [{"role": "user", "parts": [self._text(node.input)]}]
            attributes["gen_ai.input.messages"] = as_text(asked)
        if made:
            reason = "stop" if node.status == "completed" else "error"
            attributes["gen_ai.output.messages"] = _reply([self._text(node.output)], reason)
        return attributes

    def _text(self, value: Json) -> dict[str, str]:
        return {"type": "text", "content": self._cut(value)}

    def _cut(self, value: Json) -> str:
        return as_text(value)[: self.content_characters]


def _span_name(node: Node) -> str:
    verb = _OPERATIONS.get(node.kind) or (node.variant if node.kind == "step" else node.kind)
    return verb if node.name in ("", verb) else f"{verb} {node.name[:MAX_NAME_CHARACTERS]}"


def _outcome(node: Node) -> dict[str, Json]:
    error = node.failure.code if node.failure else node.status
    return {
        "callboard.status": node.status,
        "callboard.confidence": node.confidence,
        "callboard.attempt": node.attempt or None,
        "callboard.fallback_for": node.fallback_for,
        "error.type": error if node.status in _ERRORS else None,
        **{f"callboard.{name}": node.details.get(name) for name in _PUBLIC_DETAILS},
    }


def _usage(node: Node) -> dict[str, Json]:
    """Sums have names of their own, so adding up `gen_ai.usage.*` counts each token once."""
    if not node.total.model_calls:
        return {}
    if node.kind != "model":
        names = node.total.__struct_fields__
        return {f"callboard.total.{name}": getattr(node.total, name) for name in names}
    return {
        "gen_ai.usage.input_tokens": node.usage.input_tokens,
        "gen_ai.usage.output_tokens": node.usage.output_tokens,
        "callboard.usage.usd": node.usage.usd,
        "gen_ai.response.finish_reasons": (_finish_reason(node),) if node.output else None,
    }


def _finish_reason(model: Node) -> str:
    if model.details["cut_off"]:
        return "length"
    return "tool_call" if model.output["calls"] else "stop"


def _reply(parts: list[dict[str, str]], finish_reason: str) -> str:
    return as_text([{"role": "assistant", "parts": parts, "finish_reason": finish_reason}])


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e6) * 1000
