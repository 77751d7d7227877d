import json

import jsonschema
import pytest

from callboard.actors.models import fitting
from callboard.actors.models.formats import can_be_strict, wrapped
from callboard.actors.models.output import (
    ReasoningFilter,
    find_json,
    looks_like_tool_call,
    without_reasoning,
)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (' "Lyon" ', "Lyon"),
        ("Here:\n```json\n7\n```\nDone.", 7),
        ('```json {"n": 1} ```', {"n": 1}),
        ('See [1] :-[ and {this}. {"n": "}"} Bye [2]', {"n": "}"}),
        ('Maybe {"n": 100}\n</think>\n{"n": 2}', {"n": 2}),
        ('{"tag": "a </think> b"}', {"tag": "a </think> b"}),
        ('Here: {"tag": "a </think> b"}. Done.', {"tag": "a </think> b"}),
        ('```json\n"a </think> b"\n```', "a </think> b"),
        ('Maybe {"n": 100}</think>{"n": "</think>"}', {"n": "</think>"}),
        ('{"n": "two\nlines"}', {"n": "two\nlines"}),
        ('{"n": "\\ud83d"}', {"n": "\ufffd"}),
        ("The list: [1, [2], 3].", [1, [2], 3]),
    ],
)
def test_json_is_found_behind_wrapping(text, value):
    assert find_json(text) == value


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "empty"),
        ("Lyon", "no JSON"),
        ('{"a": {"n": 1}, "b": ', "not valid JSON"),
        ('[{"n": 1}, {"n"', "not valid JSON"),
        ("[1, [2], 3", "not valid JSON"),
        ('{"n": NaN}', "not valid JSON"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_broken_json_is_explained_and_never_half_read(text, reason):
    with pytest.raises(ValueError, match=reason):
        find_json(text)


@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        ('```json\n{"name": "track", "arguments": {"id": 1}}\n```', True),
        ("<function=track>{}</function>", True),
        ('track(id="7")', True),
        ('{"name": "track", "length": 400}', False),
        ('{"name": "other", "arguments": {}}', False),
        ("track (the tool) found it", False),
    ],
)
def test_a_call_written_as_text_is_recognised(text, is_call):
    assert looks_like_tool_call(text, ["track"]) is is_call


@pytest.mark.parametrize("size", [1, 2, 5, 100])
@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\n<think>a < b</think>\n\nLyon <b>", "Lyon <b>"),
        ("<thinking>Hm", ""),
        ("<b>Lyon</b>", "<b>Lyon</b>"),
        ("Use <think>and</think> tags", "Use <think>and</think> tags"),
    ],
)
def test_reasoning_is_hidden_however_a_stream_is_cut(text, answer, size):
    shown = ReasoningFilter()
    assert "".join(shown.feed(text[at : at + size]) for at in range(0, len(text), size)) == answer
    assert without_reasoning(text) == answer


def test_a_wrapped_schema_keeps_its_references():
    tree = {
        "type": "array",
        "items": {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/leaf"}]},
        "$defs": {"leaf": {"type": "integer"}},
    }
    validator = jsonschema.Draft202012Validator(wrapped(fitting.output(json.dumps(tree))))
    assert validator.is_valid({"value": [1, [2]]})
    assert not validator.is_valid({"value": [1, ["2"]]})


@pytest.mark.parametrize(
    ("inner", "strict"),
    [
        ({"type": "array", "items": {"type": "string"}}, True),
        ({"type": "array"}, False),
        ({"type": "string", "default": ""}, False),
        ({"type": "object"}, False),
        ({"type": "object", "properties": {"a": {}}, "additionalProperties": False}, False),
    ],
)
def test_strict_is_asked_for_only_where_it_would_be_accepted(inner, strict):
    assert can_be_strict(wrapped(inner)) is strict
