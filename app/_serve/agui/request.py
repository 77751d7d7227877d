"""Reads a run's input: its options, the user's last message, and the turns before that."""

from typing import Any, NamedTuple

import msgspec
from ag_ui import core as ui
from pydantic import ValidationError

from callboard._serve.attachments import AS_DATA_URL, file_from_base64, file_from_url, with_files
from callboard._tasks.submissions import Limits
from callboard.contracts.base import Frozen, Json
from callboard.contracts.conversation import IfBusy
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import File
from callboard.contracts.messages import Priority
from callboard.contracts.values import plain


class Options(Frozen, frozen=True):
    """The keys of `forwardedProps` that are read. Front ends add their own."""

    if_busy: IfBusy | None = None
    tenant: str | None = None
    priority: Priority | None = None
    budget: Limits | None = None
    deadline: float | str | None = None
    metadata: dict[str, Json] | None = None
    cancel_on_disconnect: bool = False


class Turn(NamedTuple):
    message: ui.UserMessage
    answers: list[str]


def parsed(body: dict[str, Any]) -> tuple[ui.RunAgentInput, Options]:
    body = plain(body, "The body")
    _update_binary_parts(body)
    try:
        run = ui.RunAgentInput.model_validate(body)
        props = run.forwarded_props if isinstance(run.forwarded_props, dict) else {}
        return run, msgspec.convert(props, Options)
    except ValidationError as error:
        # Of a union's faults, the deepest is about the member that was meant.
        fault = max(error.errors(), key=lambda each: len(each["loc"]))
        place = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
        message = f"{place}: {fault['msg'][:300]}. The body is AG-UI's RunAgentInput."
    except msgspec.ValidationError as error:
        message = f"forwardedProps: {error!s:.300}. Correct it, or leave it out."
    raise CallboardError("bad_request", message)


def _update_binary_parts(body: dict[str, Any]) -> None:
    """Rewrite the files of clients from before AG-UI 1.0."""
    messages = body.get("messages")
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and part.get("type") == "binary":
                old = dict(part)
                kind = "data" if old.get("data") else "url" if old.get("url") else "file"
                value = old.get("id" if kind == "file" else kind)
                part.clear()
                part["type"], part["metadata"] = "document", {"filename": old.get("filename")}
                part["source"] = {"type": kind, "value": value, "mimeType": old.get("mimeType")}


def unhonoured(run: ui.RunAgentInput) -> list[str]:
    """List the parts of the input that no agent will see, other than earlier turns."""
    props = run.forwarded_props
    parts = {
        "tools": run.tools,
        "state": run.state,
        "context": run.context,
        "system": any(each.role in ("system", "developer") for each in run.messages),
        "parentRunId": run.parent_run_id,
        "forwardedProps": props and not isinstance(props, dict),
    }
    unread = props.keys() - Options.__struct_fields__ if isinstance(props, dict) else ()
    given = [name for name, value in parts.items() if value]
    return given + [f"forwardedProps.{key}" for key in sorted(unread)]


def turns_of(run: ui.RunAgentInput) -> list[Turn]:
    turns: list[Turn] = []
    for message in run.messages:
        if isinstance(message, ui.UserMessage):
            turns.append(Turn(message, []))
        elif isinstance(message, ui.AssistantMessage) and message.content and turns:
            turns[-1].answers.append(message.content)
    return turns


def input_of(message: ui.UserMessage) -> object:
    if isinstance(message.content, str):
        return message.content
    texts = [part.text for part in message.content if isinstance(part, ui.TextPart)]
    files = [_file(part) for part in message.content if not isinstance(part, ui.TextPart)]
    return with_files("\n".join(texts), files)


def _file(part: ui.ImagePart | ui.AudioPart | ui.VideoPart | ui.DocumentPart) -> File:
    given = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    source, name = part.source, given if isinstance(given, str) else ""
    if isinstance(source, ui.DataSource):
        return file_from_base64(source.value, name, source.mime_type)
    if isinstance(source, ui.UrlSource):
        return file_from_url(source.value, name)
    cause = "This gateway keeps no uploads, so it cannot look up a file's id."
    raise CallboardError("bad_file", f"{cause} {AS_DATA_URL}")
