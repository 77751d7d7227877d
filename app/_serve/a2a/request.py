"""Reads an operation's parameters, and what a message holds."""

from typing import Any, NamedTuple, TypeVar

import msgspec
from a2a import types as a2a
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from a2a.utils.proto_utils import parse_lenient, validate_proto_required_fields
from google.protobuf.json_format import ParseError
from google.protobuf.message import Message

from callboard._serve.attachments import file_from_base64, file_from_url
from callboard._serve.exposed import INPUT, ExposedFlow
from callboard._tasks.submissions import Limits
from callboard.contracts.base import Frozen, Json
from callboard.contracts.conversation import IfBusy
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import File
from callboard.contracts.messages import Priority
from callboard.contracts.values import as_text, json_in

M = TypeVar("M", bound=Message)
T = TypeVar("T")
_STANDARD_BASE64 = str.maketrans("-_", "+/")


class Options(Frozen, frozen=True, forbid_unknown_fields=True):
    """A message's `metadata.callboard`."""

    if_busy: IfBusy | None = None
    priority: Priority | None = None
    budget: Limits | None = None
    deadline: float | str | None = None


class Content(NamedTuple):
    texts: list[str]
    data: list[Json]
    files: list[File]
    metadata: dict[str, Json]


def parsed(params: dict[str, Json], kind: type[M]) -> M:
    """Return the parameters without users' own JSON and files, which `content_of` reads."""
    outline = _emptied(params)
    if isinstance(message := params.get("message"), dict):
        outline["message"] = _emptied(message)
        if isinstance(parts := message.get("parts"), list):
            outline["message"]["parts"] = [_emptied(part) for part in parts]
    try:
        validate_proto_required_fields(request := parse_lenient(outline, kind()))
    except (ParseError, TypeError, ValueError) as error:
        raise InvalidParamsError(f"This is no {kind.__name__}: {error!s:.300}") from None
    except InvalidParamsError as error:
        missing = ", ".join(fault["field"] for fault in (error.data or {})["errors"])
        raise InvalidParamsError(f"The {kind.__name__} lacks {missing:.300}.") from None
    return request


def _emptied(fields: Json) -> Json:
    if not isinstance(fields, dict):
        raise InvalidParamsError('A part is an object, such as {"text": "Hello"}.')
    kinds: dict[str, Any] = {"data": object, "metadata": dict, "raw": str}
    blanks = {"data": {}, "metadata": {}, "raw": ""}
    found = [key for key, kind in kinds.items() if isinstance(fields.get(key), kind)]
    # Some clients write every unused field of a part as null.
    is_other = any(fields.get(key) is not None for key in ("text", "raw", "url"))
    kept = {k: v for k, v in fields.items() if v is not None or (k == "data" and not is_other)}
    return kept | {key: blanks[key] for key in found if key in kept}


def content_of(message: a2a.Message, written: dict[str, Json]) -> Content:
    """Values come from the JSON as it was written, since protobuf would round large integers."""
    content = Content([], [], [], written.get("metadata") or {})
    for part, fields in zip(message.parts, written["parts"], strict=True):
        match part.WhichOneof("content"):
            case "text" if part.media_type == "application/json":
                # How a client keeps the SDK from rounding a large integer.
                content.data.append(json_in(part.text))
            case "text":
                content.texts.append(part.text)
            case "data":
                content.data.append(fields["data"])
            case "raw":
                data = "".join(fields["raw"].split()).translate(_STANDARD_BASE64)
                padded = data + "=" * (-len(data) % 4)
                content.files.append(file_from_base64(padded, part.filename, part.media_type))
            case "url":
                content.files.append(file_from_url(part.url, part.filename))
            case _:
                raise InvalidParamsError("A part has one of `text`, `data`, `raw` and `url`.")
    return content


def arguments_of(content: Content, flow: ExposedFlow) -> dict[str, Json]:
    texts, data = content.texts, content.data
    if flow.takes_text:
        is_arguments = not texts and len(data) == 1 and _has_only_input(data[0])
        given = [data[0][INPUT]] if is_arguments else [*texts, *data]
        return {INPUT: "\n".join(map(as_text, given))}
    if len(data) + bool(texts) > 1:
        raise _wants_data(flow)
    value = data[0] if data else _from_text("\n".join(texts), flow) if texts else {}
    if flow.is_wrapped and not _has_only_input(value):
        return {INPUT: value}
    if not isinstance(value, dict):
        raise _wants_data(flow)
    return value


def _has_only_input(value: Json) -> bool:
    return isinstance(value, dict) and value.keys() == {INPUT}


def _from_text(text: str, flow: ExposedFlow) -> Json:
    """Clients that can send only text write the arguments in it, as JSON."""
    if flow.is_wrapped and flow.input_schema["properties"][INPUT].get("type") == "string":
        return text
    return json_in(text)


def _wants_data(flow: ExposedFlow) -> Exception:
    return ContentTypeNotSupportedError(
        f"The skill {flow.name} takes its arguments as one data part, with no text beside it. "
        "The card's extension has their schema."
    )


def converted(value: Json, kind: type[T], what: str, code: str = "bad_request") -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        keys = ", ".join(getattr(kind, "__struct_fields__", ()))
        raise CallboardError(code, f"{what}: {error!s:.300}. Its keys are {keys}.") from None
