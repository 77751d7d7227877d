"""JSON Schemas, with errors that a model can act on."""

import copy
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, shortened
from callboard.contracts.values import plain

REPORT = "report"
_MAX_FAULTS = 5
_MAX_FAULT_CHARACTERS = 300


class ReportOutput(BaseModel):
    model_config = ConfigDict(title="Report", extra="forbid", defer_build=True)

    summary: str = Field(description="What you found, briefly.")
    refs: list[str] = Field([], description="References that you were given or made. No others.")
    confidence: float | None = Field(None, ge=0, le=1)
    unresolved: list[str] = Field([], description="Questions that remain open.")


class JsonShape:
    """A JSON Schema. It can refer to its own parts, and nothing is ever fetched for it."""

    runs_users_code = False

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
            cause = refusal([_path_and_message(error)])
            raise CallboardError("bad_schema", f"This is not a JSON Schema. {cause}.") from None
        _require_own_refs(self.schema)
        self._validator = draft(self.schema, registry=Registry())

    def check(self, value: Json) -> Json:
        try:
            errors = list(islice(self._validator.iter_errors(value), _MAX_FAULTS + 1))
        except RecursionError:
            raise ValueError("the schema refers to itself without end") from None
        if errors:
            raise refusal(map(_path_and_message, errors))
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


def _path_and_message(error: Any) -> tuple[Iterable[str | int], str]:
    from jsonschema.exceptions import best_match

    best = best_match(error.context) or error
    # The message quotes the value, which may be megabytes long.
    quoted = repr(best.instance)
    message = best.message.replace(quoted, "the value") if len(quoted) > 60 else best.message
    return best.absolute_path, message


def refusal(faults: Iterable[tuple[Iterable[str | int], str]]) -> ValueError:
    lines = [
        shortened(
            f"{'.'.join(map(str, path))}: {message}".removeprefix(": "), _MAX_FAULT_CHARACTERS
        )
        for path, message in islice(faults, _MAX_FAULTS + 1)
    ]
    return ValueError("; ".join(lines[:_MAX_FAULTS]) + "; and more" * (len(lines) > _MAX_FAULTS))
