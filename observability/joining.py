"""Makes the spans that users' code starts children of the span that is exported for its call."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from callboard.contracts.entries import span_id
from callboard.contracts.errors import CallboardError
from callboard.observability.settings import Env, tracing_enabled


class TraceJoiner:
    def __init__(self, env: Env) -> None:
        self._env, self._tracing = env, tracing_enabled(env)

    def under(self, trace_id: str, task: str, *place: str) -> AbstractContextManager[None]:
        """Make the span of this place the current one, if anything could make use of that."""
        if trace_id and (self._tracing or "opentelemetry.trace" in sys.modules):
            return self._current(int(trace_id, 16), int(span_id(task, *place), 16))
        return nullcontext()

    @contextmanager
    def _current(self, trace_id: int, parent_id: int) -> Iterator[None]:
        from opentelemetry import context, trace

        if not self._tracing and trace.get_current_span().get_span_context().trace_id == trace_id:
            yield  # Our span will not be exported, so the caller's own is the better parent.
            return
        flags = trace.TraceFlags(trace.TraceFlags.SAMPLED if self._is_sampled(trace_id) else 0)
        parent = trace.NonRecordingSpan(trace.SpanContext(trace_id, parent_id, True, flags))
        token = context.attach(trace.set_span_in_context(parent))
        yield
        # Not in a `finally`: an abandoned coroutine is closed in another context.
        context.detach(token)

    def _is_sampled(self, trace_id: int) -> bool:
        if self._env.get("OTEL_TRACES_SAMPLER"):
            from callboard.observability.export import is_sampled

            with suppress(CallboardError):  # The export reports a bad setting.
                return is_sampled(trace_id, self._env)
        return True
