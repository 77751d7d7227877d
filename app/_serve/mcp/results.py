"""A task as a tool's result: as JSON, as words, and with its files.

Some clients give their model only the JSON and others only the words, so each says everything.
"""

import json
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import quote

import mcp_types as types
import msgspec
from msgspec.structs import replace

from callboard import _words as words
from callboard._tasks.handle import TaskHandle
from callboard._teamfile.exposure import CANCEL_TASK, GET_TASK
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.files import KEY, File, is_text, stored_in
from callboard.contracts.status import Question, Result
from callboard.contracts.values import as_text

TASK_URI = "callboard://tasks/{task}"
FILE_URI = TASK_URI + "/files/{ref}"
MESSAGE_BYTES = 8_000_000
"""The official JavaScript client reads lines of up to 10 MiB."""
EVENT_BYTES = 900_000
"""The official Python client reads events of up to 1 MiB."""
SHORT_CHARACTERS = 10_000
SHORT_ITEMS = 30
_SHOWN = ("id", "kind", "step", "question", "agent", "tool", "arguments", "signal", "expires_at")
"""Of a question. What a gate holds back is for whoever decides, and not for the calling model."""
_LISTS = {
    "degraded": "What is missing or was replaced, so that the output may be worse.",
    "actions": "The calls with side effects, each with its outcome.",
    "waiting_for": "Questions for a person, and awaited signals.",
    "outages": "Models and tools that are down, and that the task waits for.",
    "citations": "Sources that a model's provider gave.",
}


def result_schema(output: dict[str, Json] | None) -> dict[str, Json]:
    """The schema must also fit a task that has not completed, so `output` may be null."""
    own = dict(output or {})
    definitions = {"$defs": own.pop("$defs")} if "$defs" in own else {}
    kinds = [own] if own else [{"type": t} for t in ("string", "number", "boolean", "object")]
    kinds += [] if own else [{"type": "array", "items": {}}]
    lists = {
        name: {"type": "array", "items": {"type": "object"}, "description": meaning}
        for name, meaning in _LISTS.items()
    }
    properties = {
        "id": {"type": "string", "description": f"For {GET_TASK} and {CANCEL_TASK}."},
        "status": {
            "type": "string",
            "enum": ["running", "waiting", "completed", "failed", "cancelled"],
        },
        "output": {"anyOf": [*kinds, {"type": "null"}], "description": "Null until completed."},
        "error": {"anyOf": [{"type": "object"}, {"type": "null"}]},
        **lists,
        "notes": {"type": "array", "items": {"type": "string"}},
    }
    return {"type": "object", "properties": properties, "required": [*properties], **definitions}


def refusal(why: Failure) -> types.CallToolResult:
    return types.CallToolResult(content=[_text(f"{why.code}: {why.message}")], is_error=True)


async def tool_result(
    task: TaskHandle, result: Result, remarks: Sequence[str], now: float, room: int
) -> types.CallToolResult:
    """A client may refuse more than `room` bytes, so whatever does not fit is a link."""
    facts, notes = facts_of(result), [*_notes(result, now), *remarks]
    is_complete, text = result.status == "completed", as_text(result.output)
    if not is_complete:
        text = "" if result.output is None else f"What it had so far: {text}"
    links: list[types.ContentBlock] = []
    if _size(facts, text, notes, notes) > room:
        uri = TASK_URI.format(task=quote(task.id, safe=""))
        links.append(types.ResourceLink(uri=uri, name="result", mime_type="application/json"))
        text, notes = text[:SHORT_CHARACTERS], notes[:SHORT_ITEMS]
        notes.append(f"This result is too large, and is cut short. All of it is the resource {uri}")
        if _size(facts, text, notes, notes) > room:
            facts = _outline(facts)
    if is_complete:
        links += await _files(task, result.output, room - _size(facts, text, notes, notes))
    said, noted = [_text(text)] * (is_complete or bool(text)), _text("\n".join(notes))
    return types.CallToolResult(
        content=[*said, *links, noted] if is_complete else [noted, *said, *links],
        structured_content=facts | {"notes": notes},
        is_error=result.status in ("failed", "cancelled"),
    )


def facts_of(result: Result) -> dict[str, Json]:
    facts: dict[str, Json] = msgspec.to_builtins(replace(result, output=None, waiting_for=[]))
    facts["waiting_for"] = list(map(_shown, result.waiting_for))
    # What a stopped task had so far may be the value that a gate holds back.
    if result.status == "completed":
        facts["output"] = result.output
    return facts


def _outline(facts: dict[str, Json]) -> dict[str, Json]:
    """Leave out users' values, and the ends of long lists."""

    def short(item: dict[str, Json]) -> dict[str, Json]:
        kept = {key: part for key, part in item.items() if key != "arguments"}
        return {k: words.brief(v, 500) if isinstance(v, str) else v for k, v in kept.items()}

    lists = {name: list(map(short, facts[name][:SHORT_ITEMS])) for name in _LISTS}
    return facts | lists | {"output": None, "error": facts["error"] and short(facts["error"])}


def _size(*values: Json) -> int:
    """As the SDK may write them, with whatever is not ASCII escaped."""
    return len(json.dumps(values))


def _shown(question: Question) -> dict[str, Json]:
    return {name: value for name in _SHOWN if (value := getattr(question, name)) is not None}


def _notes(result: Result, now: float) -> Iterator[str]:
    later = f"Call {GET_TASK} with this id"
    match result.status:
        case "running":
            yield f"Task {result.id} is still running. {later} for its result."
        case "waiting":
            awaited = words.awaited(result)
            yield f"Task {result.id} waits for {awaited}. No tool can supply that. {later} later."
        case _:
            yield f"Task {result.id} {'was ' * (result.status == 'cancelled')}{result.status}."
    if result.error:
        yield f"Error: {words.failure(result.error)}"
    yield from (f"Degraded: {words.failure(each)}" for each in result.degraded)
    for action in result.actions:
        undo = f", undo {action.undo}" if action.undo else ""
        yield f"Action: {action.tool} {words.brief(action.arguments, 500)}: {action.outcome}{undo}"
    for question in result.waiting_for:
        arguments = f" {words.brief(question.arguments, 500)}" if question.arguments else ""
        yield f"Open ({question.id}): {words.brief(question.question, 2000)}{arguments}"
    yield from (f"Outage: {words.outage(each, now)}" for each in result.outages)
    yield from (f"Source: {words.brief(each.url, 2000)}" for each in result.citations)
    if result.status == "running" and result.wakes_at:
        yield f"It sleeps until {words.due(result.wakes_at, now)}."


async def _files(task: TaskHandle, output: Json, room: int) -> list[types.ContentBlock]:
    blocks: list[types.ContentBlock] = []
    for ref in dict.fromkeys(stored[KEY]["ref"] for stored in stored_in(output)):
        try:
            file = await task.file(ref)
        except CallboardError as error:
            if error.code == "unknown_file":  # It only looks like a file, and so stays JSON.
                continue
            raise
        uri, size = FILE_URI.format(task=quote(task.id, safe=""), ref=quote(ref)), len(file.data)
        block = _inline(file, uri) if size < room else None
        if block is None or _size(block.model_dump()) > room:
            block = types.ResourceLink(
                uri=uri, name=file.name, mime_type=file.media_type, size=size
            )
        blocks.append(block)
        room -= _size(block.model_dump())
    return blocks


def _inline(file: File, uri: str) -> types.ContentBlock:
    kind = file.media_type
    if kind.startswith("image/") and not is_text(kind):
        return types.ImageContent(data=b64encode(file.data).decode(), mime_type=kind)
    if kind.startswith("audio/"):
        return types.AudioContent(data=b64encode(file.data).decode(), mime_type=kind)
    return types.EmbeddedResource(resource=contents_of(file, uri))


def contents_of(file: File, uri: str) -> types.TextResourceContents | types.BlobResourceContents:
    kind = file.media_type
    if is_text(kind):
        with suppress(UnicodeDecodeError):
            return types.TextResourceContents(uri=uri, mime_type=kind, text=file.data.decode())
    return types.BlobResourceContents(uri=uri, mime_type=kind, blob=b64encode(file.data).decode())


def _text(text: str) -> types.TextContent:
    return types.TextContent(text=text)
