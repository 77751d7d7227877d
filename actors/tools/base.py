"""What the agent needs of a tool or a schema, wherever it comes from."""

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
        """If so, it is a TypeShape, and may be used only in an effect."""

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
    """Its results are outsiders' text, to be marked as such in prompts."""
