"""Builds a validated Definition from a team file, or from data made in Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from callboard._teamfile.checks import check
from callboard._teamfile.document import read_env, read_yaml
from callboard._teamfile.ignored import log_ignored
from callboard._teamfile.problems import Problem, located, refusal
from callboard._teamfile.prompt_files import with_prompt_files
from callboard._teamfile.validation import validated
from callboard.actors.definition import Definition
from callboard.contracts.sites import Site
from callboard.contracts.steps import Where

_MAY_HOLD_SECRETS = frozenset({"url", "base_url", "bus", "mcp", "headers", "env"})


class TeamData(dict[str, Any]):
    """The data of a team written in Python, with the line that declared each part."""

    def __init__(self, data: Mapping[str, Any], sites: Mapping[Where, Site]) -> None:
        super().__init__(data)
        self.sites = sites


def load(path: str | os.PathLike[str]) -> Definition:
    """Load a team file. Raises one `bad_team` that lists the errors, each with its line."""
    file = Path(path)
    if not os.path.exists(file):
        cause = "There is no such file. Name one with -f, or run `callboard init`."
        raise refusal(Problem(str(file), None, cause))
    base = file.parent.resolve()
    env = read_env(base)
    data, lines, variables = read_yaml(file, env)
    if data is None:
        raise refusal(Problem(str(file), 1, "This file is empty. It needs `team` and `agents`."))
    expanded = frozenset(
        env.get(name, "")
        for where, names in variables.items()
        if _may_hold_secrets(where)
        for name in names
    )
    return _checked(data, base, env, file, lines, expanded, variables)


def _may_hold_secrets(where: Where) -> bool:
    if where[:1] == ("agents",):
        return where[2:3] in (("a2a",), ("headers",))
    return where[:1] != ("flows",) and not _MAY_HOLD_SECRETS.isdisjoint(where)


def define(data: dict[str, Any], base: Path) -> Definition:
    """Validate a team written in Python. Its text is literal: `${}` is not expanded."""
    return _checked(data, base.resolve(), read_env(base), None, {})


def _checked(
    data: Any,
    base: Path,
    env: Mapping[str, str],
    file: Path | None,
    lines: Mapping[Where, int],
    expanded: frozenset[str] = frozenset(),
    variables: Mapping[Where, list[str]] | None = None,
) -> Definition:
    sites = data.sites if isinstance(data, TeamData) else {}
    spec = validated(data, in_python=bool(sites))
    spec = spec if isinstance(spec, list) else with_prompt_files(spec, base)
    if isinstance(spec, list):
        raise refusal(*located(spec, file, lines, sites))
    definition = Definition(spec, base, env, file, lines, expanded, variables or {}, sites)
    if errors := [each for each in check(definition) if each.severity == "error"]:
        raise refusal(*errors)
    log_ignored(definition)
    return definition
