"""JSON Schemas, with errors that a model can act on."""

import copy
import json
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from callboard.actors.schemas.standard import standard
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
        from jsonschema import SchemaError

        from callboard.actors.schemas.validator import Validator

        self.schema: dict[str, Json] = plain(schema, "The schema")
        try:
            if not isinstance(self.schema.get("$schema") or "", str):
                raise ValueError("$schema: it must be a URL")
            self._standard = standard(self.schema, _refuse_reference)
            self._validator = Validator(self._standard)
        except (SchemaError, ValueError, TypeError, RecursionError) as error:
            cause = refusal([_path_and_message(error)]) if isinstance(error, SchemaError) else error
            raise CallboardError("bad_schema", f"This is not a JSON Schema. {cause}.") from None
        if not isinstance(self.schema.get("properties", {}), dict):
            self.schema["properties"] = {}  # It was null or [], and agents read it.

    def check(self, value: Json) -> Json:
        if errors := self._validator.errors(value, _MAX_FAULTS + 1):
            raise refusal(map(_path_and_message, errors))
        return _with_defaults(value, self._standard)


class ServerShape(JsonShape):
    """The parameters of an MCP server's tool."""

    def check(self, value: Json) -> Json:
        """Fill in defaults only if they are valid. Some servers list null for a string."""
        filled = super().check(value)
        return value if self._validator.errors(filled, 1) else filled


@lru_cache(256)
def recorded_shape(schema_text: str) -> ServerShape:
    """The parameters of a tool that an assignment was offered, and that this process lacks."""
    return ServerShape(json.loads(schema_text))


def _refuse_reference(ref: str) -> None:
    raise CallboardError(
        "bad_schema", f"The schema has no part '{ref}', and nothing is fetched. Put it under $defs."
    )


def _with_defaults(value: Json, schema: Json) -> Json:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list) and "items" in schema and "prefixItems" not in schema:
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
