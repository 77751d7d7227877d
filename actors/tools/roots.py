"""The rule that keeps file tools inside their roots, and away from the team's own files."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from itertools import islice
from pathlib import Path

from callboard.actors.definition import Definition
from callboard.contracts.errors import ToolError

_MAX_PATH_CHARACTERS = 1024
_MAX_FILES_SEARCHED = 2000
_MAX_FILES_LISTED = 10
_PRIVATE = re.compile(r"\.callboard|\.env(\..*)?", re.IGNORECASE)
_BESIDE_STORE = re.compile(r"-(wal|shm|journal|lock|holders)$", re.IGNORECASE)
_IMPORTABLE = {".py", ".pyc", ".pyd", ".pyw", ".pth", ".so"}


@dataclass(frozen=True)
class Roots:
    """The files that one tool may touch for one task."""

    definition: Definition
    names: tuple[str, ...]

    def locate(self, path: str) -> Path:
        """Where the path really leads. Raises ToolError if the tool may not go there."""
        target = self.real(path)
        if self._is_private(target):
            raise ToolError(f"'{path}' is private to the team, and no tool may use it.")
        if not self.holds(target):
            raise ToolError(
                f"'{path}' is outside what this tool may use. "
                f"Give a path that starts with {' or '.join(self.names)}.{self.hint(path)}"
            )
        return target

    def locate_for_writing(self, path: str) -> Path:
        """Also refuses whatever would let a model rewrite its permissions or have code run."""
        target = self.locate(path)
        declaration = [self.real(each) for each in _declaration(self.definition)]
        if any(_within(target, each) for each in declaration) or ".git" in _folded(target).parts:
            raise ToolError(f"'{path}' is part of the team's own setup, and no tool may change it.")
        if target.suffix.lower() in _IMPORTABLE and self._holds_code(target, declaration):
            raise ToolError(
                f"'{path}' could be imported by the team's own code, so no tool may write it. "
                "Use a name that ends in .txt."
            )
        return target

    def real(self, path: str | Path) -> Path:
        if len(str(path)) > _MAX_PATH_CHARACTERS or "\0" in str(path):
            raise ToolError("That is not a file's path.")
        # realpath gives up at a loop of links and returns the rest unresolved. Then look again.
        once = os.path.realpath(self.definition.base / path)
        if os.path.realpath(once) != once or os.path.islink(once):
            raise ToolError(f"'{path}' leads through a loop of links.")
        return Path(once)

    @cached_property
    def folders(self) -> list[Path]:
        return [self.real(name) for name in self.names]

    def holds(self, target: Path) -> bool:
        return any(map(target.is_relative_to, self.folders))

    def allows(self, path: str | Path) -> bool:
        try:
            target = self.real(path)
        except ToolError:
            return False
        return self.holds(target) and not self._is_private(target)

    def hint(self, path: str) -> str:
        """The nearest file that the tool may use, or else a few of them."""
        files = sorted(filter(self.allows, islice(self._files(), _MAX_FILES_SEARCHED)))
        same_name = [each for each in files if Path(each).name == Path(path).name]
        if nearest := same_name or get_close_matches(path, files, n=1):
            return f" Did you mean '{nearest[0]}'?"
        return f" Files there include: {', '.join(files[:_MAX_FILES_LISTED])}." if files else ""

    def _files(self) -> Iterator[str]:
        for name, root in zip(self.names, self.folders, strict=True):
            for folder, folders, files in os.walk(root):
                folders[:] = sorted(each for each in folders if not each.startswith("."))
                inside = Path(name) / Path(folder).relative_to(root)
                yield from (str(inside / file) for file in files)

    @cached_property
    def _base(self) -> Path:
        return self.real(".")

    @cached_property
    def _secrets(self) -> list[Path]:
        """Any of these may be a link to somewhere with an innocent name."""
        places = [".env", ".callboard"]
        if home := self.definition.env.get("CALLBOARD_HOME"):
            places.append(os.path.abspath(home))
        return [self.real(each) for each in places]

    @cached_property
    def _stores(self) -> list[Path]:
        given, declared = self.definition.env.get("CALLBOARD_BUS"), self.definition.spec.bus
        return [self.real(each) for each in (given and os.path.abspath(given), declared) if each]

    def _is_private(self, target: Path) -> bool:
        return (
            any(map(_PRIVATE.fullmatch, Path(os.path.relpath(target, self._base)).parts))
            or any(_within(target, each) for each in self._secrets)
            or any(map(self._is_of_a_store, (target, target.parent)))
        )

    def _is_of_a_store(self, path: Path) -> bool:
        store = _BESIDE_STORE.sub("", str(path))
        # One given by --bus is known only by its lock. Opening it to look would release the
        # locks that SQLite holds on it in this process.
        return Path(store) in self._stores or all(map(os.path.isfile, (f"{store}-lock", store)))

    def _holds_code(self, target: Path, declaration: list[Path]) -> bool:
        """Whether the target's root has code in it. Even a new file there can shadow a module."""
        modules = [getattr(each, "__dict__", {}) for each in sys.modules.copy().values()]
        loaded = {os.path.dirname(file) for each in modules if (file := each.get("__file__"))}
        code = {self._base, *(each.parent for each in declaration), *map(self.real, loaded)}
        roots = filter(target.is_relative_to, self.folders)
        return any(folder.is_relative_to(root) for root in roots for folder in code)


def _declaration(definition: Definition) -> Iterator[str]:
    """The team file and the Python files that it names, whether or not they are loaded here."""
    if definition.file:
        yield definition.file.name
    refs: list[object] = [tool.python for tool in definition.spec.tools.values()]
    for agent in definition.spec.agents.values():
        refs += [agent.python, agent.accepts, agent.output]
    for source in (ref.rpartition(":")[0] for ref in refs if isinstance(ref, str)):
        if source.endswith(".py"):
            yield source
        elif module := source.replace(".", "/"):
            yield from (f"{module}.py", f"{module}/__init__.py")


def _within(target: Path, place: Path) -> bool:
    return _folded(target).is_relative_to(_folded(place))


def _folded(path: Path) -> Path:
    # On some file systems, TEAM.YAML is team.yaml.
    return Path(str(path).casefold())
