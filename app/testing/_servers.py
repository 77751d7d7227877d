"""A team's MCP servers on a Stage. Each is scripted, or else really started."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.shapes import JsonShape
from callboard.contracts.base import Json

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

REAL_CALL_SECONDS = 60


class Servers:
    """A real one needs real time, so it has a loop of its own, and virtual time stands still."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        used = {tool for agent in definition.spec.agents.values() for tool in agent.tools}
        self.names = {name for name in used if definition.tool_spec(name).mcp is not None}
        self.scripted: dict[str, set[str]] = defaultdict(set)
        self._listed: dict[str, set[str]] = {}
        self._started = ExitStack()
        self._real: tuple[BlockingPortal, Toolbox] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Servers that are started in here are stopped at the end."""
        try:
            with self._started:
                yield
        finally:
            self._real = None

    def tool_names(self) -> set[str]:
        """Starts any server that is not scripted, to ask it."""
        with self.running():
            for name in self.names - self.scripted.keys() - self._listed.keys():
                self.tools_of(name)
        return set().union(*(self._listed | self.scripted).values())

    def tools_of(self, server: str) -> list[BoundTool]:
        if server in self.scripted:
            anything = JsonShape({"type": "object"})
            names = sorted(self.scripted[server])
            return [BoundTool(name, "", anything, _unscripted, untrusted=True) for name in names]
        portal, toolbox = self._real = self._real or self._start()
        tools = portal.call(toolbox.open, server)
        self._listed[server] = {tool.name for tool in tools}
        seconds = self._definition.tool_spec(server).timeout or REAL_CALL_SECONDS
        return [replace(tool, run=partial(_run, portal, tool, seconds)) for tool in tools]

    def _start(self) -> tuple["BlockingPortal", Toolbox]:
        from anyio.from_thread import start_blocking_portal

        portal = self._started.enter_context(start_blocking_portal())
        toolbox = Toolbox(self._definition)
        self._started.callback(portal.call, toolbox.close)
        return portal, toolbox


async def _run(
    portal: "BlockingPortal",
    tool: BoundTool,
    seconds: float,
    arguments: dict[str, Json],
    context: Context,
) -> object:
    return portal.call(lambda: asyncio.wait_for(tool.run(arguments, context), seconds))


async def _unscripted(arguments: dict[str, Json], context: Context) -> object:
    raise AssertionError("A scripted server offers only the tools that have a script.")
