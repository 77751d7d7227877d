"""Validates a submission's options, and builds the router's request from them."""

import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from callboard.contracts.errors import CallboardError
from callboard.contracts.files import Files, files_in
from callboard.contracts.messages import Exchange, Submit
from callboard.contracts.spec import seconds_of
from callboard.contracts.values import MAX_ID_CHARACTERS, plain

_TRACEPARENT = re.compile(
    r"[0-9a-f]{2}-((?!0{32})[0-9a-f]{32})-((?!0{16})[0-9a-f]{16})-[0-9a-f]{2}"
)


class Submission(NamedTuple):
    """The options of a new task, from any interface. `Client.submit` documents the fields."""

    input: Any
    id: str | None = None
    flow: str = "main"
    session: str | None = None
    metadata: Mapping[str, Any] | None = None
    history: Sequence[tuple[Any, Any]] = ()
    deadline: float | str | None = None
    traceparent: str | None = None
    batch: bool = False

    def request(self, files: Files) -> Submit:
        """Return the router's request, and add to `files` those that must be stored with it."""
        try:
            deadline_seconds = None if self.deadline is None else seconds_of(self.deadline)
        except ValueError as error:
            raise CallboardError("bad_request", f"The deadline {error}.") from None
        if not isinstance(self.metadata, Mapping | None):
            raise CallboardError("bad_request", 'Metadata is a JSON object, such as {"user": 17}.')
        history = files.take_from(self.history, "The history") if self.history else ()
        input = files.take_from(self.input, "The input")
        return Submit(
            input,
            self.flow,
            None if self.session is None else checked_id(self.session, "A session's name"),
            metadata=plain(dict(self.metadata), "The metadata") if self.metadata else {},
            history=tuple(
                Exchange(said, answer, files=tuple(files_in([said, answer], files.marks)))
                for said, answer in history
            ),
            files=tuple(files_in(input, files.marks)),
            deadline_seconds=deadline_seconds,
            priority="low" if self.batch else "normal",
            batch=self.batch,
        )


def task_id(given: str | None) -> str:
    """Return the given id, checked, or else a new one."""
    return secrets.token_hex(6) if given is None else checked_id(given)


def checked_id(text: str, what: str = "A task's id") -> str:
    if not isinstance(text, str) or not 0 < len(text) <= MAX_ID_CHARACTERS:
        message = f"{what} is text of 1 to {MAX_ID_CHARACTERS} characters."
        raise CallboardError("bad_request", message)
    return str(plain(text, what))


def trace_of(traceparent: str | None) -> tuple[str, str | None]:
    """Return the trace's id and the caller's span. An invalid header starts a new trace."""
    if traceparent is None and (otel := sys.modules.get("opentelemetry.trace")):
        context = otel.get_current_span().get_span_context()
        traceparent = f"00-{context.trace_id:032x}-{context.span_id:016x}-01"
    match = _TRACEPARENT.match(traceparent or "")
    return (match[1], match[2]) if match else (secrets.token_hex(16), None)
