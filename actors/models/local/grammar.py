"""Grammars that constrain a model's output to a schema, in the Lark dialect of llguidance."""

import json
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

# If whitespace is flexible, a small model can write it without end. `lenient` skips keywords that
# a grammar cannot express, such as uniqueItems; the agent's own validation still applies them.
_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
}


def _rewrite(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Apply `change` to a schema and its subschemas, except the partial ones of an allOf."""
    if isinstance(schema, list):
        return [_rewrite(part, change) for part in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            result[keyword] = {name: _rewrite(part, change) for name, part in value.items()}
        elif keyword in ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties"):
            result[keyword] = _rewrite(value, change)
    return change(result)


def closed(schema: Schema) -> Schema:
    """Forbid properties that the schema does not name, which a small model invents without end."""
    if '"allOf"' in json.dumps(schema):
        return schema  # Its parts may each name some of an object's properties.

    def close(part: Schema) -> Schema:
        named = part.get("properties")
        whole = named is not None and set(part.get("required", ())) <= set(named)
        if whole and part.get("type") == "object" and not {"anyOf", "oneOf", "$ref"} & set(part):
            return {"additionalProperties": False} | part
        return part

    result: Schema = _rewrite(schema, close)
    return result


def describe(schema: Schema) -> str:
    """The schema as text for a prompt, without keywords that only cost tokens."""

    def shorten(part: Schema) -> Schema:
        return {
            keyword: value
            for keyword, value in part.items()
            if keyword != "title" and (keyword, value) != ("additionalProperties", False)
        }

    return json.dumps(_rewrite(schema, shorten), ensure_ascii=False)


def _json(schema: Schema) -> str:
    return "%json " + json.dumps(closed(schema) | {"x-guidance": _OPTIONS})


def for_value(schema: Schema) -> str:
    return f"start: {_json(schema)}"


def call_opening(tool: str) -> str:
    return f'{{"name": {json.dumps(tool)}, "arguments": '


ANSWER_OPENING = '{"answer": '


def for_call_or_answer(tools: dict[str, Schema], answer: Schema | None) -> str:
    """A grammar for one tool call or, unless `answer` is None, for an answer.

    Each schema is a rule of its own, so that its references still start from its own root.
    """
    choices = [(call_opening(name), parameters) for name, parameters in tools.items()]
    if answer is not None:
        choices.append((ANSWER_OPENING, answer))
    start = " | ".join(
        f'{json.dumps(opening)} value_{index} "}}"' for index, (opening, _) in enumerate(choices)
    )
    rules = [f"value_{index}: {_json(schema)}" for index, (_, schema) in enumerate(choices)]
    return "\n".join([f"start: {start}", *rules])
