"""Where in a program a part of a team was declared, and messages about it in Python's words.

Each message about a team is written once, for the team file. `in_python` rewrites the YAML that it
quotes, such as `approval: human`, and the few phrases that hold only for a file.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")
PHRASES = {
    "Unknown key '": "Unknown keyword '",
    "file.py:name or module:name": "a function",
    "file.py:Name, a JSON Schema": "a type, a JSON Schema",
    "file.py:Name or a JSON Schema": "a type or a JSON Schema",
    "Write file.py:Name, or `report`": 'Give the type itself, or "report"',
    "Write 30s, 2m, 3d or": 'Write "30s", "2m", "3d" or',
    "true, false or null": "True, False or None",
    "a list: [a, b]": 'a list: ["a", "b"]',
    ". If it is text, put it in quotes": "",
    "Declare it under `tools`": "Give it as Tool(name, ...)",
    "The provider's name for it goes there, as `name`": "For a provider's, write Model(name)",
    "agent's name, a list, or has one of the keys": "Agent, its name, a list, or one of `steps`:",
    "beside the team file": "in the working directory",
    "relative to the team file": "relative to the working directory",
}
_CONSTANTS = {"true": "True", "false": "False", "null": "None", "...": "..."}
# A quoted expression or name is the user's own text, and stays as it is.
_QUOTED = r"In `.*?`: |(?<!\w)'[^']*'|`([^`]*)`"
_SCALAR = r""""[^"]*"|[^\s{}\[\],:](?:[^\s{}\[\],:]|:(?!\s))*"""


class Site(NamedTuple):
    file: str
    line: int
    call: str = ""
    """What is declared there, such as Agent("clerk")."""

    @property
    def path(self) -> str:
        """The file, from the working directory if it is under that."""
        with suppress(ValueError, OSError):
            return str(Path(self.file).relative_to(Path.cwd()))
        return self.file

    def explain(self, message: str) -> str:
        return f"{self.call}: {in_python(message)}"

    def blame(self, message: str) -> str:
        return f"{self.path}:{self.line}: {self.explain(message)}"


def deepest(places: Mapping[tuple[object, ...], T], where: tuple[object, ...]) -> T | None:
    """Return the place of the deepest key that has one. A step's short form omits some."""
    reached: tuple[object, ...] = ()
    for key in where:
        if (*reached, key) in places:
            reached = (*reached, key)
    return places.get(reached)


def in_python(message: str) -> str:
    for for_a_file, for_python in PHRASES.items():
        message = message.replace(for_a_file, for_python)
    return re.sub(_QUOTED, lambda m: f"`{_as_python(m[1])}`" if m[1] else m[0], message)


def _as_python(yaml: str) -> str:
    if yaml in ("as", "else"):
        return f"{yaml}_"
    if step := re.fullmatch(r"\{flow: (\w+)\}", yaml):
        return f'steps.flow("{step[1]}")'
    if setting := re.fullmatch(r"([a-z_]+): (.+)", yaml):
        return f"{_as_python(setting[1])}={re.sub(_SCALAR, _literal, setting[2])}"
    return re.sub(_SCALAR, _literal, yaml) if re.match(r"\[?\{[a-z_]+: ", yaml) else yaml


def _literal(scalar: re.Match[str]) -> str:
    word = scalar[0]
    is_literal = re.fullmatch(r'".*"|-?\d+(\.\d+)?', word)
    return word if is_literal else _CONSTANTS.get(word, f'"{word}"')
