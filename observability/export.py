"""Sends a task's trace wherever the OTEL_* variables say."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.sampling import Decision, TraceIdRatioBased

from callboard.contracts.errors import CallboardError
from callboard.observability.exporters import deliver, resource, span_exporter
from callboard.observability.record import TaskRecord
from callboard.observability.settings import Env, captures_content, choice, exporter_names, number
from callboard.observability.spans import spans_of, trace_number
from callboard.observability.timeline import timeline

BATCH_SPANS = 512
BATCH_CHARACTERS = 900_000
"""At four bytes each, still under the 4 MiB that a gRPC collector takes by default."""
CONTENT_CHARACTERS = 16_384
_SAMPLERS = [
    prefix + name
    for prefix in ("", "parentbased_")
    for name in ("always_on", "always_off", "traceidratio")
]
_log = logging.getLogger("callboard.traces")


def export_trace(record: TaskRecord, env: Env) -> bool:
    """Blocks. False, with the reason in the log, means that it should be tried again later."""
    try:
        send_trace(record, env)
    except CallboardError as error:
        trace_id = record.opened.trace_id if record.opened else None
        _log.warning(error.message, extra={"task": record.task, "trace_id": trace_id})
        return False
    return True


def send_trace(record: TaskRecord, env: Env) -> None:
    """As `export_trace`, but raises the reason. One exporter's fault does not stop another."""
    names, opened = exporter_names(env), record.opened
    if not names or opened is None or not _is_sampled(trace_number(record.task, opened), env):
        return
    resource_of = cache(partial(_resource, record.team, env))
    batches = list(_batches(spans_of(record, resource_of, _content_characters(env)), env))
    errors = [error for name in names if (error := _send(name, batches, env))]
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


def _send(name: str, batches: list[list[ReadableSpan]], env: Env) -> CallboardError | None:
    try:
        why = deliver(partial(span_exporter, name, env), batches)
    except CallboardError as error:
        return error
    if why is None:
        return None
    return CallboardError(
        "export_failed",
        f"Could not send the trace over {name} ({why}). Check that the collector is running, "
        f"and the OTEL_EXPORTER_{name.upper()}_* variables.",
    )


def _batches(spans: Iterable[ReadableSpan], env: Env) -> Iterator[list[ReadableSpan]]:
    """Each is of one service, because Zipkin's exporter names a batch after its first span."""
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
    if not captures_content(env):
        return 0
    general = number(env, "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", CONTENT_CHARACTERS)
    return int(number(env, "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", general))


def _is_sampled(trace_id: int, env: Env) -> bool:
    """Follows from the trace's id, so it agrees with a caller that samples at the same rate."""
    name = env.get("OTEL_TRACES_SAMPLER", "").strip().lower() or "always_on"
    if not choice("OTEL_TRACES_SAMPLER", name, _SAMPLERS).endswith("traceidratio"):
        return name.endswith("always_on")
    sampler = TraceIdRatioBased(min(number(env, "OTEL_TRACES_SAMPLER_ARG", 1), 1))
    return sampler.should_sample(None, trace_id, "").decision is not Decision.DROP
