"""Errors and warnings about a team, with their locations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from callboard.contracts.errors import CallboardError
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
    """The file's path or, for a team written in Python, the keys that lead to the value."""
    line: int | None
    cause: str
    severity: Severity = "error"

    def __str__(self) -> str:
        return self.text(labelled=self.severity == "warning")

    def text(self, *, labelled: bool) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return one_line(f"{place}: {'warning: ' * labelled}{self.cause}")


def located(
    findings: Iterable[Finding], file: Path | None, lines: Mapping[Where, int]
) -> list[Problem]:
    problems = [
        Problem(str(file), _line(where, lines), cause, severity)
        if file
        else Problem(".".join(map(str, where)) or "team", None, cause, severity)
        for where, cause, severity in findings
    ]
    return sorted(dict.fromkeys(problems), key=lambda problem: problem.line or 0)


def _line(where: Where, lines: Mapping[Where, int]) -> int:
    """Return the line of the deepest key that the file has. A step's short form omits some."""
    reached: Where = ()
    for key in where:
        if (*reached, key) in lines:
            reached = (*reached, key)
    return lines.get(reached, 1)


def refusal(*problems: Problem) -> CallboardError:
    listed = [str(each) for each in problems[:_MAX_LISTED]]
    if len(problems) > _MAX_LISTED:
        listed.append(f"... and {len(problems) - _MAX_LISTED} more.")
    return CallboardError("bad_team", "\n".join(listed))
