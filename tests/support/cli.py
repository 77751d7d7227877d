"""Drives the `callboard` command in a folder of its own.

cli = Cli(tmp_path)
cli.write("team.yaml", ...)
cli("run", "hello", "--json").json      # in this process, which is quick
cli.process("run", "hello")             # the real command, to its end
with cli.spawn("up") as process: ...    # the real command, killed on leaving
"""

import io
import json
import os
import pty
import select
import subprocess
import sys
import termios
import textwrap
import time
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pyte

from callboard._cli import main

COMMAND = str(Path(sys.executable).with_name("callboard"))
TIMEOUT_SECONDS = 90
COLUMNS = 120


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Cli:
    def __init__(self, folder, bus=None):
        self.folder = Path(folder)
        self.bus = bus

    def write(self, name, text):
        path = self.folder / name
        path.write_text(textwrap.dedent(text))
        return path

    def __call__(self, *arguments):
        out, err = io.StringIO(), io.StringIO()
        with chdir(self.folder), redirect_stdout(out), redirect_stderr(err):
            code = main(self._tokens(arguments))
        return Ran(code, out.getvalue(), err.getvalue())

    def process(self, *arguments, input="", env=None):
        with self.spawn(*arguments, env=env, stdin=subprocess.PIPE) as process:
            return finish(process, input)

    @contextmanager
    def spawn(self, *arguments, env=None, **streams):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            [COMMAND, *self._tokens(arguments)],
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            encoding="utf-8",
            **(pipes | streams),
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def terminal(self, *arguments):
        """The real command, with a pseudo-terminal for all three of its streams."""
        ours, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        termios.tcsetwinsize(ours, (50, COLUMNS))
        # Nothing here answers a request for the cursor's position.
        env = {"TERM": "xterm", "COLUMNS": str(COLUMNS), "PROMPT_TOOLKIT_NO_CPR": "1"}
        with open(ours, "r+b", 0) as screen, self.spawn(*arguments, env=env, **streams) as process:
            os.close(theirs)
            yield Terminal(screen, process)

    def _tokens(self, arguments):
        tokens = list(map(str, arguments))
        return [*tokens[:1], "--bus", self.bus, *tokens[1:]] if self.bus else tokens


def finish(process, input=None):
    out, err = process.communicate(input, timeout=TIMEOUT_SECONDS)
    return Ran(process.returncode, out, err)


class Terminal:
    def __init__(self, screen, process):
        self.process = process
        self.shown = b""
        self.device = screen
        self._read_to = 0

    def expect(self, text):
        """Waits for the text to appear after whatever was last expected."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (found := self.shown.find(text.encode(), self._read_to)) < 0:
            seconds = max(deadline - time.monotonic(), 0)
            assert select.select([self.device], [], [], seconds)[0], self.shown
            try:
                piece = self.device.read(65536)
            except OSError:
                piece = b""
            assert piece, f"It ended without showing {text!r}: {self.shown}"
            self.shown += piece
        self._read_to = found + len(text.encode())

    def answer(self, prompt, line):
        self.expect(prompt)
        self.press(line + "\n")

    def press(self, keys):
        self.device.write(keys.encode())

    def rows(self):
        """What a person would see, and could scroll back to, of what has been read so far."""
        screen = pyte.Screen(COLUMNS, 500)
        pyte.ByteStream(screen).feed(self.shown)
        return "\n".join(row.rstrip() for row in screen.display).rstrip().split("\n")
