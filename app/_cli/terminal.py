"""Terminal output. Results go to stdout and all else to stderr, with control characters escaped."""

import json
import os
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TextIO

import msgspec

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Part = str | tuple[str, str]
"""Text, alone or with a Rich style."""

PROGRESS_SECONDS = 5

# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


@dataclass
class _Streams:
    out: TextIO
    err: TextIO
    consoles: "dict[TextIO, Console]" = field(default_factory=dict)


_streams = _Streams(sys.stdout, sys.stderr)


@contextmanager
def reserved_stdout(*, permanently: bool) -> Iterator[None]:
    """Reserve stdout for results, and redirect what users' code prints to stderr.

    `permanently` also moves the descriptor, which covers child processes, C libraries and exit
    hooks.
    """
    global _streams
    _streams = _Streams(sys.stdout, sys.stderr)
    if permanently:
        _streams.out = os.fdopen(os.dup(1), "w", encoding="utf-8", newline="")
        os.dup2(2, 1)
    with redirect_stdout(sys.stderr):
        yield


def released_stdout() -> AbstractContextManager[object]:
    return redirect_stdout(_streams.out)


def printable(value: str) -> str:
    """Escape anything that could control a terminal, keeping newlines and tabs."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], value.replace("\r\n", "\n"))


def text(*parts: Part) -> "Text":
    from rich.text import Text

    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(words), style) for words, style in styled))


def wrapped(value: str, width: int) -> list[str]:
    """Wrap the text to the width, at spaces where possible."""
    lines = printable(value).split("\n")
    breaker = textwrap.TextWrapper(max(width, 20), break_on_hyphens=False)
    return [piece for line in lines for piece in breaker.wrap(line) or [""]]


def say(*parts: Part) -> None:
    """Print a line on stderr. It is never wrapped, so that a command in it can be copied."""
    err_console().print(text(*parts), soft_wrap=True)


def say_occasionally(line: Callable[[], str]) -> Callable[[], None]:
    """Return a function that prints the line on stderr, at most once in PROGRESS_SECONDS."""
    last = time.monotonic()

    def tick() -> None:
        nonlocal last
        if time.monotonic() - last > PROGRESS_SECONDS:
            last = time.monotonic()
            say(line())

    return tick


def warn(message: str) -> None:
    say((f"Warning: {message}", "yellow"))


def out(*parts: Part) -> None:
    """Print a line on stdout."""
    out_console().print(text(*parts), soft_wrap=True)


def out_exact(value: str) -> None:
    """Print a value on stdout: unchanged to a file or pipe, and escaped on a terminal."""
    value = printable(value) if _streams.out.isatty() else value
    _write(value if value.endswith("\n") else value + "\n")


def out_bytes(data: bytes) -> None:
    try:
        _streams.out.buffer.write(data)
        _streams.out.flush()
    except BrokenPipeError:
        _discard(_streams.out)


def out_is_terminal() -> bool:
    return _streams.out.isatty()


def out_json(value: object) -> None:
    """Print JSON on stdout: on one line, or indented on a terminal."""
    _write(json_text(value, indent=2 if _streams.out.isatty() else 0) + "\n")


def json_text(value: object, indent: int = 0) -> str:
    data = msgspec.json.encode(value) if not isinstance(value, dict) else _lenient(value)
    text = msgspec.json.format(data, indent=indent).decode()
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _lenient(value: dict[str, object]) -> bytes:
    """Encode with replacement, since an error may quote a name that is not valid Unicode."""
    return json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")


def out_console() -> "Console":
    return _console(_streams.out)


def err_console() -> "Console":
    return _console(_streams.err)


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and _streams.err.isatty()


def _console(stream: TextIO) -> "Console":
    from rich.console import Console

    class Quiet(Console):
        def on_broken_pipe(self) -> None:
            _discard(stream)

    if stream not in _streams.consoles:
        width = None if stream.isatty() else 10_000
        _streams.consoles[stream] = Quiet(
            file=stream, width=width, markup=False, highlight=False, emoji=False
        )
    return _streams.consoles[stream]


def _write(value: str) -> None:
    try:
        _streams.out.write(value)
        _streams.out.flush()
    except BrokenPipeError:
        _discard(_streams.out)


def _discard(stream: TextIO) -> None:
    """Silence a stream whose reader has exited, so that the command keeps its own exit code."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


STYLES = {
    "completed": "green",
    "failed": "red",
    "lost": "red",
    "running": "cyan",
    "waiting": "yellow",
    "unknown": "yellow",
}
_MARKS = {"completed": "✓", "failed": "✗", "lost": "✗", "cancelled": "-", "running": "•"}


def mark(state: str) -> Part:
    return _MARKS.get(state, "?" if state in STYLES else "•") + " ", STYLES.get(state, "dim")
