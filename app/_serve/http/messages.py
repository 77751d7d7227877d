"""Turns a chat's messages into a task's input and history. Nothing that they name is fetched."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal

from callboard._serve.attachments import AS_DATA_URL, file_from_base64, file_from_url, with_files
from callboard.contracts.base import Frozen
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import File


class ImagePart(Frozen, frozen=True):
    """`url` is a data URL."""

    url: str


class FilePart(Frozen, frozen=True):
    """`file_data` is a data URL, or base64. A `file_id` is refused."""

    file_data: str | None = None
    filename: str | None = None
    file_id: str | None = None


class ContentPart(Frozen, frozen=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImagePart | str | None = None
    file: FilePart | None = None


class ChatMessage(Frozen, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None


def input_and_history(messages: list[ChatMessage]) -> tuple[object, list[tuple[object, object]]]:
    """Return the user's last turn and earlier exchanges. A role's adjacent messages are joined."""
    dialogue = [each for each in messages if each.role in ("user", "assistant")]
    if not dialogue or dialogue[-1].role != "user":
        raise CallboardError("bad_request", "End with a user's message: it is the task's input.")
    turns = [_turn(run) for _, run in groupby(dialogue, lambda message: message.role)]
    if dialogue[0].role == "assistant":
        turns.insert(0, "")
    return turns[-1], list(zip(turns[:-1:2], turns[1::2], strict=True))


def _turn(messages: Iterable[ChatMessage]) -> object:
    texts: list[str] = []
    files: list[File] = []
    for message in messages:
        content = message.content or ""
        parts = [content] if isinstance(content, str) else list(map(_part, content))
        texts.append("\n".join(part for part in parts if isinstance(part, str)))
        files += [part for part in parts if isinstance(part, File)]
    return with_files("\n\n".join(filter(None, texts)), files)


def _part(part: ContentPart) -> str | File:
    if part.type == "image_url" and (image := part.image_url) is not None:
        return file_from_url(image if isinstance(image, str) else image.url, "")
    if part.type == "file" and part.file is not None:
        return _from_file_part(part.file)
    if part.text is None and part.refusal is None:
        raise CallboardError(
            "bad_request",
            f"A content part of type {part.type[:64]!r} has nothing that agents can read. "
            "Send `text`, `image_url` with a data URL, or `file` with `file_data`.",
        )
    return part.text or part.refusal or ""


def _from_file_part(part: FilePart) -> File:
    if not part.file_data:
        cause = "A `file` part has no `file_data`."
        if part.file_id:
            cause = "This gateway keeps no uploads, so it cannot look up a `file_id`."
        raise CallboardError("bad_file", f"{cause} {AS_DATA_URL} Put it in `file_data`.")
    read = file_from_url if ":" in part.file_data else file_from_base64
    return read(part.file_data, part.filename or "")
