"""Turns a task's timeline into OpenTelemetry spans, and sends them as the OTEL_* variables say."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.sampling import Decision, TraceIdRatioBased
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.messages import TASK
from callboard.contracts.values import as_text, digest
from callboard.observability.exporters import deliver, resource, span_exporter
from callboard.observability.nodes import CONTEXT_CALLS, Node, nonzero_parts
from callboard.observability.record import TaskRecord
from callboard.observability.settings import Env, choice, exporter_names, is_true, number
from callboard.observability.timeline import timeline

BATCH_SPANS = 512
BATCH_CHARACTERS = 900_000
"""At four bytes a character, still under the 4 MiB that a gRPC collector takes by default."""
CONTENT_CHARACTERS = 16_384
_SAMPLERS = [
    prefix + name
    for prefix in ("", "parentbased_")
    for name in ("always_on", "always_off", "traceidratio")
]
_log = logging.getLogger("callboard.traces")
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
# An allowlist, so that a detail added later cannot leak users' text.
_PUBLIC_DETAILS = (
    *("submitter", "priority", "queued_seconds", "kept", "stopped", "branches", "missing"),
    *("estimated", "settled", "refused", "stale", "untrusted", "decision", "by"),
    *("handed_by", "handed_to", "overtaken"),
)


def export_trace(record: TaskRecord, env: Env) -> bool:
    """Send the trace, blocking. On failure, log why and return False, so that it is retried."""
    try:
        send_trace(record, env)
    except CallboardError as error:
        trace_id = record.opened.trace_id if record.opened else None
        _log.warning(error.message, extra={"task": record.task, "trace_id": trace_id})
        return False
    return True


def send_trace(record: TaskRecord, env: Env) -> None:
    """Send the trace, blocking. Try every exporter, and then raise the first error."""
    names, opened = exporter_names(env), record.opened
    if not names or opened is None or not is_sampled(trace_number(record.task, opened), env):
        return
    resource_of = cache(partial(_resource, record.team, env))
    batches = list(_batches(spans_of(record, resource_of, _content_characters(env)), env))
    errors = []
    for name in names:
        try:
            _send(name, batches, env)
        except CallboardError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def resend_trace(record: TaskRecord, env: Env) -> str:
    """Send a trace that a person asked for, whatever the sampling rate, and return its id."""
    timeline(record)  # Raises if there is nothing to send.
    if not exporter_names(env):
        raise CallboardError(
            "no_exporter",
            "There is nowhere to send the trace. Set OTEL_EXPORTER_OTLP_ENDPOINT, such as "
            "http://127.0.0.1:4318, or OTEL_TRACES_EXPORTER, and leave OTEL_SDK_DISABLED unset.",
        )
    send_trace(record, {**env, "OTEL_TRACES_SAMPLER": "always_on"})
    return record.opened.trace_id if record.opened else ""


def _send(name: str, batches: list[list[ReadableSpan]], env: Env) -> None:
    if why := deliver(partial(span_exporter, name, env), batches):
        raise CallboardError(
            "export_failed",
            f"Could not send the trace over {name} ({why}). Check that the collector is running, "
            f"and the OTEL_EXPORTER_{name.upper()}_* variables.",
        )


def _batches(spans: Iterable[ReadableSpan], env: Env) -> Iterator[list[ReadableSpan]]:
    """Batch the spans by service, because Zipkin's exporter names a batch after its first span."""
    most = number(env, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE", BATCH_SPANS)
    by_service: dict[object, list[ReadableSpan]] = defaultdict(list)
    for span in spans:
        by_service[span.resource.attributes["service.name"]].append(span)
    for service in by_service.values():
        batch: list[ReadableSpan] = []
        characters = 0
        for span in service:
            size = sum(len(v) for v in (span.attributes or {}).values() if isinstance(v, str))
            if batch and (len(batch) >= most or characters + size > BATCH_CHARACTERS):
                yield batch
                batch, characters = [], 0
            batch.append(span)
            characters += size
        yield batch


def _resource(team: str, env: Env, actor: str) -> Resource:
    return resource(
        env, {"service.name": actor, "service.namespace": team, "callboard.actor": actor}
    )


def _content_characters(env: Env) -> int:
    if not is_true(env.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")):
        return 0
    general = number(env, "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", CONTENT_CHARACTERS)
    return int(number(env, "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", general))


def is_sampled(trace_id: int, env: Env) -> bool:
    """Sample by trace id, which agrees with a caller that samples at the same rate."""
    name = env.get("OTEL_TRACES_SAMPLER", "").strip().lower() or "always_on"
    if not choice("OTEL_TRACES_SAMPLER", name, _SAMPLERS).endswith("traceidratio"):
        return name.endswith("always_on")
    sampler = TraceIdRatioBased(min(number(env, "OTEL_TRACES_SAMPLER_ARG", 1), 1))
    return sampler.should_sample(None, trace_id, "").decision is not Decision.DROP


def spans_of(
    record: TaskRecord, resource_of: Callable[[str], Resource], content_characters: int = 0
) -> Iterator[ReadableSpan]:
    """Yield the spans. Content is cut to `content_characters`, and left out if that is 0."""
    if (opened := record.opened) is None:
        return
    last_time = max(entries[-1].time for entries in record.journals.values() if entries)
    trace = _Trace(record, trace_number(record.task, opened), last_time, content_characters)
    # The parent's id comes from a client, and may be invalid.
    caller = opened.parent_span_id if _SPAN_ID.fullmatch(opened.parent_span_id or "") else None
    stack = [(timeline(record), caller, True)]
    while stack:
        node, parent_id, only_child = stack.pop()
        if not _is_wrapper(node, only_child):
            yield trace.span(node, parent_id, resource_of(node.actor))
            parent_id = node.span_id
        stack += [(child, parent_id, len(node.children) == 1) for child in reversed(node.children)]


def trace_number(task: str, opened: TaskOpened) -> int:
    """Return the trace id. Collectors refuse the zero id that an unreadable submission gets."""
    return int(opened.trace_id, 16) or int(digest(task), 16)


def _is_wrapper(node: Node, only_child: bool) -> bool:
    """Whether a step adds nothing to the span above or below it."""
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
            "callboard.tenant": self.record.opened and self.record.opened.request.tenant,
            "callboard.id": node.id,
            "callboard.kind": node.kind,
            "callboard.variant": node.variant or None,
            "callboard.input_hash": node.input_hash,
            "callboard.until": node.until,
        }
        if _is_context_call(node):
            return attributes
        attributes |= {
            "gen_ai.operation.name": _OPERATIONS.get(node.kind),
            "gen_ai.request.model": node.model,
            # The conventions name the API's protocol here, whoever serves it.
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


def _is_context_call(node: Node) -> bool:
    return node.kind == "tool" and node.variant in CONTEXT_CALLS


def _span_name(node: Node) -> str:
    # The wait for a signal lies under a step or call that is already named `wait NAME`.
    is_named_by_variant = node.kind == "step" or _is_context_call(node) or node.variant == "signal"
    verb = node.variant if is_named_by_variant else _OPERATIONS.get(node.kind, node.kind)
    if node.kind == "step" and verb == "undo":
        return node.name[:MAX_NAME_CHARACTERS]  # It starts with the verb.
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
    """Totals use their own attributes, so that summing `gen_ai.usage.*` counts each token once."""
    total, prefix = node.total, "callboard.usage" if node.kind == "model" else "callboard.total"
    unreported = {f"{prefix}.unreported_calls": total.unreported_calls or None}
    if not total.model_calls:
        return unreported
    if node.kind != "model":
        always = ("model_calls", "input_tokens", "output_tokens", "usd")
        figures = {name: getattr(total, name) for name in always} | nonzero_parts(total)
        return {f"{prefix}.{name}": figure for name, figure in figures.items()}
    return {
        "gen_ai.usage.cache_read.input_tokens": node.usage.cached_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": node.usage.reasoning_tokens or None,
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
