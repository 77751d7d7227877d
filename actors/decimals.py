"""Lets expressions calculate with fields that are declared as Decimal, which JSON holds as text."""

import math
import operator
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any

from callboard.contracts.base import Json
from callboard.contracts.values import digest

_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d{1,3})?")


def _number(value: object) -> Decimal | None:
    is_number = isinstance(value, int | float) or (
        isinstance(value, str) and _NUMBER.fullmatch(value)
    )
    return Decimal(str(value)) if is_number and not isinstance(value, bool) else None


def _numeric(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: str, other: object) -> object:
        number = _number(other)
        pair = (str(self), other) if number is None else (Decimal(self), number)
        result = operation(*(reversed(pair) if reflected else pair))
        return Computed(f"{result:f}") if isinstance(result, Decimal) else result

    return method


class DecimalText(str):
    """Text that adds and compares as the number that it spells, exactly."""

    __add__, __radd__ = _numeric(operator.add), _numeric(operator.add, reflected=True)
    __sub__, __rsub__ = _numeric(operator.sub), _numeric(operator.sub, reflected=True)
    __mul__, __rmul__ = _numeric(operator.mul), _numeric(operator.mul, reflected=True)
    __truediv__ = _numeric(operator.truediv)
    __rtruediv__ = _numeric(operator.truediv, reflected=True)
    __floordiv__, __mod__ = _numeric(operator.floordiv), _numeric(operator.mod)
    __pow__ = _numeric(operator.pow)
    __lt__, __le__ = _numeric(operator.lt), _numeric(operator.le)
    __gt__, __ge__ = _numeric(operator.gt), _numeric(operator.ge)
    __eq__, __ne__ = _numeric(operator.eq), _numeric(operator.ne)
    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        return bool(Decimal(self))

    def __float__(self) -> float:
        return float(Decimal(self))

    def __floor__(self) -> int:
        return math.floor(Decimal(self))

    def __ceil__(self) -> int:
        return math.ceil(Decimal(self))

    def __neg__(self) -> "Computed":
        return Computed(f"{-Decimal(self):f}")

    def __abs__(self) -> "Computed":
        return Computed(f"{abs(Decimal(self)):f}")

    def __round__(self, digits: int = 0) -> "Computed":
        return Computed(f"{round(Decimal(self), digits):f}")

    def lower(self) -> str:
        """Jinja's `min`, `max` and `sort` compare text by this."""
        return self


class Computed(DecimalText):
    """A result of arithmetic. No schema declares it, so later steps need it as a JSON number."""

    def as_json(self) -> int | float:
        return float(self) if "." in self else int(self)


def field_key(fields: Collection[str], name: str) -> str:
    """Identify a field of a class by the names of all its fields, since JSON has no classes."""
    return f"{digest(sorted(fields))[:12]}.{name}"


def with_decimals(value: Json, keys: Collection[str], *, arguments: bool = False) -> Json:
    """Return the value with its declared Decimals as DecimalText.

    `keys` has a `field_key` for each field, and the plain name of each parameter of a function.
    """
    if not keys or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [with_decimals(each, keys) for each in value]
    prefix = field_key(value, "")
    return {
        name: _numbers(part)
        if prefix + name in keys or (arguments and name in keys)
        else with_decimals(part, keys)
        for name, part in value.items()
    }


def _numbers(value: Json) -> Json:
    if isinstance(value, dict):
        return {name: _numbers(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(_numbers, value))
    return DecimalText(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value


def is_mistaken_for_text(operation: str, left: object, right: object) -> bool:
    """Whether `+` or `*` would join or repeat amounts that are not declared as Decimal."""
    texts = [each for each in (left, right) if isinstance(each, str)]
    return len(texts) == {"+": 2, "*": 1}.get(operation) and all(
        type(text) is str and "." in text and _NUMBER.fullmatch(text) for text in texts
    )
