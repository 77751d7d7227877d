"""What the agent needs of a tool or a schema, wherever it comes from."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from callboard.actors.context import Context
from callboard.contracts.base import Json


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


def offered_name(name: str) -> str:
    """An MCP tool's name as a model sees it. Providers allow fewer characters than MCP does."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"
