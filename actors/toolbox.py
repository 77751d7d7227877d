"""The tools that one process has open."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial

from callboard.actors.definition import Definition
from callboard.actors.tools import python
from callboard.actors.tools.base import BoundTool, ToolSetup, ToolStatus
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.plan import UNDO_SUFFIX


class Toolbox:
    """Opens each of a team's tools once, when it is first needed."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._open: dict[str, list[BoundTool]] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._resources = AsyncExitStack()
        self._statuses: defaultdict[str, ToolStatus] = defaultdict(ToolStatus)
        self._watchers: defaultdict[str, list[Callable[[list[BoundTool]], None]]] = defaultdict(
            list
        )

    async def open(self, tool_name: str) -> list[BoundTool]:
        """What a model is offered for this entry of `tools`. A failure is not cached."""
        async with self._locks[tool_name]:
            if tool_name not in self._open:
                try:
                    self._open[tool_name] = await self._bind(tool_name)
                except CallboardError as error:
                    raise self._definition.blame(error, "tools", tool_name) from None
            return self._open[tool_name]

    def notes(self, tool_name: str, assignment: str = "") -> list[Failure]:
        """What this entry lacks for an assignment that starts now. It does no I/O."""
        return self._statuses[tool_name].notes

    def watch(
        self, tool_name: str, on_listing: Callable[[list[BoundTool]], None]
    ) -> list[BoundTool]:
        """Return an open entry's tools, and call back whenever an optional server lists others."""
        self._watchers[tool_name].append(on_listing)
        return self._open[tool_name]

    async def find(self, tool_name: str, name: str) -> BoundTool | None:
        """One of an optional server's tools. Another replica may have seen it come back first."""
        known = {tool.name for tool in await self.open(tool_name)}
        if name not in known and (reconnect := self._statuses[tool_name].reconnect):
            await reconnect()
        return next((tool for tool in self._open[tool_name] if tool.name == name), None)

    def _on_listing(self, tool_name: str, tools: list[BoundTool]) -> None:
        if tool_name in self._open:
            self._open[tool_name] = tools
            for watcher in self._watchers[tool_name]:
                watcher(tools)

    async def _bind(self, tool_name: str) -> list[BoundTool]:
        team = self._definition
        spec, kind = team.tool_spec(tool_name), team.kind_of(tool_name)
        if spec.python is not None and tool_name.endswith(UNDO_SUFFIX):
            return [python.bind_undo(tool_name, team.function(spec.python))]
        if spec.python is not None:
            return [python.bind_function(tool_name, team.function(spec.python), spec.description)]
        if kind is None or kind.open is None:
            raise CallboardError("unknown_tool", f"The tool '{tool_name}' has nothing to open.")
        effect = team.effect_of(tool_name)
        status = self._statuses[tool_name] = ToolStatus([], partial(self._on_listing, tool_name))
        return await kind.open(ToolSetup(tool_name, spec, effect, team, self._resources, status))

    async def close(self) -> None:
        self._open.clear()
        self._watchers.clear()
        await self._resources.aclose()
