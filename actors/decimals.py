"""Lets expressions calculate with fields that are declared as Decimal, which JSON holds as text."""

import operator
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any

from callboard.contracts.base import Json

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
        return DecimalText(f"{result:f}") if isinstance(result, Decimal) else result

    return method


class DecimalText(str):
    """Text that adds and compares as the number that it spells, exactly."""

    __add__, __radd__ = _numeric(operator.add), _numeric(operator.add, reflected=True)
    __sub__, __rsub__ = _numeric(operator.sub), _numeric(operator.sub, reflected=True)
    __mul__, __rmul__ = _numeric(operator.mul), _numeric(operator.mul, reflected=True)
    __truediv__ = _numeric(operator.truediv)
    __rtruediv__ = _numeric(operator.truediv, reflected=True)
    __lt__, __le__ = _numeric(operator.lt), _numeric(operator.le)
    __gt__, __ge__ = _numeric(operator.gt), _numeric(operator.ge)
    __eq__, __ne__ = _numeric(operator.eq), _numeric(operator.ne)
    __hash__ = str.__hash__

    def __neg__(self) -> "DecimalText":
        return DecimalText(f"{-Decimal(self):f}")

    def __abs__(self) -> "DecimalText":
        return DecimalText(f"{abs(Decimal(self)):f}")

    def __round__(self, digits: int = 0) -> "DecimalText":
        return DecimalText(f"{round(Decimal(self), digits):f}")

    def lower(self) -> str:
        """Jinja's `min`, `max` and `sort` compare text by this."""
        return self


def with_decimals(value: Json, fields: Collection[str], *, declared: bool = False) -> Json:
    """Return the value, with the numbers in those fields as DecimalText."""
    if not fields:
        return value
    if isinstance(value, dict):
        return {k: with_decimals(v, fields, declared=k in fields) for k, v in value.items()}
    if isinstance(value, list):
        return [with_decimals(each, fields, declared=declared) for each in value]
    is_decimal = declared and isinstance(value, str) and _NUMBER.fullmatch(value)
    return DecimalText(value) if is_decimal else value


def is_mistaken_for_text(operation: str, left: object, right: object) -> bool:
    """Whether `+` or `*` would join or repeat amounts that are not declared as Decimal."""
    texts = [each for each in (left, right) if isinstance(each, str)]
    return len(texts) == {"+": 2, "*": 1}.get(operation) and all(
        type(text) is str and "." in text and _NUMBER.fullmatch(text) for text in texts
    )
