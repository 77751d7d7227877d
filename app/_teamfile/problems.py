"""What is wrong with a team, and where."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from callboard.contracts.errors import CallboardError
from callboard.contracts.steps import Where

Severity = Literal["error", "warning"]
_MAX_LISTED = 50


class Finding(NamedTuple):
    """A problem that has yet to be given its line."""

    where: Where
    cause: str
    severity: Severity = "error"


@dataclass(frozen=True)
class Problem:
    file: str
    """For a team written in Python, the keys that lead to the value."""
    line: int | None
    cause: str
    severity: Severity = "error"

    def __str__(self) -> str:
        return self.text(labelled=self.severity == "warning")

    def text(self, *, labelled: bool) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        text = f"{place}: {'warning: ' * labelled}{self.cause}"
        return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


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
    """Keys that the file leaves out, as a step's short form does, are passed over."""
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
