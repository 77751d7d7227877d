"""Schemas from Python types and from JSON Schema, with errors that a model can act on."""

import copy
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import plain

REPORT = "report"
_MAX_FAULTS = 5
_MAX_FAULT_CHARACTERS = 300


class Report(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    summary: str = Field(description="What you found, briefly.")
    refs: list[str] = Field([], description="References that you were given or made. No others.")
    confidence: float | None = Field(None, ge=0, le=1)
    unresolved: list[str] = Field([], description="Questions that remain open.")


class _WithoutTitles(GenerateJsonSchema):
    """A field's title repeats its name, and would be paid for in every request."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class TypeShape:
    """A pydantic model, or any other type that pydantic can validate."""

    def __init__(self, annotation: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self.schema = self._adapter.json_schema(schema_generator=_WithoutTitles)
        except Exception as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise CallboardError(
                "bad_schema",
                f"{getattr(annotation, '__name__', annotation)} has no JSON Schema: {cause}. "
                "Use pydantic models, dataclasses and the types that JSON has.",
            ) from error

    def convert(self, value: Json) -> Any:
        """The value as an instance of the type. Raises ValueError with what is wrong."""
        try:
            # Read as JSON, since even a strict model must take a date as text.
            return self._adapter.validate_json(msgspec.json.encode(value))
        except ValidationError as error:
            raise _refusal((each["loc"], each["msg"]) for each in error.errors()) from None
        except Exception as error:
            raise _refusal([((), f"a validator raised {error!r}")]) from error

    def check(self, value: Json) -> Json:
        return self._adapter.dump_python(
            self.convert(value), mode="json", by_alias=True, round_trip=True, warnings=False
        )


class JsonShape:
    """A JSON Schema. It can refer to its own parts, and nothing is ever fetched for it."""

    def __init__(self, schema: dict[str, Json]) -> None:
        from jsonschema import Draft202012Validator, SchemaError
        from jsonschema.validators import validator_for
        from referencing import Registry

        self.schema: dict[str, Json] = plain(schema, "The schema")
        named = isinstance(self.schema.get("$schema"), str)
        draft = validator_for(self.schema if named else {}, default=Draft202012Validator)
        try:
            draft.check_schema(self.schema)
        except SchemaError as error:
            cause = _refusal([_fault(error)])
            raise CallboardError("bad_schema", f"This is not a JSON Schema. {cause}.") from None
        _require_own_refs(self.schema)
        self._validator = draft(self.schema, registry=Registry())

    def check(self, value: Json) -> Json:
        try:
            errors = list(islice(self._validator.iter_errors(value), _MAX_FAULTS + 1))
        except RecursionError:
            raise ValueError("the schema refers to itself without end") from None
        if errors:
            raise _refusal(map(_fault, errors))
        return _with_defaults(value, self.schema)


def _require_own_refs(schema: dict[str, Json]) -> None:
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    def refs(resource: Resource[Any], resolver: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(resource.contents, dict):
            for keyword in resource.contents.keys() & {"$ref", "$dynamicRef"}:
                yield resource.contents[keyword], resolver
        for part in resource.subresources():
            if isinstance(part.contents, dict):
                yield from refs(part, resolver.in_subresource(part))

    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    for ref, resolver in refs(root, Registry().resolver_with_root(root)):
        try:
            resolver.lookup(ref)
        except Unresolvable:
            raise CallboardError(
                "bad_schema",
                f"The schema has no part '{ref}', and nothing is fetched. Put it under $defs.",
            ) from None


def _with_defaults(value: Json, schema: Json) -> Json:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list) and "items" in schema:
        return [_with_defaults(item, schema["items"]) for item in value]
    if not isinstance(value, dict):
        return value
    fields = schema.get("properties", {})
    filled = {name: _with_defaults(part, fields.get(name)) for name, part in value.items()}
    for name, part in fields.items():
        if name not in filled and isinstance(part, dict) and "default" in part:
            filled[name] = copy.deepcopy(part["default"])
    return filled


def _fault(error: Any) -> tuple[Iterable[str | int], str]:
    from jsonschema.exceptions import best_match

    best = best_match(error.context) or error
    # The message quotes the value, which may be megabytes long.
    quoted = repr(best.instance)
    message = best.message.replace(quoted, "the value") if len(quoted) > 60 else best.message
    return best.absolute_path, message


def _refusal(faults: Iterable[tuple[Iterable[str | int], str]]) -> ValueError:
    lines = [
        f"{'.'.join(map(str, path))}: {message}".removeprefix(": ")[:_MAX_FAULT_CHARACTERS]
        for path, message in islice(faults, _MAX_FAULTS + 1)
    ]
    return ValueError("; ".join(lines[:_MAX_FAULTS]) + "; and more" * (len(lines) > _MAX_FAULTS))
