import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from callboard.actors.tools.mending import mend

repeatable = settings(derandomize=True, deadline=None, database=None)
TEXT, INT, BOOL, NULL = ({"type": kind} for kind in ("string", "integer", "boolean", "null"))


def list_of(items):
    return {"type": "array", "items": items}


def object_of(required=True, **fields):
    named = {"properties": fields, "required": list(fields) if required else []}
    return {"type": "object", "additionalProperties": False, **named}


def either(*choices):
    return {"anyOf": list(choices)}


TREE = {
    "$defs": {"a/b": object_of(False, n=INT, kids=list_of({"$ref": "#"}))},
    "$ref": "#/$defs/a~1b",
}


@pytest.mark.parametrize(
    ("schema", "sent", "meant"),
    [
        (list_of(TEXT), '["a", "b"]', ["a", "b"]),
        (list_of(TEXT), json.dumps('["a"]'), ["a"]),
        (list_of(object_of(n=INT)), json.dumps(['{"n": "1"}']), [{"n": 1}]),
        (INT, "-5", -5),
        (BOOL, "True", True),
        ({"enum": [1, 2]}, "2", 2),
        (either(INT, NULL), "null", None),
        ({"type": "integer", "nullable": True}, "None", None),
        (object_of(False, a=INT, b=TEXT), {"a": "null", "b": None}, {}),
        (list_of(TEXT), "a b", ["a b"]),
        (list_of(TEXT), "5", ["5"]),
        (list_of(INT), "5", [5]),
        (list_of(object_of(n=INT)), '{"n": 1}', [{"n": 1}]),
        (list_of(INT), {"items": [1]}, [1]),
        (object_of(n=INT), {"arguments": '{"n": 1}'}, {"n": 1}),
        (object_of(n=INT), {"name": "ship", "parameters": {"n": 1}}, {"n": 1}),
        (object_of(n=INT), {"ship": {"n": 1}}, {"n": 1}),
        ({"type": "array", "prefixItems": [TEXT, INT]}, ["1", "1"], ["1", 1]),
        ({"allOf": [{"properties": {"n": INT}}, {"required": ["n"]}]}, {"n": "1"}, {"n": 1}),
        (TREE, {"kids": '[{"kids": {"n": "2"}}]'}, {"kids": [{"kids": [{"n": 2}]}]}),
    ],
)
def test_a_slip_with_one_reading_is_mended(schema, sent, meant):
    reading = mend(schema, sent, "ship")
    assert json.dumps(reading.value) == json.dumps(meant)
    assert reading.repairs


@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        (either(TEXT, list_of(INT)), "[1]"),
        (either(TEXT, NULL), "null"),
        (either(INT, list_of(TEXT)), "5"),
        (list_of(TEXT), "a, b"),
        (list_of(TEXT), "['a'"),
        (list_of(TEXT), ""),
        (list_of(TEXT), "null"),
        (list_of(TEXT), None),
        (list_of(list_of(INT)), [1, 2]),
        (list_of({}), {"items": [1]}),
        (TEXT, 7),
        (INT, "1.5"),
        (INT, "1,000"),
        (BOOL, "1"),
        (object_of(n=INT), {"n": None}),
        (object_of(False, id=INT), {"exclude": {"id": 5}}),
        (object_of(False, id=INT), {"other": None}),
        ({"$ref": "#"}, "1"),
    ],
)
def test_what_has_no_single_reading_is_left(schema, sent):
    assert mend(schema, sent, "ship") == (sent, ())


def test_each_repair_says_where():
    reading = mend(object_of(to=list_of(INT)), {"to": '["1"]'})
    assert reading.repairs == ("read the text as JSON at to", "read the text as JSON at to.0")


@pytest.mark.full
def test_unions_within_unions_end():
    branch = object_of(next={"$ref": "#"})
    value = "end"
    for _ in range(50):
        value = {"next": value}
    assert mend(either(branch, branch, branch), value) == (value, ())


keys = st.sampled_from(["a", "b", "value"])
schemas = st.recursive(
    st.sampled_from([TEXT, INT, BOOL, NULL, {}, {"enum": ["1", 2]}, {"type": ["number", "null"]}]),
    lambda inner: (
        inner.map(list_of)
        | st.builds(either, inner, inner)
        | st.builds(lambda r, f: object_of(r, **f), st.booleans(), st.dictionaries(keys, inner))
    ),
    max_leaves=5,
)
values = st.recursive(
    st.sampled_from([None, True, 2, 0.5, "a", "1", "null", "true"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(keys, inner) | inner.map(json.dumps)
    ),
    max_leaves=4,
)


@pytest.mark.full
@settings(repeatable, max_examples=300)
@given(schemas, values)
def test_a_valid_value_is_never_changed_and_a_changed_one_is_valid(schema, value):
    is_valid, before = Draft202012Validator(schema).is_valid, json.dumps(value)
    reading = mend(schema, value)

    assert json.dumps(value) == before
    assert bool(reading.repairs) == (json.dumps(reading.value) != before)
    assert not reading.repairs or (is_valid(reading.value) and not is_valid(value))


def encoded_at_random(data, value):
    if isinstance(value, list):
        value = [encoded_at_random(data, item) for item in value]
    elif isinstance(value, dict):
        value = {key: encoded_at_random(data, part) for key, part in value.items()}
    for _ in range(0 if isinstance(value, str) else data.draw(st.integers(0, 2))):
        value = json.dumps(value)
    return value


@pytest.mark.full
@repeatable
@given(st.data(), st.lists(st.tuples(st.text(), st.integers(), st.booleans()), max_size=3))
def test_any_parts_sent_as_text_are_read_back(data, rows):
    schema = object_of(rows=list_of(object_of(label=TEXT, n=INT, paid=BOOL)))
    meant = {"rows": [{"label": label, "n": n, "paid": paid} for label, n, paid in rows]}
    assert mend(schema, encoded_at_random(data, meant)).value == meant


def test_a_schema_is_mended_by_what_its_dialect_means():
    fields = {"to": {"type": "Object", "properties": None}, "note": {"type": "any"}}
    mended = mend({"properties": fields}, {"to": '{"city": "Ghent"}', "note": "[1]"})
    assert mended.value == {"to": {"city": "Ghent"}, "note": "[1]"}
