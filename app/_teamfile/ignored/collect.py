"""Gathers the warnings about ignored settings, for a team that has no errors.

They are never errors, because a team that an earlier release accepted must still run.
"""

import logging
from collections.abc import Iterable

from callboard._teamfile.flow_checks import unused_keys
from callboard._teamfile.ignored import agents, models, team, tools
from callboard._teamfile.ignored.roles import Roles
from callboard._teamfile.problems import Finding, Problem, located_in
from callboard.actors.definition import Definition

log = logging.getLogger("callboard.team")


def ignored_settings(definition: Definition) -> list[Problem]:
    roles = Roles.of(definition)
    findings = [
        *models.ignored(definition, roles),
        *tools.ignored(definition),
        *agents.ignored(definition, roles),
        *unused_keys(definition.spec),
        *team.ignored(definition),
    ]
    return _warnings(definition, findings)


def log_ignored(definition: Definition) -> None:
    """Log the warnings. `warnings.warn` would stop a program that runs under `-W error`."""
    for problem in ignored_settings(definition):
        log.warning("%s", problem.text(labelled=False))


def unused_entries(definition: Definition) -> list[Problem]:
    """Find unused entries. Only `check` shows these: they are harmless, and may be for evals."""
    spec, used = definition.spec, Roles.of(definition).everyone
    listed = {tool for agent in spec.agents.values() for tool in agent.tools}
    named = set(map(definition.needed_model_of, spec.agents))
    unused = {
        "models": (spec.models.keys() - named, "No agent uses the model '{}'. Name it as `model`"),
        "tools": (spec.tools.keys() - listed, "No agent has the tool '{}'. List it in `tools`"),
        "agents": (spec.agents.keys() - used, "No flow reaches '{}', so only evals run it. Use it"),
    }
    findings = [
        Finding((section, name), f"{cause.format(name)}, or remove it.")
        for section, (names, cause) in unused.items()
        for name in sorted(names)
    ]
    return _warnings(definition, findings)


def _warnings(definition: Definition, findings: Iterable[Finding]) -> list[Problem]:
    warnings = [each._replace(severity="warning") for each in findings]
    return located_in(definition, warnings)
