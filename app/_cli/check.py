"""`check`: validates the team, and prints its flows and permissions."""

from collections.abc import Iterable, Iterator

from callboard import _teamfile
from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.options import DEFAULTS, Flag, Shared
from callboard._teamfile.fields import unknown_fields
from callboard._teamfile.ignored import ignored_settings, unused_entries
from callboard._teamfile.problems import Finding, located_in
from callboard._teamfile.prompt_variables import variables_in_prompts
from callboard._teamfile.rights import AgentRights, Permissions, ToolRights
from callboard.actors.definition import Definition
from callboard.actors.models.address import address_of, bad_url, missing_key

_EFFECT_STYLES = {"read": "green", "idempotent": "yellow", "once": "red"}
_LEGEND = "yes: its own tool. ask: with approval. via: through a delegate. -: out of reach."


def check(
    *,
    graph: Flag = False,
    permissions: Flag = False,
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
    doubts = [
        *unknown_fields(definition),
        *variables_in_prompts(definition),
        *_unready_models(definition),
    ]
    found = [*_teamfile.check(definition), *ignored_settings(definition)]
    warnings = [
        *found,
        *unused_entries(definition),
        *located_in(definition, doubts),
    ]
    for warning in warnings:
        terminal.say((str(warning), "yellow"))
    chart = {"graph": _teamfile.mermaid(definition)} if graph else {}
    rights = {"permissions": _teamfile.permissions(definition)} if permissions else {}
    if shared.json:
        summed_up = {"team": team.name, "agents": agents, "flows": flows, "warnings": warnings}
        terminal.out_json({**summed_up, **chart, **rights})
        return
    if permissions:
        _show_permissions(rights["permissions"])
    if graph:
        terminal.out_exact(chart["graph"])
    else:
        counts = {"agent": agents, "flow": flows} | ({"warning": warnings} if warnings else {})
        summary = ", ".join(words.count(len(each), noun) for noun, each in counts.items())
        terminal.out(terminal.mark("completed"), f"Team {team.name} is sound: {summary}.")


def _unready_models(definition: Definition) -> Iterator[Finding]:
    """Warn of missing keys and bad URLs. They are not errors, since the team may run elsewhere."""
    used, env = set(map(definition.needed_model_of, definition.spec.agents)), definition.env
    for name, spec in definition.spec.models.items():
        if name in used and not spec.local:
            error = bad_url(name, address_of(spec, env)) or missing_key(name, spec, env)
            if error:
                yield Finding(("models", name), error.message, "warning")


def _show_permissions(rights: Permissions) -> None:
    if rights.tools:
        for agents in _column_groups(rights):
            _show_grid(rights, agents)
        terminal.out((_LEGEND, "dim"))
        terminal.out()
    for name, tool in rights.tools.items():
        terminal.out((name, "bold"), f" ({tool.kind})")
        _show_facts(_tool_facts(tool))
    for name, agent in rights.agents.items():
        if facts := list(_agent_facts(agent)):
            terminal.out((name, "bold"), " (agent)")
            _show_facts(facts)


def _column_groups(rights: Permissions) -> list[list[str]]:
    """Split the agents into groups of columns that each fit the terminal's width."""
    room = min(terminal.out_console().width, 160) - _first_width(rights) - len("idempotent  ")
    groups: list[list[str]] = [[]]
    for name in rights.agents:
        if groups[-1] and sum(map(_width, [*groups[-1], name])) > room:
            groups.append([])
        groups[-1].append(name)
    return groups


def _first_width(rights: Permissions) -> int:
    return max(map(len, ["tool", *rights.tools])) + 2


def _width(agent: str) -> int:
    return max(len(agent), 3) + 2


def _show_grid(rights: Permissions, agents: list[str]) -> None:
    widths = [_first_width(rights), len("idempotent  "), *map(_width, agents[:-1]), 0]

    def row(*cells: tuple[str, str]) -> None:
        padded = zip(cells, widths, strict=True)
        terminal.out(*((text.ljust(width), style) for (text, style), width in padded))

    row(*((title, "bold") for title in ("tool", "effect", *agents)))
    for name, tool in rights.tools.items():
        cells = (_cell(rights.agents[agent], name, tool) for agent in agents)
        row((name, ""), (tool.effect, _EFFECT_STYLES[tool.effect]), *cells)
    terminal.out()


def _cell(agent: AgentRights, name: str, tool: ToolRights) -> tuple[str, str]:
    if name in agent.tools:
        return ("ask", "yellow") if tool.approval else ("yes", "bold")
    return ("via", "cyan") if name in agent.through_delegates else ("-", "dim")


def _tool_facts(tool: ToolRights) -> Iterator[tuple[str, str]]:
    for key, values in tool.resources.items():
        yield (
            key,
            "every tool that it lists" if (key, values) == ("allow", ["*"]) else ", ".join(values),
        )
    if approval := tool.approval:
        when = f", when {approval.when}" if approval.when else ""
        yield "approval", ", then ".join(approval.by) + when
    elif tool.effect != "read":
        yield "approval", "none"


def _agent_facts(agent: AgentRights) -> Iterator[tuple[str, str]]:
    for key in ("delegates", "handoffs", "fallback", "approves"):
        if names := getattr(agent, key):
            yield key, ", ".join(names)
    for tool, way in agent.through_delegates.items():
        yield "reaches", f"{tool}, through {' > '.join(way)}"


def _show_facts(facts: Iterable[tuple[str, str]]) -> None:
    for key, value in facts:
        terminal.out((f"  {key:<12}", "dim"), words.name(value))
