"""A chat completion request, as a task's input and history."""

from collections.abc import Mapping
from itertools import groupby
from typing import Literal

from msgspec import Raw

from callboard.contracts.base import Frozen, Json
from callboard.contracts.errors import CallboardError


class ContentPart(Frozen, frozen=True):
    type: str
    text: str | None = None
    refusal: str | None = None


class ChatMessage(Frozen, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None


class StreamOptions(Frozen, frozen=True):
    include_usage: bool | None = None


class ChatRequest(Frozen, frozen=True):
    """`model` is a flow. Settings such as `temperature` are the team's, and are not read here."""

    model: str
    messages: list[ChatMessage]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    metadata: dict[str, Json] | None = None
    n: Literal[1] | None = None
    tools: Json = None
    response_format: Json = None


def conversation(messages: list[ChatMessage]) -> tuple[str, list[tuple[str, str]]]:
    """The user's last turn, and the exchanges before it. Messages in a row are one turn."""
    spoken = [each for each in messages if each.role in ("user", "assistant")]
    if not spoken or spoken[-1].role != "user":
        raise CallboardError("bad_request", "End with a user's message: it is the task's input.")
    turns = [
        "\n\n".join(filter(None, map(_text, run))) for _, run in groupby(spoken, lambda m: m.role)
    ]
    if spoken[0].role == "assistant":
        turns.insert(0, "")
    return turns[-1], list(zip(turns[:-1:2], turns[1::2], strict=True))


def ignored(chat: ChatRequest, body: Mapping[str, Raw], *, history_is_read: bool) -> list[str]:
    """What the caller may have counted on, and no agent will see."""
    roles = {each.role for each in chat.messages}
    unused = {
        "system": roles & {"system", "developer"},
        "history": "assistant" in roles and not history_is_read,
        "tools": chat.tools or roles & {"tool", "function"},
        "response_format": chat.response_format,
    }
    sent = {name for name, value in body.items() if bytes(value) != b"null"}
    unread = sorted(sent - {*ChatRequest.__struct_fields__})
    return list(dict.fromkeys([*(name for name, given in unused.items() if given), *unread]))


def _text(message: ChatMessage) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    for part in message.content:
        if part.text is None and part.refusal is None:
            raise CallboardError(
                "bad_request",
                f"A content part of type {part.type[:64]!r} has no text, and agents read only "
                "text. Send text, or the name of a file that a tool can read.",
            )
    return "\n".join(part.text or part.refusal or "" for part in message.content)
