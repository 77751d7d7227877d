"""Applies `mending` to a model's reply, before its calls are recorded or validated.

No users' code runs here, so a decision and the effect that validates both get the same reply.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from callboard.actors.models.output import find_json, holds_several_values, without_reasoning
from callboard.actors.tools.base import Shape
from callboard.actors.tools.mending import Reading, asks_for_text, mend
from callboard.actors.tools.type_shape import TypeShape
from callboard.actors.tools.validators import runs_users_code
from callboard.contracts.base import Json
from callboard.contracts.models import ModelReply

MAX_REPAIRS = 20
"""So many are listed for one reply."""
_MAY_BE_MORE = re.compile(r"""[{\[]|^(?:["`]|[\w.-]+\()""")
"""Such text may be broken JSON, or an attempt to call a tool."""


def mended(
    reply: ModelReply, parameters: Callable[[str], Shape | None], output: Shape | None
) -> ModelReply:
    """Return the reply with its calls or its output mended, and each repair listed."""
    repairs, calls, text = [], [], reply.text
    for call in reply.calls:
        reading = _reading(parameters(call.name), call.arguments, call.name)
        calls.append(replace(call, arguments=reading.value))
        repairs += [f"{call.name}: {repair}" for repair in reading.repairs]
    if output and not (reply.calls or reply.cut_off):
        try:
            reading = _output_in(text, output)
        except ValueError:
            return reply
        # Of several objects, one is no lone item for a list.
        if reading.repairs and not holds_several_values(text):
            text = msgspec.json.encode(reading.value).decode()
            repairs += [f"output: {repair}" for repair in reading.repairs]
    if not repairs:
        return reply
    listed = dict.fromkeys([*reply.repairs, *repairs[:MAX_REPAIRS]])
    return replace(reply, text=text, calls=tuple(calls), repairs=tuple(listed))


def _output_in(text: str, output: Shape) -> Reading:
    try:
        return _reading(output, find_json(text))
    except ValueError:
        words = without_reasoning(text).strip()
        if not words or _MAY_BE_MORE.search(words) or not asks_for_text(output.schema, words):
            raise
        return Reading(words, ("took the text as a string",))


def _reading(shape: Shape | None, value: Json, name: str = "") -> Reading:
    if shape is None:
        return Reading(value)
    if isinstance(shape, TypeShape) and shape.runs_users_code:
        return mend(_accepted_by(shape), value, name)
    reading = mend(shape.schema, value, name)
    # Pydantic takes more than its schema says, such as a number as text.
    return Reading(value) if reading.repairs and _is_valid(shape, value) else reading


def _is_valid(shape: Shape, value: Json) -> bool:
    try:
        shape.check(value)
    except ValueError:
        return False
    return True


class _Accepted(GenerateJsonSchema):
    """A validator that gets the value as sent may accept anything, such as "a b" for a list."""

    def generate_inner(self, schema: Any) -> Any:
        sees_raw = schema.get("type") in ("function-before", "function-wrap", "function-plain")
        if sees_raw and runs_users_code({"type": schema["type"], "function": schema["function"]}):
            schema = {"type": "any"} | ({"ref": schema["ref"]} if "ref" in schema else {})
        return super().generate_inner(schema)


@lru_cache(maxsize=1024)
def _accepted_by(shape: TypeShape) -> Json:
    try:
        return TypeAdapter(shape.annotation).json_schema(schema_generator=_Accepted)
    except Exception:  # A type's own hook may need the part that was left out. Nothing is mended.
        return True
