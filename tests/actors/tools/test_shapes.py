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
