"""The options that every command takes, as its last parameter: `shared: Shared = DEFAULTS`."""

import re
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
from cyclopts import Group, Parameter

from callboard._cli import terminal
from callboard.contracts.encodings import encoding_fault
from callboard.contracts.errors import CallboardError
from callboard.contracts.large import check_parsed_size, share
from callboard.contracts.values import well_formed_json

if TYPE_CHECKING:
    from callboard._hosting.deployment import Deployment
    from callboard._tasks.service import TaskService

T = TypeVar("T")
Flag = Annotated[bool, Parameter(show_default=False)]
DEFAULT_TEAM = "team.yaml"


@Parameter(name="*", group=Group("Shared options", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class Shared:
    team: Annotated[str, Parameter(alias="-f")] = DEFAULT_TEAM
    """The team file, or app.py:team for a team written in Python."""
    bus: str | None = None
    """A nats:// or tls:// URL, or a SQLite file. Else CALLBOARD_BUS, else the team's own."""
    json: Flag = False
    """Print JSON alone on stdout."""

    @property
    def in_python(self) -> bool:
        named = re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", self.team)
        return bool(named) and not Path(self.team).is_file()

    def load(self) -> "Deployment":
        from callboard._api.declare import Agent
        from callboard._api.team import Team, deployment_of

        if self.team.endswith(".py"):
            raise CallboardError("usage", f"Name the variable too, as in --team {self.team}:team.")
        team = _imported(self.team) if self.in_python else Team.load(self.team)
        if not isinstance(team, Team | Agent):
            kind = type(team).__name__
            raise CallboardError(
                "bad_reference", f"{self.team} is a {kind}. Name a Team or an Agent."
            )
        return deployment_of(team).on(self.bus)

    def call(
        self, work: "Callable[[TaskService], Awaitable[T]]", advice: Callable[[], str] = str
    ) -> T:
        """Load the team, connect to it, and return what `work` returns. A signal cancels it."""
        from callboard._cli.stopping import run_until_stopped
        from callboard._tasks.service import TaskService

        async def connected(deployment: "Deployment") -> T:
            async with TaskService.over(deployment) as tasks:
                return await work(tasks)

        return run_until_stopped(connected(self.load()), advice)

    def emit(self, data: object, *line: terminal.Part) -> None:
        """Print the data if --json was given, and otherwise the line."""
        if self.json:
            terminal.out_json(data)
        else:
            terminal.out(*line)

    def command(self, name: str, *words: str) -> str:
        """Return a shell command for the same team and bus. The first word may be any id."""
        options = [] if self.team == DEFAULT_TEAM else ["-f", self.team]
        if self.bus:
            options += ["--bus", re.sub(r"(^|(?<=,))(\w+://)[^/]*@", r"\2***@", self.bus)]
        if words and words[0].startswith("-"):
            words = (f"--id={words[0]}", *words[1:])
        return " ".join(map(_quoted, ["callboard", name, *words, *options]))


DEFAULTS = Shared()


def _imported(reference: str) -> object:
    from callboard.actors.tools.imports import resolve

    try:
        return resolve(reference, Path.cwd())
    except CallboardError as error:
        # A Team is checked as its module is imported, and its mistakes name their own lines.
        if isinstance(mistakes := error.__cause__, CallboardError) and mistakes.code == "bad_team":
            raise mistakes from None
        raise


def parse_json(text: str, what: str) -> Any:
    if not text.strip():
        raise CallboardError("not_json", f"{what} is empty. Give it a JSON value.")
    try:
        check_parsed_size(data := text.encode(), what)
        return share(msgspec.json.decode(well_formed_json(data)))
    except RecursionError:
        raise CallboardError("too_deep", f"{what} is nested too deeply. Flatten it.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        unquoted = "invalid character" in cause or "keys must be strings" in cause
        cure = 'In JSON, text takes "double quotes".' if unquoted else "Correct it."
        raise CallboardError("not_json", f"{what} is not JSON: {cause}. {cure}") from None


def checked_encoding(name: str | None) -> str | None:
    if name is not None and (fault := encoding_fault(name)):
        raise CallboardError("usage", f"--encoding: {fault}")
    return name


def seconds_in(option: str, text: str) -> float:
    """Parse the duration given for an option."""
    from callboard.contracts.durations import seconds_of

    try:
        return seconds_of(text)
    except ValueError as error:
        raise CallboardError("usage", f"{option}: {error}.") from None


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    plain = (b for b in word.encode(errors="surrogateescape"))
    spelt = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in plain)
    return f"$'{''.join(spelt)}'"
