"""Validates values against a standard schema, with its patterns and decimals as they were meant.

Validation runs on the event loop, and a model's text can make a careless pattern backtrack for
years. So the patterns of one validation share a time limit, which grows with the text they read.
"""

import re
import time
from collections.abc import Iterator
from contextvars import ContextVar
from fractions import Fraction
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from referencing import Registry

from callboard.actors.schemas.patterns import compiled
from callboard.actors.schemas.standard import Schema, walk
from callboard.contracts.base import Json

PATTERN_SECONDS = 0.25
_SECONDS_PER_SEARCH = 50e-6
_SECONDS_PER_CHARACTER = 0.5e-6
_seconds_left: ContextVar[float] = ContextVar("seconds_left")
Errors = Iterator[ValidationError]


def _matches(pattern: str, text: str) -> bool:
    left = _seconds_left.get() + _SECONDS_PER_SEARCH + len(text) * _SECONDS_PER_CHARACTER
    expression, began = compiled(pattern), time.thread_time()
    try:
        return expression.search(text, timeout=max(left, 0), concurrent=False) is not None
    except TimeoutError:
        raise ValueError(f"a text takes too long to match against {pattern!r}") from None
    finally:
        _seconds_left.set(left - (time.thread_time() - began))


def _pattern(validator: Any, pattern: str, value: Json, schema: Schema) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, parts: Schema, value: Json, schema: Schema) -> Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern, part in parts.items():
            if _matches(pattern, name):
                yield from validator.descend(value[name], part, path=name, schema_path=pattern)


def _additional_properties(validator: Any, part: Json, value: Json, schema: Schema) -> Errors:
    patterns = schema.get("patternProperties", ())
    if patterns and isinstance(value, dict):
        value = {k: v for k, v in value.items() if not any(_matches(p, k) for p in patterns)}
    named = {"properties": schema.get("properties", {})}
    usual = Draft202012Validator.VALIDATORS["additionalProperties"]
    yield from usual(validator, part, value, named)


def _multiple_of(validator: Any, step: float, value: Json, schema: Schema) -> Errors:
    # In binary floating point, 19.99 is no multiple of 0.01.
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


_Extended = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
    },
)


class Validator:
    def __init__(self, schema: Schema) -> None:
        """Raises SchemaError, or ValueError for a pattern."""
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker(()))
        for part in walk(schema):
            for pattern in (part.get("pattern", ""), *part.get("patternProperties", ())):
                compiled(pattern)
        self._validator = _Extended(schema, registry=Registry())

    def errors(self, value: Json, most: int) -> list[ValidationError]:
        """Raises ValueError if the value cannot be checked."""
        _seconds_left.set(PATTERN_SECONDS)
        try:
            return list(islice(self._validator.iter_errors(value), most))
        except RecursionError:
            raise ValueError("the schema refers to itself without end") from None
        except re.error as error:  # For unevaluatedProperties, jsonschema reads patterns itself.
            raise ValueError(f"the schema has a pattern that cannot be used: {error}") from None
