import json

import msgspec
import pytest

from callboard.actors.models.local import chat, grammar
from callboard.contracts.errors import CallboardError

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"function": {"name": name}} for name in ("weather", "clock")]


def prompt(messages=HELLO, **fields):
    return chat.to_prompt(msgspec.convert({"messages": messages, **fields}, chat.Request))


def test_calls_and_results_become_alternating_turns():
    calls = [{"id": tool["function"]["name"][0], **tool} for tool in TOOLS]
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c", "content": "Noon"},
        {"role": "tool", "tool_call_id": "w", "content": "Rain"},
    ]

    turns = prompt(messages, tools=TOOLS).messages

    assert [turn["role"] for turn in turns] == ["system", "user", "assistant", "user"]
    assert turns[0]["content"].startswith("Be brief.\n\nYou have these tools:\n- weather")
    assert turns[2]["content"].startswith('{"name": "weather", "arguments": {}}')
    assert turns[3]["content"] == "Result of clock:\nNoon\n\nResult of weather:\nRain"


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ("auto", ["weather", "clock", "answer"]),
        ("required", ["weather", "clock"]),
        (TOOLS[1], ["clock"]),
        ("none", []),
    ],
)
def test_tool_choice_narrows_the_grammar(choice, allowed):
    rules = prompt(tools=TOOLS, tool_choice=choice).grammar or ""

    assert [word for word in ("weather", "clock", "answer") if word in rules] == allowed


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "low", "tools": TOOLS}, False),
        ({"reasoning_effort": "low", "response_format": {"type": "json_object"}}, False),
    ],
)
def test_a_model_thinks_only_if_asked_and_not_held_to_a_grammar(fields, thinks):
    assert prompt(**fields).thinks is thinks


def test_choosing_a_tool_that_is_not_offered_is_refused():
    with pytest.raises(CallboardError, match="not in tools"):
        prompt(tools=TOOLS[:1], tool_choice=TOOLS[1])


@pytest.mark.parametrize(
    ("text", "finish", "content"),
    [
        ('{"answer": "a\\n}"}', "stop", "a\n}"),
        ('{"answer": "It is ra', "length", "It is ra"),
        ('{"answer": "Rain"}', "length", "Rain"),
        ('{"answer": ', "length", ""),
        ('{"name": "weather", "arguments": {"ci', "length", ""),
    ],
)
def test_an_answer_is_unwrapped_and_a_cut_call_is_no_call(text, finish, content):
    reply = chat.to_reply(prompt(tools=TOOLS), text, finish, "id")

    assert reply == ({"role": "assistant", "content": content}, finish)


def test_an_answer_with_a_schema_stays_json():
    asked = prompt(tools=TOOLS, response_format={"type": "json_object"})

    message, _ = chat.to_reply(asked, '{"answer": {"a": 1}}', "stop", "id")

    assert message["content"] == '{"a": 1}'


def test_only_objects_that_name_their_properties_are_closed():
    named = {"type": "object", "properties": {"a": {}}}
    free = {"type": "object"}

    result = grammar.closed({"type": "object", "properties": {"named": named, "free": free}})

    assert result["properties"] == {"named": named | {"additionalProperties": False}, "free": free}


def test_a_property_called_title_is_still_described():
    schema = {"title": "Book", "properties": {"title": {"title": "Title", "type": "string"}}}

    assert json.loads(grammar.describe(schema)) == {"properties": {"title": {"type": "string"}}}
