"""Grammars that constrain a model's output to a schema, in the Lark dialect of llguidance."""

import json
from typing import Any

from callboard.actors.models.fitting import rewrite_schema
from callboard.actors.models.formats import closed

Schema = dict[str, Any]

# If whitespace is flexible, a small model can write it without end. `lenient` skips keywords that
# a grammar cannot express, such as uniqueItems; the agent's own validation still applies them.
_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
}


def describe(schema: Schema) -> str:
    """The schema as text for a prompt, without keywords that only cost tokens."""

    def shorten(part: Schema) -> Schema:
        return {
            keyword: value
            for keyword, value in part.items()
            if keyword != "title" and (keyword, value) != ("additionalProperties", False)
        }

    return json.dumps(rewrite_schema(schema, shorten), ensure_ascii=False)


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
