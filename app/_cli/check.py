"""`check`."""

from collections.abc import Iterator
from typing import Annotated

from cyclopts import Parameter

from callboard import _teamfile
from callboard import _words as words
from callboard._cli import matrix, terminal
from callboard._cli.options import DEFAULTS, Shared
from callboard._teamfile.ignored import ignored_settings, unused_entries
from callboard._teamfile.problems import Finding, located
from callboard.actors.definition import Definition
from callboard.actors.models.address import address_of, bad_url, missing_key


def check(
    *,
    graph: Annotated[bool, Parameter(show_default=False)] = False,
    permissions: Annotated[bool, Parameter(show_default=False)] = False,
    shared: Shared = DEFAULTS,
) -> None:
    """Find the team's mistakes, with file and line. No model is called, and no server started.

    Parameters
    ----------
    graph
        Print the flows as a Mermaid chart.
    permissions
        Print which agent can use which tool, what each tool reaches, and who approves.
    """
    team = shared.load()
    definition, flows = team.definition, list(team.plans)
    agents = list(definition.spec.agents)
    unready = located(_unready_models(definition), definition.file, definition.lines)
    found = [*_teamfile.check(definition), *ignored_settings(definition)]
    warnings = [*found, *unused_entries(definition), *unready]
    for warning in warnings:
        terminal.say((str(warning), "yellow"))
    chart = {"graph": _teamfile.mermaid(definition)} if graph else {}
    rights = {"permissions": _teamfile.permissions(definition)} if permissions else {}
    if shared.json:
        summed_up = {"team": team.name, "agents": agents, "flows": flows, "warnings": warnings}
        terminal.out_json({**summed_up, **chart, **rights})
        return
    if permissions:
        matrix.show(rights["permissions"])
    if graph:
        terminal.out_exact(chart["graph"])
    else:
        counts = {"agent": agents, "flow": flows} | ({"warning": warnings} if warnings else {})
        summary = ", ".join(words.count(len(each), noun) for noun, each in counts.items())
        terminal.out(terminal.mark("completed"), f"Team {team.name} is sound: {summary}.")


def _unready_models(definition: Definition) -> Iterator[Finding]:
    """Only warnings: the machine that checks a team need not be one that runs it."""
    used, env = set(map(definition.model_of, definition.spec.agents)), definition.env
    for name, spec in definition.spec.models.items():
        if name in used and not spec.local:
            error = bad_url(name, address_of(spec, env)) or missing_key(name, spec, env)
            if error:
                yield Finding(("models", name), error.message, "warning")
