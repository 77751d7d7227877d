"""Fits an output schema to what `response_format` accepts."""

import msgspec

from callboard.actors.models.output import find_json
from callboard.contracts.base import Json

_KEY = "value"
_DEFINITIONS = ("$defs", "definitions")
_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", *_DEFINITIONS),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


def needs_wrapping(schema: dict[str, Json]) -> bool:
    return schema.get("type") != "object"


def wrapped(schema: dict[str, Json]) -> dict[str, Json]:
    """Servers want an object at the root, so any other value is asked for inside one."""
    inner = _rebased(schema)
    hoisted = {key: inner.pop(key) for key in (*_DEFINITIONS, "$schema") if key in inner}
    return {
        "type": "object",
        "properties": {_KEY: inner},
        "required": [_KEY],
        "additionalProperties": False,
        **hoisted,
    }


def unwrapped(text: str) -> str:
    """The JSON text of the value inside the wrapper. Any other text is left for the validator."""
    try:
        found = find_json(text)
    except ValueError:
        return text
    is_wrapper = isinstance(found, dict) and found.keys() == {_KEY}
    return msgspec.json.encode(found[_KEY]).decode() if is_wrapper else text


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
    parts += [part for key in _DEFINITIONS for part in schema.get(key, {}).values()]
    if "array" in types:
        parts.append(schema.get("items"))
    return all(map(can_be_strict, parts))


def _rebased(node: Json) -> Json:
    """A copy whose references to its own root still hold inside the wrapper."""
    if isinstance(node, list):
        return [_rebased(item) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _rebased(value) for key, value in node.items()}
    if isinstance(reference := copy.get("$ref"), str):
        root, *path = reference.split("/")
        if root == "#" and not (path and path[0] in _DEFINITIONS):
            copy["$ref"] = f"#/properties/{_KEY}{reference[1:]}"
    return copy
