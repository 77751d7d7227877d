"""A Python type as a schema: its JSON Schema, and values checked against it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any

import msgspec
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaValidator

from callboard.actors.decimals import field_key
from callboard.actors.schemas.standard import walk
from callboard.actors.tools import validators
from callboard.actors.tools.shapes import refusal
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import Files
from callboard.contracts.validated import has_mark, mark, marks_in
from callboard.contracts.values import file_as_json

MAX_MARKS = 10_000
"""For one value. Objects beyond these are validated again by the next step that takes them."""
_NO_MARKS: Mapping[str, str] = {}


class _WithoutTitles(GenerateJsonSchema):
    """A field's title repeats its name, and would be paid for in every request."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class TypeShape:
    """A pydantic model, or any other type that pydantic can validate.

    Every method raises ValueError with what is wrong. `validators` explains the marks.
    """

    def __init__(self, annotation: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self.schema = self._adapter.json_schema(schema_generator=_WithoutTitles)
        except Exception as error:
            cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            raise CallboardError(
                "bad_schema",
                f"{getattr(annotation, '__name__', annotation)} has no JSON Schema: {cause}. "
                "Use pydantic models, dataclasses and the types that JSON has.",
            ) from error
        self.annotation = annotation
        self._core = validators.reading_own_output(self._adapter.core_schema)
        self.runs_users_code = validators.runs_users_code(self._core)

    def convert(self, value: Json, marks: Mapping[str, str] = _NO_MARKS) -> Any:
        """Return the value as an instance of the type."""
        validator = self._validator
        if marks and self.runs_users_code:
            validator = validators.validator_of(validators.honouring_marks(self._core, marks))
        try:
            # Read as JSON, since even a strict model must take a date as text.
            return validator.validate_json(msgspec.json.encode(value))
        except ValidationError as error:
            raise refusal((each["loc"], each["msg"]) for each in error.errors()) from None
        except Exception as error:
            raise refusal([((), f"a validator raised {error!r}")]) from error

    def check(self, value: Json) -> Json:
        return self.dump(self.convert(value))

    def validate(
        self, value: object, marks: Mapping[str, str]
    ) -> tuple[Json, dict[str, str], dict[str, bytes]]:
        """Return the validated value's JSON, marks and new files. It may be an instance already."""
        stored, built = _as_stored(value), marks_of(value)
        marks = marks_in(stored, marks) | built
        if type(value) is self.annotation and self.runs_users_code and not _mark(value, built=True):
            # It has no mark, since JSON cannot hold all of it.
            instance = validators.confirmed(
                value, lambda each: self.convert(self.dump(each), marks), lambda: value
            )
        else:
            instance = self.convert(stored, marks)
        dumped = self.dump(instance, files := Files())
        return dumped, marks_of(instance, built=False) | files.marks, files.blobs

    def restore(self, given: Json, checked: Json, marks: Mapping[str, str]) -> Any:
        """Return the instance that `validate` made of `given`, and wrote out as `checked`."""
        kind = self.annotation
        if isinstance(kind, type) and has_mark(checked, validators.passed_tag(kind), marks):
            return self.convert(checked, marks)
        # Its JSON may not be enough, as with a SecretStr, so validate again and compare.
        for value in [given, _with_missing(given, checked), checked]:
            instance = self.convert(value, marks)
            if (dumped := self.dump(instance)) == _with_missing(checked, dumped):
                return instance
        raise ValueError("its validators now give another value than the one that was checked")

    def rebuild(self, written: Json, marks: Mapping[str, str]) -> Any:
        """Return the instance that `validate` wrote out, though its validators may convert."""
        with suppress(ValueError):
            instance = self.convert(written, marks)
            if not self.runs_users_code or self.dump(instance) == written:
                return instance
        try:  # A value with no mark, such as an annotated number, has been converted again.
            return self.bare.validate_json(msgspec.json.encode(written))
        except ValidationError as error:
            raise refusal((each["loc"], each["msg"]) for each in error.errors()) from None

    def dump(self, instance: object, files: Files | None = None) -> Json:
        files = files or Files()
        try:
            return self._adapter.dump_python(
                instance,
                mode="json",
                by_alias=True,
                round_trip=True,
                warnings=False,
                context=files,
                fallback=partial(file_as_json, files),
            )
        except Exception as error:
            raise refusal([((), f"it cannot be written as JSON: {error}")]) from error

    @cached_property
    def may_lose_parts(self) -> bool:
        """Whether its JSON may differ from its value: by a secret, an exclusion or a serializer."""
        has_secret = any(part.get("writeOnly") for part in walk(self.schema))
        return has_secret or validators.writes_its_own_way(self._core)

    @cached_property
    def _validator(self) -> SchemaValidator:
        return validators.validator_of(self._core)

    @cached_property
    def bare(self) -> SchemaValidator:
        return validators.validator_of(validators.without_validators(self._core))


def decimal_fields_of(name: str, annotation: Any) -> set[str]:
    """Return the keys of the Decimals in a value of this type. `name` is a parameter's, if any."""
    try:
        schema = TypeAdapter(annotation).core_schema
        own = {name} if name and validators.is_decimal(schema) else set()
        return own | {field_key(*each) for each in validators.decimal_fields(schema)}
    except Exception:  # A function may be declared to return what pydantic does not know.
        return set()


def _as_stored(value: object) -> Json:
    return Files().take_from(value, "The value")


def marks_of(value: object, *, built: bool = True) -> dict[str, str]:
    """Mark the objects in a value that users' code `built`, or else that we have just validated."""
    marks: dict[str, str] = {}
    for instance in islice(_objects_in(value), MAX_MARKS):
        marks |= _mark(instance, built=built)
    return marks


def _mark(instance: object, *, built: bool) -> dict[str, str]:
    """Only an object that has validators, and can be rebuilt from its JSON alone, gets a mark."""
    # Whatever goes wrong, the only cost is that the object is validated again.
    with suppress(Exception):
        if (shape := _shapes(type(instance))).runs_users_code:
            written = _as_stored(instance) if built else shape.dump(instance)
            if _same(instance, shape.bare.validate_json(msgspec.json.encode(written))):
                tag = validators.built_tag if built else validators.passed_tag
                return mark(written, tag(type(instance)))
    return {}


_shapes: Callable[[Any], TypeShape] = lru_cache(maxsize=1024)(TypeShape)


def _parts(value: object) -> dict[object, object] | None:
    """An object's attributes, private ones too, or a container's items. None for a plain value."""
    if isinstance(value, BaseModel):
        hidden = (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
        return {**vars(value), **hidden}  # type: ignore[dict-item]
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {**getattr(value, "__dict__", {}), **fields}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


def _objects_in(value: object) -> Iterator[object]:
    seen, pending = set(), [value]
    while pending:
        if id(part := pending.pop()) not in seen and (inner := _parts(part)) is not None:
            seen.add(id(part))
            pending += [each for each in inner.values() if not isinstance(each, str | int | float)]
            if not isinstance(part, dict | list | tuple):
                yield part


def _same(one: object, other: object) -> bool:
    ours, theirs = _parts(one), _parts(other)
    if ours is None or theirs is None:
        return bool(one == other)
    alike = type(one) is type(other) and ours.keys() == theirs.keys()
    return alike and all(_same(part, theirs[name]) for name, part in ours.items())


def _with_missing(value: Json, fuller: Json) -> Json:
    """Return the value, with the fields that it lacks taken from `fuller`."""
    if isinstance(value, dict) and isinstance(fuller, dict):
        return fuller | {key: _with_missing(part, fuller.get(key)) for key, part in value.items()}
    if isinstance(value, list) and isinstance(fuller, list) and len(value) == len(fuller):
        return list(map(_with_missing, value, fuller))
    return value
