"""A chat's screen: answers as they are written, lines of activity, and a mark while a turn runs.

Each row of an answer is behind a bar, and is wrapped here and not by the terminal. So no model's
text can start a row, where it could pass for a question or a prompt.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.cells import cell_len

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.terminal import Part

BAR = "│ "


class Wrapper:
    """Wraps streamed text. A word is written at once, and moved if it grows too long."""

    def __init__(self, width: int) -> None:
        self._width = max(width - len(BAR) - 1, 10)
        self._column, self._word = 0, ""
        self._has_begun = False
        self._blank = ""
        """White space is held back until something follows it."""

    def add(self, piece: str) -> str:
        """Return what to write to the terminal."""
        text = self._blank + piece if self._has_begun else piece.lstrip()
        self._blank = text[len(text.rstrip()) :]
        if not (text := terminal.printable(text.rstrip()).replace("\t", "    ")):
            return ""
        start, self._has_begun = BAR * (not self._has_begun), True
        return start + "".join(map(self._put, text))

    def _put(self, character: str) -> str:
        # An emoji's variation selector can make the character before it wide.
        cells = 1 if character == "\ufe0f" else cell_len(character)
        fits = self._column + cells <= self._width
        if character == "\n" or (character == " " and not fits):
            self._column, self._word = 0, ""
            return f"\n{BAR}"
        written = character
        if not fits:
            moved = self._word if len(self._word) < self._column and self._word.isascii() else ""
            written = "\b" * len(moved) + " " * len(moved) + f"\n{BAR}{moved}{character}"
            self._column, self._word = len(moved), moved
        self._column += cells
        self._word = "" if character == " " else self._word + character
        return written


class Screen:
    def __init__(self, *, shows_answers: bool) -> None:
        self.shows_answers = shows_answers
        """False if stdout is for a program, which gets each turn's exact output or its JSON."""
        self.writer: object = None
        """Whose answer is open for more text."""
        self._wrapper = Wrapper(0)
        self._is_busy = False

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Keep a mark below everything else. It is so short that a tool's `print` covers it."""
        self._is_busy = terminal.is_interactive() and not terminal.err_console().is_dumb_terminal
        self._draw_mark()
        try:
            yield
        finally:
            self._erase_mark()
            self._is_busy = False
            self.end_answer()

    def line(self, *parts: Part) -> None:
        self.end_answer()
        self._erase_mark()
        terminal.say(*parts)
        self._draw_mark()

    def row(self, *parts: Part) -> None:
        """Print a line that is cut to one row, so that the rest cannot pass for another."""
        self.end_answer()
        self._erase_mark()
        console = terminal.err_console()
        console.print(terminal.text(*parts), no_wrap=True, overflow="ellipsis")
        self._draw_mark()

    def write(self, writer: object, agent: str, text: str) -> None:
        """Add to the writer's answer, or start one under the agent's name."""
        if writer != self.writer:
            if not text.strip():
                return
            self.end_answer()
            self._erase_mark()
            terminal.out((words.name(agent), "bold green"))
            self.writer, self._wrapper = writer, Wrapper(terminal.out_console().width)
        terminal.out_bytes(self._wrapper.add(text).encode())

    def end_answer(self) -> None:
        if self.writer is not None:
            self.writer = None
            terminal.out_bytes(b"\n")
            self._draw_mark()

    def _draw_mark(self) -> None:
        self._show_mark("…")

    def _erase_mark(self) -> None:
        self._show_mark(" ")

    def _show_mark(self, mark: str) -> None:
        if self._is_busy and self.writer is None:
            print(mark, end="\r", file=terminal.err_console().file, flush=True)
