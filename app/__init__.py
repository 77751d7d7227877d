"""Teams of LLM agents as isolated, event-sourced actors on a message bus."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from callboard._api.client import Client, Task
    from callboard._api.declare import Agent, Budget, Join, Model, Tool
    from callboard._api.decorator import tool
    from callboard._api.team import Team
    from callboard._tasks.events import Event
    from callboard.actors.context import Context
    from callboard.contracts.errors import CallboardError, Failure, ToolError
    from callboard.contracts.files import File
    from callboard.contracts.models import Citation
    from callboard.contracts.status import Action, Question, Result, TaskError
    from callboard.contracts.usage import Usage

__all__ = [
    "Action",
    "Agent",
    "Budget",
    "CallboardError",
    "Citation",
    "Client",
    "Context",
    "Event",
    "Failure",
    "File",
    "Join",
    "Model",
    "Question",
    "Result",
    "Task",
    "TaskError",
    "Team",
    "Tool",
    "ToolError",
    "Usage",
    "tool",
]

# Imported on first use, so that `callboard --help` does not pay for the runtime.
_MODULES = {
    "_api.client": ["Client", "Task"],
    "_api.declare": ["Agent", "Budget", "Join", "Model", "Tool"],
    "_api.decorator": ["tool"],
    "_tasks.events": ["Event"],
    "_api.team": ["Team"],
    "actors.context": ["Context"],
    "contracts.errors": ["CallboardError", "Failure", "ToolError"],
    "contracts.files": ["File"],
    "contracts.models": ["Citation"],
    "contracts.status": ["Action", "Question", "Result", "TaskError"],
    "contracts.usage": ["Usage"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module 'callboard' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
