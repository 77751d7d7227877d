"""Reads a user's file as text, up to a limit."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from callboard.contracts.encodings import EXAMPLES, decoded

MIB = 2**20
ENCODING_FLAG = "--encoding"


class BadFileError(Exception):
    """A problem in a file. The caller adds the file's name and an error code."""

    def __init__(self, line: int | None, cause: str) -> None:
        self.line, self.cause = line, cause

    def about(self, path: Path | str) -> str:
        return f"{path}:{self.line}: {self.cause}" if self.line else f"{path}: {self.cause}"


class TooLargeError(BadFileError):
    def __init__(self, limit_mib: int) -> None:
        super().__init__(None, f"This file is over the limit of {limit_mib:,} MiB. Split it.")


def read_utf8(path: Path, limit_mib: int) -> str:
    """Read a file that is always UTF-8, such as a team file. Raises BadFileError."""
    return _text(_read(path, limit_mib), None, "Save it with the encoding UTF-8.")


def read_input(
    source: Path | BinaryIO, limit_mib: int, encoding: str | None, setting: str = ENCODING_FLAG
) -> str:
    """Read a file or stream whose encoding the user names with `setting`. Raises BadFileError."""
    return input_text(_read(source, limit_mib), encoding, setting)


def input_text(data: bytes, encoding: str | None, setting: str = ENCODING_FLAG) -> str:
    cure = f"Name its encoding with {setting}, such as {EXAMPLES}, or save it as UTF-8."
    return _text(data, encoding, cure)


def _read(source: Path | BinaryIO, limit_mib: int) -> bytes:
    try:
        if isinstance(source, Path):
            if source.stat().st_size > limit_mib * MIB:
                raise TooLargeError(limit_mib)
            with source.open("rb") as file:
                return _read(file, limit_mib)
        # Bytes are counted as they come, since a pipe has no size.
        chunks = list(islice(iter(partial(source.read, MIB), b""), limit_mib + 1))
    except OSError as error:
        raise BadFileError(None, f"This cannot be read: {error.strerror}.") from None
    if len(chunks) > limit_mib:
        raise TooLargeError(limit_mib)
    return b"".join(chunks)


def _text(data: bytes, encoding: str | None, cure: str) -> str:
    try:
        return decoded(data, encoding)
    except UnicodeError as error:
        read = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        line = read.decode(encoding or "utf-8", "replace").count("\n") + 1
        raise BadFileError(line, f"This is not {encoding or 'UTF-8'} text. {cure}") from None
