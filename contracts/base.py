"""The base class of every stored type."""

from typing import Any, ClassVar, Self, TypeAlias

import msgspec

Json: TypeAlias = Any
"""A value made only of null, booleans, numbers, text, lists and objects."""


class Frozen(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable value. Nor may the values inside it change, so copies can share it.

    Such a value cannot be part of a reference cycle, so the garbage collector does not track it.
    """

    __format_version__: ClassVar[int] = 1
    """The version that introduced this type: see `versions`."""

    def __deepcopy__(self, memo: object) -> Self:
        return self
