"""Adds files from the disk to an input, for the command line, batches and evals."""

from collections.abc import Sequence
from pathlib import Path

from callboard.actors.text_files import BadFileError, input_text
from callboard.actors.tools.media import media_type_of, storable
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import File, is_text


def read_attachment(path: Path, encoding: str | None = None) -> File:
    """Read a file. Its content decides its type where the extension is wrong or says nothing.

    With an encoding, a text file is converted to UTF-8, which is all that models are sent.
    """
    file = File.read(path)
    if not file.data:
        raise CallboardError("bad_file", f"{path} is empty. Check the path, or leave it out.")
    kind = media_type_of(file.data) or file.media_type
    if not (is_text(kind) or kind == "application/pdf") and _is_utf8_text(file.data):
        kind = "text/plain"
    try:
        data = input_text(file.data, encoding).encode() if encoding and is_text(kind) else file.data
    except BadFileError as error:
        raise CallboardError("bad_file", error.about(path)) from None
    return File(data, kind, storable(file.name))


def is_unreadable_text(file: File) -> bool:
    """Whether only a tool or a function could use the file, since it is text but not UTF-8."""
    return is_text(file.media_type) and not _is_utf8_text(file.data)


def with_attachments(input: Json, files: Sequence[object], what: str = "The input") -> Json:
    """Text becomes `{text, files}`, and an object gains `files`."""
    if not files:
        return input
    if isinstance(input, str):
        return {"text": input, "files": list(files)}
    if not isinstance(input, dict):
        cure = 'Make it text, or an object such as {"items": [...]}.'
        raise CallboardError("bad_input", f"{what} has no place for attached files. {cure}")
    if "files" in input:
        cause = "already has `files`, where attached files go"
        raise CallboardError("bad_input", f"{what} {cause}. Rename that field.")
    return input | {"files": list(files)}


def _is_utf8_text(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()
    except UnicodeDecodeError:
        return False
