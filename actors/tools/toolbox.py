"""The table of built-in tools, and the tools that one process has open."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, TypeAlias

from callboard.actors.tools.base import BoundTool
from callboard.contracts.errors import CallboardError, missing_extra
from callboard.contracts.plan import ToolEffect

if TYPE_CHECKING:
    from callboard.actors.definition import Definition

Factory: TypeAlias = Callable[[str, "Definition", AsyncExitStack], Awaitable[list[BoundTool]]]
"""Takes the tool's name in the team. Whatever must be closed later goes on the stack."""


@dataclass(frozen=True)
class Builtin:
    effect: ToolEffect
    factory: Factory | None = None
    """None where the agent itself does the work."""
    keys: tuple[str, ...] = ()
    """The settings that it takes, beyond those of every tool."""
    required: tuple[str, ...] = ()


def _lazy(module: str, function: str) -> Factory:
    return lambda *given: getattr(import_module(f"{__package__}.{module}"), function)(*given)


_MEMORY = ("collection", "url", "notes", "embeddings")
BUILTINS: dict[str, Builtin] = {
    "read_file": Builtin("read", _lazy("files", "open_read_file"), ("roots",), ("roots",)),
    "list_files": Builtin("read", _lazy("files", "open_list_files"), ("roots",), ("roots",)),
    "write_file": Builtin("idempotent", _lazy("files", "open_write_file"), ("roots",), ("roots",)),
    "http_get": Builtin(
        "read", _lazy("web.fetch", "open_http_get"), ("hosts", "max_bytes"), ("hosts",)
    ),
    "web_search": Builtin(
        "read",
        _lazy("web.search", "open_web_search"),
        ("provider", "url", "api_key_env", "max_results"),
        ("provider",),
    ),
    "sql_query": Builtin(
        "read", _lazy("sql.tool", "open_sql_query"), ("url", "max_rows"), ("url",)
    ),
    "run_python": Builtin("read", _lazy("sandbox.tool", "open_run_python"), ("max_memory_mb",)),
    "recall": Builtin(
        "read", _lazy("memory.tools", "open_recall"), (*_MEMORY, "max_results"), ("collection",)
    ),
    "remember": Builtin(
        "idempotent", _lazy("memory.tools", "open_remember"), _MEMORY, ("collection",)
    ),
    "read_ref": Builtin("read"),
    "ask_human": Builtin("read"),
}


def builtin_of(definition: "Definition", tool_name: str) -> str | None:
    """Which built-in the tool is, whatever the team calls it."""
    return definition.tool_spec(tool_name).builtin


class Toolbox:
    """Opens each of a team's tools when it is first needed, and only once."""

    def __init__(self, definition: "Definition") -> None:
        self._definition = definition
        self._open: dict[str, list[BoundTool]] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._resources = AsyncExitStack()

    async def open(self, tool_name: str) -> list[BoundTool]:
        """What a model is offered for this entry of `tools`. A failure is tried afresh."""
        async with self._locks[tool_name]:
            if tool_name not in self._open:
                self._open[tool_name] = await self._bind(tool_name)
            return self._open[tool_name]

    async def _bind(self, tool_name: str) -> list[BoundTool]:
        spec = self._definition.tool_spec(tool_name)
        if spec.python is not None:
            from callboard.actors.tools.python import bind_function

            function = self._definition.function(spec.python)
            return [bind_function(tool_name, function, spec.description)]
        if spec.mcp is not None:
            return await self._bind_server(tool_name)
        builtin = BUILTINS.get(spec.builtin or "")
        if builtin is None or builtin.factory is None:
            raise CallboardError("unknown_tool", f"The tool '{tool_name}' has nothing to open.")
        return await builtin.factory(tool_name, self._definition, self._resources)

    async def _bind_server(self, tool_name: str) -> list[BoundTool]:
        try:
            from callboard.actors.tools.mcp_tools import open_server
        except ImportError:
            raise missing_extra("mcp", f"The tool '{tool_name}'") from None
        return await open_server(tool_name, self._definition, self._resources)

    async def close(self) -> None:
        self._open.clear()
        await self._resources.aclose()
