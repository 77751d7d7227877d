"""How a built-in tool, or an MCP server, declares its settings and is opened."""

import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from importlib import import_module
from typing import TypeAlias

from callboard.actors.team_source import TeamSource
from callboard.actors.tools.base import BoundTool
from callboard.contracts.errors import CallboardError, missing_extra
from callboard.contracts.plan import ToolEffect
from callboard.contracts.team import ToolSpec

HTTP_URL = re.compile(r"(?i)https?://[^\s/?#]+\S*")
Issues: TypeAlias = Iterable[tuple[tuple[str | int, ...], str]]
"""For each problem, the keys that lead to it within the tool's entry, and the message."""


@dataclass(frozen=True)
class ToolSetup:
    """What is needed to open one entry of a team's `tools`."""

    name: str
    spec: ToolSpec
    effect: ToolEffect
    team: TeamSource
    resources: AsyncExitStack
    """Closed with the toolbox."""

    def require(self, extra: str, *modules: str) -> None:
        """Import these modules of an extra, or raise the error that says to install it. Blocks."""
        try:
            for module in modules:
                import_module(module)
        except ImportError:
            raise missing_extra(extra, f"The tool '{self.name}'") from None

    def error(self, problem: str) -> CallboardError:
        return CallboardError("bad_tool", f"The tool '{self.name}' {problem}")

    def time_limit_seconds(self, default: float) -> float:
        """A limit just short of `timeout`, when the agent cancels a call and counts an outage.

        A tool that stops first can say what was slow, and whether that is an outage.
        """
        timeout = self.spec.timeout
        return timeout - min(timeout / 5, 1.0) if timeout else default


@dataclass(frozen=True)
class ToolKind:
    """Every process imports the declarations, so `open` must import any heavy library itself."""

    effect: ToolEffect
    """Applies unless the team sets one."""
    open: Callable[[ToolSetup], Awaitable[list[BoundTool]]] | None = None
    """None if the agent handles the calls itself."""
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    """With `required`, the keys that it takes beyond those that every tool takes."""
    check: Callable[[ToolSpec], Issues] = lambda spec: ()
    """Errors in the settings. It starts nothing and connects to nothing."""
    ignored: Callable[[ToolSpec], Issues] = lambda spec: ()
    """Warnings about valid settings that have no effect."""

    @property
    def keys(self) -> tuple[str, ...]:
        return *self.required, *self.optional
