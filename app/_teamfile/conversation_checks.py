"""Checks an agent's `history`, `handoffs` and `guard`, and the team's `guard`."""

from collections.abc import Iterator

from callboard._teamfile.flow_checks import check_known
from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.actors.input_guard import input_guard
from callboard.actors.tools.python import bind_guard
from callboard.contracts.conversation import transfer_tool
from callboard.contracts.errors import CallboardError
from callboard.contracts.team import AgentSpec, HistorySpec

LONGEST_TOOL_NAME = 64


def check_input_guard(definition: Definition) -> Iterator[Finding]:
    try:
        input_guard(definition)
    except CallboardError as error:
        yield Finding(("guard", "input"), error.message)


def check_conversation(definition: Definition, name: str, agent: AgentSpec) -> Iterator[Finding]:
    where = ("agents", name)
    for n, other in enumerate(agent.handoffs):
        place, tool = (*where, "handoffs", n), transfer_tool(other)
        yield from check_known(place, "agent", other, definition.spec.agents)
        if other == name:
            yield Finding(place, f"'{name}' cannot hand off to itself. Remove it.")
        elif len(tool) > LONGEST_TOOL_NAME:
            yield Finding(place, f"'{tool}' is too long a name for a tool. Rename the agent.")
    if not agent.has_model_loop and isinstance(agent.history, HistorySpec):
        kind = "function" if agent.a2a is None else "remote"
        for key in ("tools", "summary"):
            if getattr(agent.history, key):
                cause = f"A {kind} agent gets only inputs and outputs. Remove `{key}`."
                yield Finding((*where, "history", key), cause)
    try:
        if agent.guard:
            bind_guard(definition.function(agent.guard.output))
    except CallboardError as error:
        yield Finding((*where, "guard"), error.message)
