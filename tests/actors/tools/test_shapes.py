from datetime import date

import pytest
from pydantic import BaseModel, ConfigDict, Field

from callboard.actors.tools.shapes import JsonShape, ReportOutput
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.errors import CallboardError

INTENT = {
    "type": "object",
    "required": ["intent"],
    "properties": {"intent": {"$ref": "#/$defs/intent"}, "tags": {"type": "array", "default": []}},
    "$defs": {"intent": {"enum": ["refund", "other"]}},
}


def test_a_model_checks_json_and_fills_defaults():
    class Trip(BaseModel):
        model_config = ConfigDict(strict=True)
        start: date = Field(alias="from")
        seats: int = 1

    assert TypeShape(Trip).check({"from": "2025-01-02"}) == {"from": "2025-01-02", "seats": 1}


def test_a_report_has_four_fields():
    report = TypeShape(ReportOutput).check({"summary": "Fine.", "confidence": 0.5})
    assert report == {"summary": "Fine.", "refs": [], "confidence": 0.5, "unresolved": []}


def test_a_json_schema_fills_defaults_and_names_the_wrong_field():
    shape = JsonShape(INTENT)
    assert shape.check({"intent": "refund"}) == {"intent": "refund", "tags": []}
    with pytest.raises(ValueError, match=r"intent: 'x' is not one of \['refund', 'other'\]"):
        shape.check({"intent": "x"})


@pytest.mark.parametrize("shape", [TypeShape(list[int]), JsonShape({"items": {"type": "integer"}})])
def test_an_error_stays_short_however_much_is_wrong(shape):
    with pytest.raises(ValueError, match=r"^0: .*integer.*and more$") as caught:
        shape.check(["x" * 10_000] * 100)
    assert len(str(caught.value)) < 600


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "strng"}, "type: 'strng'"),
        ({"items": {"$ref": "#/$defs/gone"}}, "no part '#/$defs/gone'"),
        ({"$schema": 5}, "not a JSON Schema"),
    ],
)
def test_a_bad_schema_is_refused_at_once(schema, cause):
    with pytest.raises(CallboardError) as caught:
        JsonShape(schema)
    assert cause in caught.value.message


def test_a_schema_elsewhere_is_not_fetched(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(CallboardError, match="nothing is fetched"):
        JsonShape({"$ref": (tmp_path / "other.json").as_uri()})


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
NUMBER = {"type": "number"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"$ref": "#/$defs/n", "nullable": True, "$defs": {"n": NUMBER}}, None, "b"),
        ({"properties": {"a": {"required": True}, "b": {"required": False}}}, {"a": 1}, {"b": 1}),
        ({"type": "Object", "properties": None, "required": ["a", "a"]}, {"a": 1}, {}),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"items": [NUMBER], "additionalItems": False}, [1], [1, 2]),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"type": "string", "format": "no-such-format"}, "a", 1),
        ({"$ref": "#/$defs/n", "maximum": 1, "$defs": {"n": NUMBER}}, 1, 2),
        (DRAFT_7 | {"$ref": "#/definitions/n", "maximum": 1, "definitions": {"n": NUMBER}}, 2, "a"),
        ({"items": {"$ref": "#/x/a~1b%20c/0"}, "x": {"a/b c": [NUMBER]}}, [1], ["a"]),
        (
            {"$id": "urn:a", "items": {"$ref": "#n"}, "$defs": {"a": NUMBER | {"$anchor": "n"}}},
            [1],
            [""],
        ),
        ({"items": {"$ref": "#/$defs/n", "$defs": {"n": NUMBER}}}, [1], ["a"]),
        ({"properties": {"nullable": NUMBER, "$ref": NUMBER}}, {"$ref": 1}, {"nullable": None}),
        (
            {"patternProperties": {r"^\p{Lu}": NUMBER}, "additionalProperties": False},
            {"É": 1},
            {"é": 1},
        ),
    ],
)
def test_a_schema_of_any_dialect_is_read_as_its_author_meant(schema, good, bad):
    shape = JsonShape(schema)
    assert shape.check(good) == good
    with pytest.raises(ValueError, match=r"\w"):
        shape.check(bad)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\p{L} ]+$", "Łódź", "Łódź 1"),
        (r"^\d+$", "12", "١٢"),
        (r"^\d+$", "12", "12\n"),
        (r"^[\w-.]+$", "a-b.c", "é"),
        (r"^[+-\w]+$", "+-a", "/"),
        (r"^[^\W\d]+$", "a_", "a1"),
        (r"\bé", "aé", " é"),
        (r"^a.b$", "a b", "a\rb"),
        (r"^a[^]b$", "a\nb", "ab"),
        (r"^(?<x>.)\k<x>$", "aa", "ab"),
        (r"^\u{1F600}\uD83D\uDE00\u00e9\cJ$", "😀😀é\n", "😀"),
        (r"^/a/{e}[$.]\${2}$", "/a/{e}$$$", "/a/x$$$"),
        (r"(?i)^[[:alpha:]]+\z", "aB", "a1"),
        (r"(?m)^b$", "a\nb\nc", "ab"),
    ],
)
def test_a_pattern_is_read_as_javascript_reads_it(pattern, good, bad):
    shape = JsonShape({"pattern": pattern})
    assert shape.check(good) == good
    with pytest.raises(ValueError, match="does not match"):
        shape.check(bad)


@pytest.mark.full
def test_a_pattern_that_backtracks_without_end_refuses_the_value():
    with pytest.raises(ValueError, match="takes too long"):
        JsonShape({"pattern": "^(a|aa)+$"}).check("a" * 200 + "!")


@pytest.mark.parametrize(
    ("anchor", "child"),
    [
        ({"$dynamicAnchor": "node"}, {"$dynamicRef": "#node"}),
        ({"$recursiveAnchor": True}, {"$recursiveRef": "#"}),
    ],
)
def test_a_schema_that_extends_a_tree_holds_for_its_children_too(anchor, child):
    tree = {"$id": "tree", **anchor, "properties": {"child": child}}
    named = {"$id": "urn:named", **anchor, "$ref": "#/$defs/tree", "required": ["name"]}
    shape = JsonShape(named | {"$defs": {"tree": tree}})

    assert shape.check({"name": "a", "child": {"name": "b"}})
    with pytest.raises(ValueError, match="child: 'name' is a required"):
        shape.check({"name": "a", "child": {}})
