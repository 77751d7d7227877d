"""`check`."""

from typing import Annotated

from cyclopts import Parameter

from callboard import _teamfile
from callboard._cli import terminal, words
from callboard._cli.options import DEFAULTS, Shared


def check(
    *,
    graph: Annotated[bool, Parameter(show_default=False)] = False,
    shared: Shared = DEFAULTS,
) -> None:
    """Find the team's mistakes, with file and line. No model is called.

    Parameters
    ----------
    graph
        Print the flows as a Mermaid chart.
    """
    team = shared.load()
    definition, flows = team._definition, list(team._plans)
    warnings, agents = _teamfile.check(definition), list(definition.spec.agents)
    for warning in warnings:
        terminal.say((str(warning), "yellow"))
    chart = {"graph": _teamfile.mermaid(definition)} if graph else {}
    if shared.json:
        terminal.out_json(
            {"team": team.name, "agents": agents, "flows": flows, "warnings": warnings, **chart}
        )
    elif graph:
        terminal.out_exact(chart["graph"])
    else:
        counts = {"agent": agents, "flow": flows} | ({"warning": warnings} if warnings else {})
        summary = ", ".join(words.count(len(each), noun) for noun, each in counts.items())
        terminal.out(words.mark("completed"), f"Team {team.name} is sound: {summary}.")
