"""What a response format asks of a fitted schema: an object at its root, strict and closed."""

import msgspec

from callboard.actors.models.fitting import rewrite_schema
from callboard.actors.models.output import find_json
from callboard.actors.schemas.standard import walk
from callboard.contracts.base import Json

_WRAPPER_KEY = "value"
_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


def needs_wrapping(schema: dict[str, Json]) -> bool:
    return schema.get("type") != "object"


def wrapped(schema: dict[str, Json]) -> dict[str, Json]:
    """Put a fitted schema inside an object, which servers require at the root."""
    inner = dict(schema)
    hoisted = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
    return {
        "type": "object",
        "properties": {_WRAPPER_KEY: inner},
        "required": [_WRAPPER_KEY],
        "additionalProperties": False,
        **hoisted,
    }


def unwrapped(text: str) -> str:
    """The JSON text of the value inside the wrapper. Any other text is left for the validator."""
    try:
        found = find_json(text)
    except ValueError:
        return text
    is_wrapper = isinstance(found, dict) and found.keys() == {_WRAPPER_KEY}
    return msgspec.json.encode(found[_WRAPPER_KEY]).decode() if is_wrapper else text


def can_be_strict(schema: Json) -> bool:
    """Strict mode takes a subset of JSON Schema, with closed objects and no optional property."""
    if not isinstance(schema, dict) or not schema.keys() <= _STRICT_KEYWORDS:
        return False
    if "$ref" in schema:
        return len(schema) == 1
    if "type" not in schema and "anyOf" not in schema:
        return False
    types, properties = schema.get("type", ()), schema.get("properties", {})
    if "object" in types and (
        schema.get("additionalProperties") is not False
        or set(schema.get("required", ())) != set(properties)
    ):
        return False
    parts = [*properties.values(), *schema.get("anyOf", ())]
    parts += schema.get("$defs", {}).values()
    if "array" in types:
        parts.append(schema.get("items"))
    return all(map(can_be_strict, parts))


def closed(schema: dict[str, Json]) -> dict[str, Json]:
    """Forbid properties that the schema does not name, which a small model invents without end."""
    if any("allOf" in part for part in walk(schema)):
        return schema  # One from `options` is not fitted, and each part may name some properties.

    def close(part: dict[str, Json]) -> dict[str, Json]:
        named = part.get("properties")
        whole = named is not None and set(part.get("required", ())) <= set(named)
        if whole and part.get("type") == "object" and not {"anyOf", "oneOf", "$ref"} & set(part):
            return {"additionalProperties": False} | part
        return part

    result: dict[str, Json] = rewrite_schema(schema, close)
    return result
