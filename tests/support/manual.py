"""The manual's pages and their code blocks, and a shell that types what they show."""

import ast
import asyncio
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from support.processes import until

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PYTHON_GUIDE = [ROOT / "docs/start/first-agent.md", ROOT / "docs/guides/python.md"]
"""Each of these pages' examples builds on those before it."""
_FENCE_OR_HEADING = re.compile(r"^```(\w*)\n((?s:.*?))^```$|^#+ (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: str
    heading: str
    language: str
    text: str

    def __str__(self):
        return f"{self.page}#{self.heading}"

    @property
    def file(self):
        """A block whose first line is `# NAME.EXT` is a file for the reader to save."""
        named = re.match(r"# (\w+\.\w+)\n", self.text)
        return named and named[1]

    @property
    def commands(self):
        """Each command with the lines shown under it. Only a `console` block has any."""
        text = self.text.replace("\\\n", "")
        if self.language != "console":
            return [(line, []) for line in text.splitlines()]
        entries = [entry.splitlines() for entry in re.split(r"(?m)^\$ ", text)[1:]]
        return [(command, shown) for command, *shown in entries]


def slug(heading):
    """GitHub's anchor for a heading."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def anchors(page):
    return {slug(found[3]) for found in _FENCE_OR_HEADING.finditer(page.read_text()) if found[3]}


def prose(page):
    return _FENCE_OR_HEADING.sub("", page.read_text())


def blocks(*pages):
    found, heading = [], ""
    for page in pages or PAGES:
        for language, text, title in _FENCE_OR_HEADING.findall(page.read_text()):
            if title:
                heading = slug(title)
            else:
                found.append(Block(page.name, heading, language, text))
    return found


def run(source, **names):
    """Returns the names that it leaves, with the value of a last expression as `last`."""
    tree = ast.parse(source)
    if isinstance(tree.body[-1], ast.Expr):
        tree.body[-1] = ast.Assign([ast.Name("last", ast.Store())], tree.body[-1].value)
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    if awaitable := eval(compile(ast.fix_missing_locations(tree), "page", "exec", flags), names):
        asyncio.run(awaitable)
    return SimpleNamespace(**names)


def shows(output, lines):
    """Whether the lines are in the output, in order. `…` is any text, and spacing is free."""
    printed = iter(" ".join(line.split()) for line in output.splitlines())
    patterns = (".*".join(map(re.escape, " ".join(line.split()).split("…"))) for line in lines)
    return all(any(re.fullmatch(each, line) for line in printed) for each in patterns if each)


class Shell:
    """One bash for a whole page, so that its folder, variables and jobs carry over."""

    def __init__(self, folder, env):
        self._screen = folder.parent / "screen.txt"
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CALLBOARD_", "OTEL_", "PYTEST_"))
        }
        inherited |= {"COLUMNS": "100", **env}
        inherited["PATH"] = f"{Path(sys.executable).parent}:{inherited['PATH']}"
        with self._screen.open("ab") as screen:
            self._bash = subprocess.Popen(
                ["bash"],
                cwd=folder,
                env=inherited,
                stdin=subprocess.PIPE,
                stdout=screen,
                stderr=screen,
                encoding="utf-8",
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)
        self._bash.communicate()
        print(self._screen.read_text())

    def save(self, name, text):
        self.type(f"printf %s {shlex.quote(text)} > {name}")

    def type(self, command, shown=()):
        """Returns the exit code. A job in the background is given time to print what is shown."""
        start = len(self._screen.read_text())

        def output():
            return self._screen.read_text()[start:]

        self._bash.stdin.write(f'{{ {command}\n}} < /dev/null; echo "[exit $?]"\n')
        self._bash.stdin.flush()
        ended = until(lambda: re.search(r"\[exit (\d+)\]\n", output()), command)
        if command.endswith("&"):
            until(lambda: shows(output(), shown), f"{command} to print {shown}")
        assert shows(output(), shown), f"`{command}` printed:\n{output()}"
        return int(ended[1])
