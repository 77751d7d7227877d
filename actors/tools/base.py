"""The interfaces of tools: a ToolKind declares settings, and opens as BoundTools for an agent."""

import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from importlib import import_module
from typing import Protocol, TypeAlias

from callboard.actors.context import Context
from callboard.actors.team_source import TeamSource
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, Failure, missing_extra
from callboard.contracts.messages import Forget
from callboard.contracts.plan import ToolEffect
from callboard.contracts.team import ToolSpec


class Shape(Protocol):
    """A schema that can check a value."""

    @property
    def schema(self) -> dict[str, Json]: ...

    @property
    def runs_users_code(self) -> bool:
        """Whether checking runs a user's validators, and so must happen in an effect."""

    def check(self, value: Json) -> Json:
        """The value as JSON, with defaults filled in. Raises ValueError with what is wrong."""


@dataclass(frozen=True)
class BoundTool:
    name: str
    description: str
    parameters: Shape
    run: Callable[[dict[str, Json], Context], Awaitable[object]]
    """Takes arguments that have passed `parameters`. Never blocks the event loop."""
    untrusted: bool = False
    """Its results come from outside the team, and prompts mark them as untrusted."""


UNAVAILABLE = "mcp_unavailable"
LEFT_OUT = "tool_left_out"


def note_on(source: str, code: str, message: str) -> Failure:
    """A note for `degraded` about an entry of `tools`: all of it is down, or a tool is left out."""
    return Failure(code, f"{source}: {message}")


def is_note_on(source: str, note: Failure) -> bool:
    return note.code in (UNAVAILABLE, LEFT_OUT) and note.message.startswith(f"{source}: ")


@dataclass
class ToolStatus:
    """What an open entry of `tools` lacks at present. The entry writes it, and agents read it."""

    notes: list[Failure] = field(default_factory=list)
    on_listing: Callable[[list[BoundTool]], None] = lambda tools: None
    """The entry calls this when its tools have changed."""
    reconnect: Callable[[], Awaitable[object]] | None = None
    """Asks an optional server for its tools now. Raises ToolError if it is down."""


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
    status: ToolStatus = field(default_factory=ToolStatus)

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
    keeps: Callable[[ToolSpec, Forget], bool] = lambda spec, whose: False
    """Whether a tool with these settings may keep data of these tasks or this tenant."""
    forget: Callable[[ToolSetup, Forget], None] = lambda setup, whose: None
    """Deletes that data. It blocks, and may be repeated."""

    @property
    def keys(self) -> tuple[str, ...]:
        return *self.required, *self.optional
