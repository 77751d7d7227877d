"""Where a chat's messages come from: a person's keyboard, or a pipe."""

import asyncio
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from callboard._cli import terminal
from callboard.actors.text_files import MIB, BadFileError, input_text
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import MAX_VALUE_BYTES

POLL_SECONDS = 0.03


class CtrlCError(Exception):
    """Ctrl-C was pressed at a prompt."""


class Source(Protocol):
    """At the end of the input, `message` and `answer` raise EOFError."""

    is_person: bool

    async def message(self) -> str:
        """Return the next message. If this is cancelled, the next call carries on with it."""

    async def answer(self, prompt: str) -> str: ...

    async def ctrl_c(self) -> None:
        """Wait for Ctrl-C, and keep other keys for the next message."""

    def set_aside_keys(self) -> None:
        """Keep what has been typed for the next message, so that it cannot decide a question."""


@contextmanager
def open_source() -> Iterator[Source]:
    if terminal.is_interactive():
        from callboard._cli.chat_keyboard import open_keyboard

        with open_keyboard() as keyboard:
            yield keyboard
    else:
        yield _Pipe()


class _Pipe:
    is_person = False

    def __init__(self) -> None:
        self._unread = bytearray()
        self._is_closed = sys.stdin is None
        self._lines = 0

    async def message(self) -> str:
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0 and not self._is_closed:
            if (searched := len(self._unread)) > MAX_VALUE_BYTES:
                self._unread, self._is_closed = bytearray(), True
                message = f"Line {self._lines + 1} is over {MAX_VALUE_BYTES // MIB} MiB."
                raise CallboardError("too_large", f"{message} The rest is not read. Shorten it.")
            await self._read_more()
        if not self._unread:
            raise EOFError
        line = bytes(self._unread if end < 0 else self._unread[: end + 1])
        del self._unread[: len(line)]
        self._lines += 1
        try:
            return input_text(line, None)
        except BadFileError:
            message = f"Line {self._lines} is not UTF-8, so it was not sent. Convert it with iconv."
            raise CallboardError("bad_input", message) from None

    async def _read_more(self) -> None:
        # A blocking read would stall the actors, and the event loop cannot watch a regular file.
        while not select.select([sys.stdin], [], [], 0)[0]:
            await asyncio.sleep(POLL_SECONDS)
        self._unread += (data := os.read(sys.stdin.fileno(), MIB))
        self._is_closed = not data

    async def answer(self, prompt: str) -> str:
        raise EOFError

    async def ctrl_c(self) -> None:
        await asyncio.Event().wait()

    def set_aside_keys(self) -> None:
        """A pipe's lines never decide anything."""
