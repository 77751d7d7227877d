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

from callboard.actors.team_source import TeamSource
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

    team: TeamSource
    names: tuple[str, ...]

    def locate(self, path: str) -> Path:
        """Resolve the path and its links. Raises ToolError if the tool may not use it."""
        target = self.real(path)
        if self._is_private(target):
            raise ToolError(f"'{path}' is private to the team, and no tool may use it.")
        if not self.contains(target):
            raise ToolError(
                f"'{path}' is outside what this tool may use. "
                f"Give a path that starts with {' or '.join(self.names)}.{self.hint(path)}"
            )
        return target

    def locate_for_writing(self, path: str) -> Path:
        """Like `locate`, but also refuse a file that could change permissions or run as code."""
        target = self.locate(path)
        declaration = [self.real(each) for each in _declared_files(self.team)]
        if any(_within(target, each) for each in declaration) or ".git" in _folded(target).parts:
            raise ToolError(f"'{path}' is part of the team's own setup, and no tool may change it.")
        if target.suffix.lower() in _IMPORTABLE and self._root_has_code(target, declaration):
            raise ToolError(
                f"'{path}' could be imported by the team's own code, so no tool may write it. "
                "Use a name that ends in .txt."
            )
        return target

    def has_team_files(self, place: Path) -> bool:
        """Whether it is or holds part of the team's setup, as when a task's id is `tools`."""
        place, specs = self.real(place), self.team.spec.tools.values()
        shared = [root for spec in specs for root in spec.roots or () if "{{" not in root]
        declared = [*_declared_files(self.team), *shared, *filter(None, (s.notes for s in specs))]
        own = [self._base, *self._secrets, *self._stores, *map(self.real, declared)]
        return (
            self._is_private(place)
            or (place / ".git").exists()
            or any(_within(each, place) for each in own)
            or Roots(self.team, (str(place),)).has_code
        )

    @property
    def has_code(self) -> bool:
        return any(self._root_has_code(folder, []) for folder in self.folders)

    def real(self, path: str | Path) -> Path:
        if len(str(path)) > _MAX_PATH_CHARACTERS or "\0" in str(path):
            raise ToolError("That is not a file's path.")
        # At a loop of links, realpath returns the rest unresolved. A second pass detects that.
        once = os.path.realpath(self.team.base / path)
        if os.path.realpath(once) != once or os.path.islink(once):
            raise ToolError(f"'{path}' leads through a loop of links.")
        return Path(once)

    @cached_property
    def folders(self) -> list[Path]:
        return [self.real(name) for name in self.names]

    def contains(self, target: Path) -> bool:
        return any(map(target.is_relative_to, self.folders))

    def allows(self, path: str | Path) -> bool:
        try:
            target = self.real(path)
        except ToolError:
            return False
        return self.contains(target) and not self._is_private(target)

    def hint(self, path: str) -> str:
        """A suggestion: the most similar file that the tool may use, or else a few such files."""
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
        """The real paths of `.env` and the key folders, since each may be a link."""
        places = [".env", ".callboard"]
        if home := self.team.env.get("CALLBOARD_HOME"):
            places.append(os.path.abspath(home))
        return [self.real(each) for each in places]

    @cached_property
    def _stores(self) -> list[Path]:
        given, declared = self.team.env.get("CALLBOARD_BUS"), self.team.spec.bus
        return [self.real(each) for each in (given and os.path.abspath(given), declared) if each]

    def _is_private(self, target: Path) -> bool:
        return (
            any(map(_PRIVATE.fullmatch, Path(os.path.relpath(target, self._base)).parts))
            or any(_within(target, each) for each in self._secrets)
            or any(map(self._belongs_to_store, (target, target.parent)))
        )

    def _belongs_to_store(self, path: Path) -> bool:
        store = _BESIDE_STORE.sub("", str(path))
        # A store given by --bus is recognised by its lock file. Opening and closing the store
        # itself would release the locks that SQLite holds on it in this process.
        return Path(store) in self._stores or all(map(os.path.isfile, (f"{store}-lock", store)))

    def _root_has_code(self, target: Path, declaration: list[Path]) -> bool:
        """Whether the target's root contains code, where even a new file can shadow a module."""
        modules = [getattr(each, "__dict__", {}) for each in sys.modules.copy().values()]
        loaded = {os.path.dirname(file) for each in modules if (file := each.get("__file__"))}
        code = {self._base, *(each.parent for each in declaration), *map(self.real, loaded)}
        roots = filter(target.is_relative_to, self.folders)
        return any(folder.is_relative_to(root) for root in roots for folder in code)


def _declared_files(team: TeamSource) -> Iterator[str]:
    """The team file and the Python files that it names, whether or not they are loaded here."""
    if team.file:
        yield team.file.name
    refs: list[object] = [
        ref for tool in team.spec.tools.values() for ref in (tool.python, tool.undo)
    ]
    for agent in team.spec.agents.values():
        refs += [agent.python, agent.accepts, agent.output]
    refs += [exposed.accepts for exposed in team.spec.expose.values()]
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
