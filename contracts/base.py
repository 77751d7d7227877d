"""What every stored type is built from."""

from typing import Any, Self, TypeAlias

import msgspec

Json: TypeAlias = Any
"""A value made only of null, booleans, numbers, text, lists and objects."""


class Frozen(msgspec.Struct, frozen=True, omit_defaults=True):
    """Never changed once made, and neither are the values inside it, so copies can share it."""

    def __deepcopy__(self, memo: object) -> Self:
        return self
