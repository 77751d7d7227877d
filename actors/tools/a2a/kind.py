"""The tools of an agent with `a2a`, one for each operation."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from callboard.actors.context import Context
from callboard.actors.tools.base import BoundTool, ToolKind, ToolSetup
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.base import Json
from callboard.contracts.errors import missing_extra
from callboard.contracts.plan import ToolEffect
from callboard.contracts.remote import SOURCE_SUFFIX, Operation, tool_name

Run = Callable[[dict[str, Json], Context], Awaitable[object]]


class Terms(NamedTuple):
    effect: ToolEffect
    timeout_seconds: float
    description: str


TERMS: dict[Operation, Terms] = {
    "card": Terms("read", 30, "Reads the remote agent's card."),
    # A server may hold a message until its work is done, whatever it is asked.
    "send": Terms("once", 600, "Gives the remote agent its task."),
    "check": Terms("read", 30, "Asks how the remote task stands."),
    "reply": Terms("once", 600, "Answers the remote agent's question."),
    "cancel": Terms("idempotent", 30, "Cancels the remote task."),
}


def bound_tools(source: str, runs: Mapping[Operation, Run]) -> list[BoundTool]:
    agent, shape = source.removesuffix(SOURCE_SUFFIX), TypeShape(dict[str, Any])
    return [
        BoundTool(tool_name(agent, name), terms.description, shape, runs[name], name != "card")
        for name, terms in TERMS.items()
    ]


async def _open(setup: ToolSetup) -> list[BoundTool]:
    agent = setup.name.removesuffix(SOURCE_SUFFIX)
    try:
        from callboard.actors.tools.a2a.client import RemoteAgent
    except ImportError:
        raise missing_extra("a2a", f"The agent '{agent}'") from None
    remote = RemoteAgent(setup.team.spec.team, agent, setup.team.spec.agents[agent])
    setup.resources.push_async_callback(remote.close)
    return bound_tools(setup.name, {name: getattr(remote, name) for name in TERMS})


A2A = ToolKind("once", _open)
