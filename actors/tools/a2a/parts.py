"""Turns values into A2A's parts, and its tasks and messages into reports."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import msgspec
from a2a.types import Message, Part, Role, Task, TaskState
from google.protobuf.json_format import MessageToDict, ParseDict

from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, shortened
from callboard.contracts.files import KEY, File, stored_in, with_files
from callboard.contracts.remote import RemoteQuestion, RemoteReport, RemoteStatus
from callboard.contracts.values import as_text, digest, plain

JSON = "application/json"
LONGEST_MESSAGE = 4000
MOST_NOTES = 20
_STATUSES: dict[int, RemoteStatus] = {
    TaskState.TASK_STATE_COMPLETED: "completed",
    TaskState.TASK_STATE_FAILED: "failed",
    TaskState.TASK_STATE_REJECTED: "rejected",
    TaskState.TASK_STATE_CANCELED: "cancelled",
    TaskState.TASK_STATE_INPUT_REQUIRED: "asking",
    TaskState.TASK_STATE_AUTH_REQUIRED: "asking",
}


def parts_of(value: object, *, takes_data: bool, earlier: str = "") -> list[Part]:
    """A file is a part of its own if it comes beside a text, and stays in place inside data."""
    value, files = _apart_from_files(value)
    before = f"[The conversation so far]\n{earlier}\n\n[The request]\n" if earlier else ""
    data = plain(value, "The input")
    if isinstance(data, dict | list) and takes_data and _fits_doubles(data):
        own = [Part(text=before)] if before else []
        own.append(ParseDict({"data": data, "mediaType": JSON}, Part()))
    else:
        kind = "" if isinstance(data, str) or before else JSON
        text = before + as_text(data)
        own = [Part(text=text, media_type=kind)] if text or not files else []
    return [*own, *(Part(raw=f.data, filename=f.name, media_type=f.media_type) for f in files)]


def _apart_from_files(value: Json) -> tuple[Json, list[File]]:
    if isinstance(value, File):
        return "", [value]
    if isinstance(value, dict) and value.keys() == {"text", "files"}:
        text, files = value["text"], value["files"]
        are_files = isinstance(files, list) and all(isinstance(each, File) for each in files)
        if isinstance(text, str) and are_files:
            return text, files
    return value, []


def _fits_doubles(value: Json) -> bool:
    """A data part holds every number as a double, which would change a long order number."""
    if isinstance(value, dict | list):
        return all(map(_fits_doubles, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or abs(value) <= 2**53


def with_long_numbers_as_text(answer: Json, key: str = "") -> Json:
    """Rewrite, in a server's JSON, each data part that the SDK would round as it reads it."""
    if isinstance(answer, list):
        return [with_long_numbers_as_text(each, key) for each in answer]
    if not isinstance(answer, dict):
        return answer
    if key != "parts":
        return {name: with_long_numbers_as_text(part, name) for name, part in answer.items()}
    is_exact = _fits_doubles(answer.get("data"))
    return answer if is_exact else {"text": as_text(answer["data"]), "mediaType": JSON}


def report_of(answer: Task | Message) -> RemoteReport:
    if isinstance(answer, Message):
        return RemoteReport("completed", output=_value_of([answer.parts]))
    status, said = _STATUSES.get(answer.status.state, "working"), answer.status.message
    report = RemoteReport(status, answer.id, answer.context_id)
    if status == "asking":
        return msgspec.structs.replace(report, question=_question_in(answer))
    if status == "working":
        return report
    if status != "completed":
        return msgspec.structs.replace(report, message=_text_of(said))
    spoken = [said, *(each for each in reversed(answer.history) if each.role == Role.ROLE_AGENT)]
    groups = [each.parts for each in answer.artifacts] or [m.parts for m in spoken if m.parts][:1]
    notes = tuple(_notes_in(MessageToDict(answer.metadata).get("degraded")))[:MOST_NOTES]
    return msgspec.structs.replace(report, output=_value_of(groups), degraded=notes)


def actions_in(task: Task) -> tuple[str, ...]:
    """Name what another callboard team's task has done, or may have, and has not undone."""
    actions = MessageToDict(task.metadata).get("actions")
    standing = [
        f"{each.get('tool')!s:.200} ({each['outcome']})"
        for each in (actions if isinstance(actions, list) else ())
        if isinstance(each, dict)
        and each.get("outcome") in ("running", "done", "unknown")
        and each.get("undo") != "done"
    ]
    return tuple(dict.fromkeys(standing))[:MOST_NOTES]


def _notes_in(degraded: Json) -> Iterator[str]:
    for note in degraded if isinstance(degraded, list) else ():
        text = note.get("message", note) if isinstance(note, dict) else note
        yield shortened(as_text(text), LONGEST_MESSAGE)


def _value_of(groups: Iterable[Sequence[Part]]) -> Json:
    """Text alone is text, and one data part alone is its value. Anything else is an object."""
    texts, data, files = [], [], dict[object, object]()
    for parts in groups:
        # The parts of one artifact may be the chunks of a stream.
        texts.append("".join(p.text for p in parts if not _is_json_text(p)))
        data += [each for part in parts for each in _data_in(part)]
        for part in (each for each in parts if each.WhichOneof("content") in ("raw", "url")):
            ref = MessageToDict(part.metadata).get("ref")
            files[ref if isinstance(ref, str) and ref not in files else len(files)] = _file_of(part)
    # Another callboard team leaves a file's ref in its data, and sends the file as a part.
    refs = {each[KEY]["ref"] for each in stored_in(data)}
    data = with_files(data, {r: f for r in refs if isinstance(f := files.get(r), File)})
    files = {ref: f for ref, f in files.items() if ref not in refs or not isinstance(f, File)}
    text = "\n\n".join(filter(None, texts))
    if not (files or data):
        return text
    if len(data) == 1 and not (text or files):
        return data[0]
    lone = {"data": data[0] if len(data) == 1 else data} if data else {}
    return {"text": text} | lone | ({"files": [*files.values()]} if files else {})


def _is_json_text(part: Part) -> bool:
    return bool(part.text and _data_in(part))


def _data_in(part: Part) -> list[Json]:
    if part.HasField("data"):
        return [_with_integers(MessageToDict(part.data))]
    with suppress(msgspec.DecodeError, RecursionError):
        return [msgspec.json.decode(part.text)] if part.media_type == JSON else []
    return []


def _with_integers(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _with_integers(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


def _file_of(part: Part) -> object:
    """A link is passed on, and never fetched."""
    if part.HasField("url"):
        return {"url": part.url, "name": part.filename, "media_type": part.media_type}
    with suppress(CallboardError):
        return File(part.raw, part.media_type, part.filename)
    return File(part.raw, name=part.filename)


def _text_of(message: Message) -> str:
    return shortened(
        "\n".join(p.text for p in message.parts if p.text and not _is_json_text(p)), LONGEST_MESSAGE
    )


def _question_in(task: Task) -> RemoteQuestion:
    said = task.status.message
    data = [each for part in said.parts for each in _data_in(part)]
    for each in data:
        with suppress(msgspec.ValidationError, KeyError, TypeError):
            asked = each["question"]
            named = asked | {"key": asked["id"], "text": asked["question"]}
            if MessageToDict(task.metadata).get("may_decide") is False:
                named["reason"] = f"{asked.get('reason', '')} Only someone there may decide."
            return msgspec.convert(named, RemoteQuestion)
    text = _text_of(said) or "It needs more input, and does not say what."
    key = digest(said.message_id or task.status.timestamp.ToJsonString(), text)
    return RemoteQuestion(key, text, input=data or None)
