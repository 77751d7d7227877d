"""Errors and warnings about a team, with their locations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from callboard.actors.team_source import TeamSource
from callboard.contracts.errors import CallboardError
from callboard.contracts.sites import Site, deepest
from callboard.contracts.steps import Where
from callboard.contracts.values import one_line

Severity = Literal["error", "warning"]
_MAX_LISTED = 50


class Finding(NamedTuple):
    """A problem located by its keys. `located` turns those into a line."""

    where: Where
    cause: str
    severity: Severity = "error"


@dataclass(frozen=True)
class Problem:
    file: str
    """The file's path or, for data that no file or program declared, the keys of the value."""
    line: int | None
    cause: str
    severity: Severity = "error"

    def __str__(self) -> str:
        return self.text(labelled=self.severity == "warning")

    def text(self, *, labelled: bool) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return one_line(f"{place}: {'warning: ' * labelled}{self.cause}")


def located(
    findings: Iterable[Finding],
    file: Path | None,
    lines: Mapping[Where, int],
    sites: Mapping[Where, Site] | None = None,
) -> list[Problem]:
    def problem(where: Where, cause: str, severity: Severity) -> Problem:
        if file:
            return Problem(str(file), deepest(lines, where) or 1, cause, severity)
        if site := deepest(sites or {}, where):
            return Problem(site.path, site.line, site.explain(cause), severity)
        return Problem(".".join(map(str, where)) or "team", None, cause, severity)

    problems = dict.fromkeys(problem(*each) for each in findings)
    return sorted(problems, key=lambda each: each.line or 0)


def located_in(team: TeamSource, findings: Iterable[Finding]) -> list[Problem]:
    return located(findings, team.file, team.lines, team.sites)


def refusal(*problems: Problem) -> CallboardError:
    listed = [str(each) for each in problems[:_MAX_LISTED]]
    if len(problems) > _MAX_LISTED:
        listed.append(f"... and {len(problems) - _MAX_LISTED} more.")
    return CallboardError("bad_team", "\n".join(listed))
