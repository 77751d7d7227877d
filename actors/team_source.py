"""A team's declaration, with the folder, file and environment that it was loaded from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from callboard.contracts.errors import CallboardError
from callboard.contracts.sites import Site, deepest
from callboard.contracts.team import TeamSpec


@dataclass(frozen=True)
class TeamSource:
    """The part of a Definition that tools may read."""

    spec: TeamSpec = field(repr=False)
    base: Path
    """The folder that the team's paths are relative to."""
    env: Mapping[str, str] = field(repr=False)
    """The process's environment, with defaults from the `.env` beside the team file."""
    file: Path | None = None
    """None for a team written in Python."""
    lines: Mapping[tuple[object, ...], int] = field(default_factory=dict, repr=False)
    """The line of each value in the file, by the keys that lead to it."""
    expanded: frozenset[str] = field(default=frozenset(), repr=False)
    """The values of the variables that the file puts into a URL, `headers` or `env`."""
    variables: Mapping[tuple[object, ...], list[str]] = field(default_factory=dict, repr=False)
    """The names of the variables that each value in the file is filled in from."""
    sites: Mapping[tuple[object, ...], Site] = field(default_factory=dict, repr=False)
    """For a team written in Python, where each part was declared, by the keys that lead to it."""

    @property
    def home(self) -> Path:
        """The folder of the keys and the default stores."""
        home = self.env.get("CALLBOARD_HOME")
        return Path(home).absolute() if home else self.base / ".callboard"

    def blame(self, error: CallboardError, *keys: str) -> CallboardError:
        """The error, prefixed with the file and line of the entry that caused it."""
        if site := deepest(self.sites, keys):
            place, message = f"{site.path}:{site.line}: ", site.explain(error.message)
        elif line := self.lines.get(keys):
            place, message = f"{self.file}:{line}: ", error.message
        else:
            return error
        is_placed = error.message.startswith(place)
        return error if is_placed else CallboardError(error.code, place + message)
