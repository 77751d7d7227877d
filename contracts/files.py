"""Images and documents in users' values.

A file has three forms. Users' code has a `File`. JSON on its way in is *inline*, with base64 data.
Inside a task it is *stored*: the data is a blob of the task, and the JSON holds a `ref` to it.

Anyone can write JSON that looks like a stored file. So it counts as one only if it has a mark
(see `validated`), which it gets when its blob is stored, and which follows it from step to step.
"""

import io
import mimetypes
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.large import unshared
from callboard.contracts.validated import FILE, has_mark, mark, marks_in, revoked
from callboard.contracts.values import blob_name, plain

KEY = "$file"
MAX_FILE_BYTES = 32 * 2**20
IMAGE_TOKENS = (3_000, 20_000)
"""The least and the most that is reserved for an image. Between them, it depends on the pixels."""
PIXELS_PER_TOKEN = 400
PAGE_TOKENS = 6_000
"""A PDF's page is sent both as text and as an image."""
_INLINE = {"name": str, "media_type": str, "data": str}
_STORED = {"name": str, "media_type": str, "size": int, "ref": str}
_REF = re.compile(r"file:([0-9a-f]{32})-(\d{1,9})")
_IN_TEXT = re.compile(r'\{\s*"\$file"\s*:\s*\{(?:[^{}"]|"(?:[^"\\]|\\.){0,1000}+"){0,200}+\}\s*\}')
_MEDIA_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,126}/[a-z0-9][\w.+-]{0,126}", re.ASCII)


class File:
    """An image or a document. It can stand anywhere in an input, arguments, a result or an output.

    Without a `media_type`, it is taken from the data and the extension of `name`.
    """

    def __init__(self, data: bytes, media_type: str | None = None, name: str | None = None) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise _bad(
                f"A File's data is bytes, not {type(data).__name__}. For a path, use File.read."
            )
        self.data = bytes(data)
        if len(self.data) > MAX_FILE_BYTES:
            message = f"{name or 'The file'} is over the limit of 32 MiB. Shrink or split it."
            raise CallboardError("too_large", message)
        guessed = media_type or _media_type_of(self.data, name or "")
        self.media_type = guessed.partition(";")[0].strip().lower()
        if not _MEDIA_TYPE.fullmatch(self.media_type):
            raise _bad(f"{guessed[:80]!r} is not a media type. Write one like image/png.")
        self.name = name or f"file{mimetypes.guess_extension(self.media_type) or ''}"

    @classmethod
    def read(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        """Read a file from the disk. Only the last part of the path is kept, as its name."""
        try:
            with open(path, "rb") as file:
                return cls(file.read(MAX_FILE_BYTES + 1), media_type, Path(path).name)
        except OSError as error:
            raise _bad(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    def __repr__(self) -> str:
        return f"File(name={self.name!r}, media_type={self.media_type!r}, size={len(self.data)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and _stored_form(self) == _stored_form(other)

    def __hash__(self) -> int:
        return hash((self.name, self.media_type))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        from pydantic_core import core_schema

        written = core_schema.plain_serializer_function_ser_schema(
            lambda file, info: file.__file_json__(info.context), info_arg=True, when_used="json"
        )
        return core_schema.no_info_plain_validator_function(_validated, serialization=written)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: object) -> Json:
        def closed(properties: Json) -> Json:
            only = {"required": list(properties), "additionalProperties": False}
            return {"type": "object", "properties": properties, **only}

        fields = {k: {"type": "integer" if v is int else "string"} for k, v in _STORED.items()}
        return closed({KEY: closed(fields)}) | {"description": "A file, exactly as you got it."}

    def __file_json__(self, files: object) -> Json:
        """Return the stored form if there are `Files` to add it to, and else the inline form."""
        return files.add(self) if isinstance(files, Files) else {KEY: _inline_fields(self)}


class Unloaded(File):
    """What validation makes of a stored file. It is loaded before users' functions see it."""

    def __init__(self, stored: Json) -> None:
        self.stored, fields = stored, stored[KEY]
        self.name, self.media_type = fields["name"], fields["media_type"]

    @cached_property
    def data(self) -> bytes:  # type: ignore[override]
        raise ValueError("a validator cannot read a file's data, only its name and media_type")

    def __repr__(self) -> str:
        return f"File(name={self.name!r}, media_type={self.media_type!r})"

    def __file_json__(self, files: object) -> Json:
        return self.stored


@dataclass
class Files:
    """The blobs and marks of the files that have been taken out of some values."""

    blobs: dict[str, bytes] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)

    def add(self, file: File) -> Json:
        blob = msgspec.json.encode(_inline_fields(file))
        self.blobs[name := blob_name(blob)] = blob
        fields = {"name": file.name, "media_type": file.media_type, "size": len(file.data)}
        stored = {KEY: fields | {"ref": f"file:{name}-{_most_tokens(file)}"}}
        self.marks |= mark(stored, FILE)
        return stored

    def take_from(self, value: object, what: str) -> Json:
        """Like `plain`, but each File and each inline file is added here and becomes stored."""
        return self.take_inline(plain(value, what, self))

    def take_inline(self, value: Json) -> Json:
        return self._replaced(value) if _may_hold_files(value) else value

    def _replaced(self, value: Json) -> Json:
        if _is_shaped(value, _INLINE):
            return self.add(file_from(value[KEY]))
        if isinstance(value, dict):
            return {key: self._replaced(part) for key, part in value.items()}
        return list(map(self._replaced, value)) if isinstance(value, list) else value


def is_stored(value: Json) -> bool:
    """Whether it has exactly the stored form. Only its mark says whether it is a file."""
    return _is_shaped(value, _STORED) and bool(_REF.fullmatch(value[KEY]["ref"]))


def stored_in(value: Json) -> Iterator[Json]:
    """Also finds a file's JSON inside text, where a template or a model may have written it."""
    pending = [value] if _may_hold_files(value) else []
    while pending:
        if is_stored(part := pending.pop()):
            yield part
        elif isinstance(part, str) and KEY in part:
            for written in _IN_TEXT.findall(part):
                with suppress(msgspec.DecodeError):
                    yield from filter(is_stored, [msgspec.json.decode(written)])
        elif isinstance(part, dict | list | tuple):
            pending += reversed(part.values() if isinstance(part, dict) else part)


def files_in(value: Json, marks: Mapping[str, str]) -> list[Json]:
    """Return the fields of each stored file in the value that has a mark, in order."""
    found = stored_in(value) if marks else ()
    return list({f[KEY]["ref"]: f[KEY] for f in found if has_mark(f, FILE, marks)}.values())


def with_files(value: Any, loaded: Mapping[str, File]) -> Any:
    """Put each loaded file, by its ref, in the place of its stored form or its `Unloaded`.

    Lists and dicts are copied. Models and dataclasses are changed in place.
    """
    if isinstance(value, Unloaded):
        if file := loaded.get(value.stored[KEY]["ref"]):
            return file
        raise ValueError(f"{value.name[:80]!r} is not a file that this agent was given")
    if is_stored(value):
        return loaded.get(value[KEY]["ref"], value)
    if type(value := unshared(value)) is dict:
        return {key: with_files(part, loaded) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_files(part, loaded) for part in value)
    names = getattr(type(value), "__pydantic_fields__", None)
    for name in names or getattr(type(value), "__dataclass_fields__", ()):
        if (new := with_files(old := getattr(value, name, None), loaded)) is not old:
            object.__setattr__(value, name, new)
    return value


def marks_for(files: Iterable[Json]) -> dict[str, str]:
    return {key: tag for fields in files for key, tag in mark({KEY: fields}, FILE).items()}


def file_marks(marks: Mapping[str, str]) -> dict[str, str]:
    return {key: tag for key, tag in marks.items() if tag == FILE}


def marks_held(value: Json, known: Mapping[str, str]) -> dict[str, str]:
    """Return those of the known marks that are for the value's objects and files."""
    return marks_in(value, known) | marks_for(files_in(value, known))


def marks_to_send(value: Json, known: Mapping[str, str]) -> dict[str, str]:
    """Return the value's marks. A file that the sender was never given loses any that it has."""
    marks = marks_held(value, known)
    for stored in stored_in(value):
        marks |= {} if has_mark(stored, FILE, known) else revoked(stored, FILE)
    return marks


def blob_of(ref: str) -> str:
    """Return the name of the file's blob, which is empty if this is not a file's ref."""
    return match[1] if (match := _REF.fullmatch(ref)) else ""


def blobs_of(files: Iterable[Json]) -> list[str]:
    """A client lists its own files, so a `ref` may be missing or wrong."""
    return list(filter(None, (blob_of(str(file.get("ref"))) for file in files)))


def most_tokens_of(ref: str) -> int:
    """The ref carries this bound, so that a budget can be reserved without reading the file."""
    return int(ref.rpartition("-")[2])


def file_from(inline: Mapping[str, str]) -> File:
    try:
        data = b64decode("".join(inline["data"].split()), validate=True)
    except ValueError:
        name = inline["name"][:80]
        raise _bad(
            f"The data of the file {name!r} is not base64. Leave out any `data:` prefix."
        ) from None
    return File(data, inline["media_type"], inline["name"])


def file_in_blob(blob: bytes) -> File | None:
    fields = msgspec.json.decode(blob)
    return file_from(fields) if _is_shaped({KEY: fields}, _INLINE) else None


def is_text(media_type: str) -> bool:
    return media_type.startswith("text/") or media_type.endswith(("json", "/xml", "+xml", "yaml"))


def is_viewable(media_type: str) -> bool:
    """Whether models commonly take it. Other files in results and history are only named."""
    return is_text(media_type) or media_type.startswith(("image/", "application/pdf"))


def _inline_fields(file: File) -> dict[str, str]:
    return {"name": file.name, "media_type": file.media_type, "data": b64encode(file.data).decode()}


def _stored_form(file: File) -> Json:
    return file.__file_json__(Files())


def _may_hold_files(value: Json) -> bool:
    if isinstance(value, str):
        return KEY in value
    return isinstance(value, dict | list) and b"$file" in msgspec.json.encode(value)


def _is_shaped(value: Json, shape: Mapping[str, type]) -> bool:
    fields = value.get(KEY) if isinstance(value, dict) and len(value) == 1 else None
    return isinstance(fields, dict) and {k: type(v) for k, v in fields.items()} == shape


def _validated(value: object) -> File:
    if isinstance(value, File):
        return value
    if is_stored(value):
        return Unloaded(value)
    if isinstance(value, dict) and _is_shaped(value, _INLINE):
        return file_from(value[KEY])
    raise ValueError('it must be a file, as {"$file": {...}}')


def _most_tokens(file: File) -> int:
    """Return a bound on the file's tokens. No tokenizer makes more than one token of a byte."""
    if file.media_type.startswith("image/") and not is_text(file.media_type):
        import imagesize  # type: ignore[import-untyped]

        width, height = imagesize.get(io.BytesIO(file.data))
        least, most = IMAGE_TOKENS
        return min(max(int(width * height) // PIXELS_PER_TOKEN, least), most) if width > 0 else most
    if file.media_type == "application/pdf" and (pages := _pages_in(file.data)):
        return min(pages, 10_000) * PAGE_TOKENS
    return len(file.data) + len(file.name) + 100


def _pages_in(pdf: bytes) -> int:
    import pypdf

    try:
        return len(pypdf.PdfReader(io.BytesIO(pdf)).pages)
    except Exception:  # A damaged or locked PDF can make the parser raise anything.
        return 0


def _media_type_of(data: bytes, name: str) -> str:
    """Servers check an image's data against its type, so there the data counts before the name."""
    import filetype  # type: ignore[import-untyped]

    by_data, (by_name, compression) = filetype.guess_mime(data), mimetypes.guess_type(name)
    by_name = None if compression else by_name
    with suppress(UnicodeDecodeError):
        if data and "\0" not in data.decode() and by_data != "application/pdf":
            return by_name if by_name and is_text(by_name) else "text/plain"
    known = (by_data, by_name) if is_viewable(by_data or "") else (by_name, by_data)
    return str(next(filter(None, known), "application/octet-stream"))


def _bad(message: str) -> CallboardError:
    return CallboardError("bad_file", message)
