"""The tools that one process has open."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack

from callboard.actors.definition import Definition
from callboard.actors.tools import python
from callboard.actors.tools.base import BoundTool, ToolSetup
from callboard.contracts.errors import CallboardError


class Toolbox:
    """Opens each of a team's tools once, when it is first needed."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._open: dict[str, list[BoundTool]] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._resources = AsyncExitStack()

    async def open(self, tool_name: str) -> list[BoundTool]:
        """What a model is offered for this entry of `tools`. A failure is not cached."""
        async with self._locks[tool_name]:
            if tool_name not in self._open:
                try:
                    self._open[tool_name] = await self._bind(tool_name)
                except CallboardError as error:
                    raise self._definition.blame(error, "tools", tool_name) from None
            return self._open[tool_name]

    async def _bind(self, tool_name: str) -> list[BoundTool]:
        team = self._definition
        spec, kind = team.tool_spec(tool_name), team.kind_of(tool_name)
        if spec.python is not None:
            return [python.bind_function(tool_name, team.function(spec.python), spec.description)]
        if kind is None or kind.open is None:
            raise CallboardError("unknown_tool", f"The tool '{tool_name}' has nothing to open.")
        effect = team.effect_of(tool_name)
        return await kind.open(ToolSetup(tool_name, spec, effect, team, self._resources))

    async def close(self) -> None:
        self._open.clear()
        await self._resources.aclose()
