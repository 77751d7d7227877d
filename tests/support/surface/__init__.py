"""The public surface, collected from the code and by running it. A module for each subject."""

from support.surface.builtin_tools import builtin_tools
from support.surface.commands import command_line
from support.surface.fallbacks import fallback_constants, fallback_effects
from support.surface.gateway import routes
from support.surface.items import DEFAULT, OPTIONAL, REQUIRED, Item, NotCoveredError
from support.surface.json_output import json_output
from support.surface.names import names
from support.surface.python import python_names
from support.surface.schemas import file_keys
from support.surface.webhook import webhook_events

__all__ = ["DEFAULT", "OPTIONAL", "REQUIRED", "Item", "NotCoveredError", "surface"]

SUBJECTS = (
    python_names,
    file_keys,
    fallback_constants,
    fallback_effects,
    builtin_tools,
    command_line,
    json_output,
    routes,
    webhook_events,
    names,
)


def surface(*subjects) -> list[Item]:
    """Of the subjects given, or of all."""
    items = {item.name: item for collect in subjects or SUBJECTS for item in collect()}
    return sorted(items.values())
