"""Turns a task's output, which is stored as JSON, into the Python type that its caller wants."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from callboard._tasks.handle import TaskHandle
from callboard.actors.agent.slips import mended
from callboard.actors.models.output import find_json
from callboard.actors.threads import in_thread
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.assignment import Assigned, ModelAnswered
from callboard.contracts.events.task import AssignmentClosed, TaskOpened
from callboard.contracts.files import KEY, stored_in, with_files
from callboard.contracts.messages import Finished
from callboard.contracts.models import ModelReply
from callboard.contracts.status import Result, TaskError
from callboard.observability.record import TaskRecord, open_record


def shape_of(output: Any) -> TypeShape:
    """Call this before the task is submitted, so that a wrong `output` costs nothing."""
    if isinstance(output, str | Mapping):
        message = f"`output` takes a Python type here, such as list[Item], not {output!r:.70}."
        raise CallboardError("bad_schema", message)
    try:
        return _shapes(output, repr(output))
    except TypeError:  # It is annotated with something that has no hash.
        return TypeShape(output)


@lru_cache(maxsize=256)
def _shapes(output: Any, written: str) -> TypeShape:
    """`written` keeps `A | B` apart from `B | A`, which Python counts as equal."""
    return TypeShape(output)


async def typed_result(task: TaskHandle, shape: TypeShape) -> Result[Any]:
    result = await task.result()
    if result.status != "completed":
        return replace(result, output=None)  # What a stopped task had so far is of no known type.
    marks, replies = dict[str, str](), None
    if shape.runs_users_code or shape.may_lose_parts:
        record = open_record(await task.record())
        marks, replies = _marks_in(record), _replies_held_to(shape, result.output, record)
    convert = partial(_converted, shape, result.output, marks, replies)
    try:
        output = await in_thread(convert) if shape.runs_users_code else convert()
    except ValueError as error:
        cause = str(error).removesuffix(".")
        raise TaskError(
            result,
            "invalid_output",
            f"Task {result.id!r} completed, but its output does not fit `output`: {cause}. "
            "Give the flow's last agent the same `output`. The JSON is in this error's `result`.",
        ) from None
    files = {}
    for ref in {stored[KEY]["ref"] for stored in stored_in(result.output)}:
        with suppress(CallboardError):  # It only looks like a file, and so stays as it is.
            files[ref] = await task.file(ref)
    return replace(result, output=with_files(output, files) if files else output)


def _converted(
    shape: TypeShape, output: Json, marks: dict[str, str], replies: list[ModelReply] | None
) -> Any:
    if replies and shape.may_lose_parts:
        with suppress(ValueError):
            written = find_json(mended(replies[-1], lambda name: None, shape).text)
            return shape.restore(written, output, marks)
    if replies is not None:
        return shape.rebuild(output, marks)
    try:
        return shape.convert(output, marks)
    except ValueError:
        if not isinstance(output, str):
            raise
        return shape.convert(find_json(output), marks)  # From an agent that has no `output`.


def _replies_held_to(shape: TypeShape, output: Json, record: TaskRecord) -> list[ModelReply] | None:
    """If the output is an agent's whose own `output` has this schema, return its replies."""
    for entries in record.journals.values():
        briefs = [e.brief for entry in entries[:1] for e in entry.events if isinstance(e, Assigned)]
        if briefs and briefs[0].output_schema == shape.schema:
            said = (each.body for entry in entries for each in entry.said)
            if any(isinstance(body, Finished) and body.output == output for body in said):
                if briefs[0].model is None:
                    return []  # A function's output is not what its model last wrote.
                events = (event for entry in entries for event in entry.events)
                return [event.reply for event in events if isinstance(event, ModelAnswered)]
    return None


def _marks_in(record: TaskRecord) -> dict[str, str]:
    """Return which objects have passed which validators, so that none is applied twice."""
    marks: dict[str, str] = {}
    for entry in record.router:
        for event in entry.events:
            if isinstance(event, AssignmentClosed):
                marks |= event.validated
            elif isinstance(event, TaskOpened) and event.request.fork:
                marks |= event.request.fork.validated
    return marks
