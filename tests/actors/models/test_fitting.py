"""Any schema is sent in a form that providers take, and that allows whatever it did."""

import json
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, TypeAdapter

from callboard.actors.models import fitting
from callboard.actors.models.failures import ErrorResponse
from callboard.actors.models.protocols import ADAPTERS
from callboard.actors.schemas.standard import types_of, walk
from callboard.actors.tools.shapes import JsonShape
from callboard.contracts.models import ModelRequest, ToolOffer
from callboard.contracts.team import ModelSpec

LEAVES = [
    (True, [1]),
    ({"type": "object"}, {"any": 1}),
    ({"type": "array"}, ["any", 2]),
    ({"type": "string", "pattern": r"^(?!x)\p{L}+$", "format": "town"}, "Łódź"),
    ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1),
    ({"type": "string", "enum": ["a"], "nullable": True}, None),
    ({"type": ["array", "null"]}, []),
    ({"const": 3, "x-vendor": 1}, 3),
    ({"$ref": "#/definitions/tree", "description": "A tree."}, {"kids": [{"kids": []}]}),
    ({"$ref": "#/definitions/word", "maxLength": 3}, "abc"),
]
DEFINITIONS = {
    "word": {"type": "string"},
    "tree": {"properties": {"kids": {"type": "array", "items": {"$ref": "#/definitions/tree"}}}},
}


def holding(name, schema, **rest):
    return {"type": "object", "properties": {name: schema}, "required": [name], **rest}


def objects(one, other):
    """Ways to make an object's schema of two schemas, each with a value that fits."""
    (a, x), (b, y) = one, other
    closed = {"additionalProperties": False}
    return [
        ({"properties": {"a": a, "b": b, "never": False}, **closed}, {"a": x, "b": y}),
        ({"allOf": [holding("a", a), holding("b", b)]}, {"a": x, "b": y}),
        ({"oneOf": [holding("a", a, **closed), holding("b", b, **closed)]}, {"b": y}),
        ({"type": "object", "anyOf": [holding("a", a), holding("a", b)]}, {"a": y}),
        (holding("a", a, anyOf=[{"required": ["b"]}, holding("c", b)]), {"a": x, "b": 1}),
        (holding("a", a, patternProperties={"^x": b}, **closed), {"a": x, "x1": y}),
        (holding("$a[]", a, **closed, **{"not": {"required": ["b"]}}), {"$a[]": x}),
        ({"type": "object", "required": ["a"], "additionalProperties": a}, {"a": x}),
    ]


def others(one, other):
    (a, x), (b, y) = one, other
    return [
        ({"type": "array", "items": [a, b], "additionalItems": False}, [x, y]),
        ({"type": "array", "prefixItems": [a], "items": b}, [x, y, y]),
        ({"anyOf": [a, b], "nullable": True}, y),
        ({"allOf": [a], "description": "One."}, x),
    ]


def made_of(parts, ways):
    return st.tuples(parts, parts).flatmap(lambda pair: st.sampled_from(ways(*pair)))


ANY = st.recursive(
    st.sampled_from(LEAVES),
    lambda parts: made_of(parts, objects) | made_of(parts, others),
    max_leaves=5,
)


def assert_accepted(schema):
    """The rules are those of providers' error messages."""
    Draft202012Validator.check_schema(schema)
    for part in walk(schema):
        assert not part.keys() & {"oneOf", "allOf", "not", "nullable", "definitions", "format"}
        assert "object" not in types_of(part) or isinstance(part["properties"], dict)
        assert "array" not in types_of(part) or isinstance(part["items"], dict)
        assert set(part.get("required", ())) <= set(part.get("properties", ()))
        assert "anyOf" not in part or "type" not in part
        assert "(?!" not in part.get("pattern", "")
        if "$ref" in part:
            assert part.keys() <= {"$ref", "$defs"}
            assert part["$ref"].removeprefix("#/$defs/") in schema["$defs"]


@pytest.mark.full
@settings(deadline=None, max_examples=60)
@given(made_of(ANY, objects), st.booleans(), st.booleans())
def test_fitted_parameters_are_accepted_and_allow_what_the_author_did(case, plain, simple_names):
    written, value = case[0] | {"definitions": DEFINITIONS}, case[1]
    before = json.dumps(written)
    JsonShape(written).check(value)
    fitted = fitting.parameters(written, plain=plain, simple_names=simple_names)
    assert_accepted(fitted)
    assert fitted["type"] == "object" and json.dumps(written) == before
    assert not (plain and any("$ref" in part for part in walk(fitted)))
    assert not (simple_names and "$a[]" in fitted["properties"])
    Draft202012Validator(fitted).validate(value)


@pytest.mark.full
@settings(deadline=None, max_examples=60)
@given(made_of(ANY, objects) | made_of(ANY, others))
def test_a_fitted_output_is_accepted_and_allows_what_the_author_did(case):
    fitted = fitting.output(json.dumps(case[0] | {"definitions": DEFINITIONS}))
    assert_accepted(fitted)
    Draft202012Validator(fitted).validate(case[1])


class Cat(BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(BaseModel):
    kind: Literal["dog"]
    at: tuple[int, str]
    name: str = Field("Rex", pattern=r"^\p{Lu}")


PET = TypeAdapter(Annotated[Cat | Dog, Field(discriminator="kind")]).json_schema()


def test_what_cannot_be_a_keyword_is_said_in_words():
    fitted = fitting.parameters(PET)
    assert (fitted["required"], [*fitted["properties"]]) == (
        ["kind"],
        ["kind", "kittens", "at", "name"],
    )
    assert '{"with":{"kind":"dog"},"required":["kind","at"]' in fitted["description"]
    assert fitted["properties"]["name"]["description"] == r"(pattern: ^\p{Lu})"


def test_the_root_of_a_recursive_model_is_an_object():
    assert [*fitting.parameters(Cat.model_json_schema())["properties"]] == ["kind", "kittens"]


def test_a_schema_that_needs_nothing_is_sent_as_it_is():
    schema = holding("a", {"type": "string", "pattern": "^[a-z]+$", "format": "date"}, title="T")
    assert json.dumps(fitting.parameters(schema)) == json.dumps(schema)


def test_references_that_multiply_are_expanded_only_so_far():
    both = [{"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)]
    schema = holding("a", {"$ref": "#/$defs/0"}) | {"$defs": dict(enumerate([*both, {}]))}
    assert len(json.dumps(fitting.parameters(schema, plain=True))) < 20_000


@pytest.mark.parametrize("api", ADAPTERS)
@pytest.mark.parametrize(
    "complaint",
    [
        "Invalid schema for function 'adopt': recursion is not supported.",
        "Unknown name \"$ref\" at 'tools[0].function_declarations[0].parameters'",
        "tools.function.parameters is not a valid moonshot flavored json schema",
        "Failed to initialize samplers: failed to parse grammar",
    ],
)
def test_a_server_that_refuses_a_tools_schema_is_sent_a_plain_one(api, complaint):
    adapter, spec = ADAPTERS[api], ModelSpec(name="m", api=api)
    request = ModelRequest([{"role": "user", "content": "Hi"}], 99, (ToolOffer("adopt", "", PET),))
    first = adapter.prepare(request, spec, set(), True)
    feature = adapter.unsupported_in(ErrorResponse(400, complaint), first)
    second = adapter.prepare(request, spec, {feature}, True)
    assert "oneOf" not in str(first.body) and "$ref" in str(first.body)
    assert "kittens" in str(second.body) and "$ref" not in str(second.body)
