"""One line of the snapshot: a name, and what is promised of it."""

from typing import NamedTuple

REQUIRED, OPTIONAL = "required", "optional"
DEFAULT = "default "
"""Starts the trait that gives a default."""


class Item(NamedTuple):
    name: str
    traits: tuple[str, ...] = ()
    of: str = ""
    """For something that a user gives: the item that it is given to."""


class NotCoveredError(AssertionError):
    """The code has something public that the runs which collect the surface did not reach."""


def given_item(name: str, of: str, required: bool, *traits: str) -> Item:
    return Item(name, (REQUIRED if required else OPTIONAL, *traits), of)


def default_trait(written: str) -> str:
    # In the snapshot, a comma and a space part one trait from the next.
    return DEFAULT + written.replace(", ", ",")
