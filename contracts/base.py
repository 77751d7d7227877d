"""What every stored type is built from."""

from typing import Any, ClassVar, Self, TypeAlias

import msgspec

Json: TypeAlias = Any
"""A value made only of null, booleans, numbers, text, lists and objects."""


class Frozen(msgspec.Struct, frozen=True, omit_defaults=True):
    """Never changed once made, and neither are the values inside it, so copies can share it."""

    format_version: ClassVar[int] = 1
    """The version that introduced this type: see `versions`."""

    def __deepcopy__(self, memo: object) -> Self:
        return self
