"""The built-in file tools, and the rule that keeps them inside their roots."""

import os
import re
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.python import bind_function
from callboard.contracts.errors import ToolError
from callboard.contracts.values import key_of

MAX_FILE_BYTES = 16 * 2**20
_MAX_PATH_CHARACTERS = 1024
_MAX_FILES_SEARCHED = 2000
_MAX_FILES_LISTED = 10
_TASK_ID = re.compile(r"\{\{\s*task_id\s*\}\}")
_PRIVATE = re.compile(r"\.callboard|\.env(\..*)?", re.IGNORECASE)


def for_task(text: str, task_id: str) -> str:
    """A root, or a description that names one, with `{{ task_id }}` filled in."""
    return _TASK_ID.sub(key_of(task_id), text)


@dataclass(frozen=True)
class Roots:
    """The files that one tool may touch for one task."""

    base: Path
    names: tuple[str, ...]

    def locate(self, path: str) -> Path:
        """Where the path really leads. Raises ToolError if the tool may not go there."""
        if len(path) > _MAX_PATH_CHARACTERS or "\0" in path:
            raise ToolError("That is not a file's path.")
        target = self._real(path)
        if self._is_private(target):
            raise ToolError(f"'{path}' is private to the team, and no tool may use it.")
        if not self._holds(target):
            raise ToolError(
                f"'{path}' is outside what this tool may use. "
                f"Give a path that starts with {' or '.join(self.names)}.{self.hint(path)}"
            )
        return target

    def hint(self, path: str) -> str:
        """The nearest file that the tool may use, or else a few of them."""
        files = sorted(filter(self._allows, islice(self._files(), _MAX_FILES_SEARCHED)))
        same_name = [each for each in files if Path(each).name == Path(path).name]
        if nearest := same_name or get_close_matches(path, files, n=1):
            return f" Did you mean '{nearest[0]}'?"
        return f" Files there include: {', '.join(files[:_MAX_FILES_LISTED])}." if files else ""

    def _files(self) -> Iterator[str]:
        for root in self.names:
            for folder, folders, files in os.walk(self.base / root):
                folders[:] = sorted(each for each in folders if not each.startswith("."))
                inside = Path(root) / Path(folder).relative_to(self.base / root)
                yield from (str(inside / name) for name in files)

    def _real(self, path: str) -> Path:
        # realpath gives up at a loop of links and returns the rest unresolved. Then look again.
        once = os.path.realpath(self.base / path)
        if os.path.realpath(once) != once:
            raise ToolError(f"'{path}' leads through a loop of links.")
        return Path(once)

    def _allows(self, path: str) -> bool:
        target = Path(os.path.realpath(self.base / path))
        return self._holds(target) and not self._is_private(target)

    def _holds(self, target: Path) -> bool:
        return any(target.is_relative_to(self._real(root)) for root in self.names)

    def _is_private(self, target: Path) -> bool:
        parts = Path(os.path.relpath(target, self._real("."))).parts
        # Either of the team's own may be a link to somewhere with an innocent name.
        return any(map(_PRIVATE.fullmatch, parts)) or any(
            target.is_relative_to(self._real(name)) for name in (".env", ".callboard")
        )


def read_text(roots: Roots, path: str) -> str:
    target = roots.locate(path)
    try:
        if not target.is_file():
            raise ToolError(f"There is no file '{path}'.{roots.hint(path)}")
        if (size := target.stat().st_size) > MAX_FILE_BYTES:
            raise ToolError(f"'{path}' is {size:,} bytes, and this tool reads up to 16 MiB.")
        return target.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ToolError(f"'{path}' is not UTF-8 text, which is all that this tool reads.") from None
    except OSError as error:
        raise ToolError(f"'{path}' cannot be read: {error.strerror}.") from None


async def open_read_file(name: str, definition: Definition, _: AsyncExitStack) -> list[BoundTool]:
    spec = definition.tool_spec(name)
    names = spec.roots or []

    def read_file(path: str, context: Context) -> str:
        roots = Roots(definition.base, tuple(for_task(each, context.task_id) for each in names))
        return read_text(roots, for_task(path, context.task_id))

    scope = f"The path must start with {' or '.join(names)}."
    return [bind_function(name, read_file, f"{spec.description or 'Read a text file.'} {scope}")]
