"""Reads a user's file as text, up to a limit."""

import io
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

MIB = 2**20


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
    """Return the text with LF line ends and no byte order mark. Raises BadFileError."""
    try:
        if path.stat().st_size > limit_mib * MIB:
            raise TooLargeError(limit_mib)
        with path.open("rb") as file:
            return read_utf8_stream(file, limit_mib)
    except OSError as error:
        raise BadFileError(None, f"This cannot be read: {error.strerror}.") from None


def read_utf8_stream(stream: BinaryIO, limit_mib: int) -> str:
    """Like `read_utf8`, but counts bytes as it reads, since a pipe has no size."""
    chunks = list(islice(iter(partial(stream.read, MIB), b""), limit_mib + 1))
    if len(chunks) > limit_mib:
        raise TooLargeError(limit_mib)
    data = b"".join(chunks)
    chunks.clear()
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = "This is not UTF-8 text. Save it with the encoding UTF-8 (in Excel, CSV UTF-8)."
        raise BadFileError(line, cause) from None
