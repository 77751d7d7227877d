"""Turns a chat's messages into a task's input and history. Nothing that they name is fetched."""

from base64 import b64encode
from collections.abc import Iterable
from itertools import groupby
from typing import Literal
from urllib.parse import unquote_to_bytes

from callboard.contracts.base import Frozen
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import File, file_from

_AS_DATA_URL = "Send the content itself, as data:MEDIA_TYPE;base64,DATA."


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
    text = "\n\n".join(filter(None, texts))
    return {"text": text, "files": files} if files else text


def _part(part: ContentPart) -> str | File:
    if part.type == "image_url" and (image := part.image_url) is not None:
        return _from_url(image if isinstance(image, str) else image.url, "")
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
        raise CallboardError("bad_file", f"{cause} {_AS_DATA_URL} Put it in `file_data`.")
    read = _from_url if ":" in part.file_data else _from_base64
    return read(part.file_data, part.filename or "")


def _from_url(url: str, name: str) -> File:
    # The URL is not quoted in an error, since it may hold a signature.
    if url[:5].lower() != "data:":
        cause = "A content part's URL is not a data URL, and this gateway fetches nothing."
        raise CallboardError("bad_file", f"{cause} {_AS_DATA_URL}")
    head, _, data = url[5:].partition(",")
    if not data:
        raise CallboardError("bad_file", f"A content part's data URL has no data. {_AS_DATA_URL}")
    media_type, *options = (each.strip() for each in head.lower().split(";"))
    content = unquote_to_bytes(data)
    text = content if "base64" in options else b64encode(content)
    return _from_base64(text.decode("latin-1"), name, media_type)


def _from_base64(data: str, name: str, media_type: str = "") -> File:
    try:
        return file_from({"name": name, "media_type": media_type, "data": data})
    except CallboardError as error:
        if not isinstance(error.__context__, ValueError):
            raise
        which = repr(name[:80]) if name else "a content part"
        message = f"The data of {which} is not base64. Use the standard alphabet, with padding."
        raise CallboardError("bad_file", message) from None
