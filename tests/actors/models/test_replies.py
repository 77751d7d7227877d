import pytest

from callboard.actors.models.chat.replies import StreamedCompletion, read_reply
from callboard.contracts.models import ToolCall


def read(finish="stop", usage=None, **message):
    completion = {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}
    return read_reply(completion, 300, 50)


def call(name=None, arguments=None, **more):
    return {"function": {"name": name, "arguments": arguments}, **more}


def streamed(*deltas):
    completion = StreamedCompletion()
    for delta in deltas:
        completion.add({"choices": [{"delta": delta}]})
    return read_reply(completion.whole(), 300, 50)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ({"id": 1}, {"id": 1}),
        ('"{\\"id\\": 1}"', {"id": 1}),
        ("", {}),
        (None, {}),
        ("null", {}),
        ('{"id": ', '{"id": '),
        ([1], "[1]"),
    ],
)
def test_arguments_are_an_object_or_the_text_as_written(written, arguments):
    assert read(tool_calls=[call("track", written)]).calls == (ToolCall("track", arguments),)


def test_arguments_lost_to_the_limit_do_not_pass_for_none():
    assert read("length", tool_calls=[call("purge", "")]).calls == (ToolCall("purge", ""),)


@pytest.mark.parametrize("call_id", ["", "same", None])
def test_calls_are_kept_apart_whatever_their_ids(call_id):
    assert len(read(tool_calls=[call("track", "{}", id=call_id)] * 2).calls) == 2


def test_a_control_token_is_cut_from_a_name_on_the_record():
    reply = read(tool_calls=[call("track<|end|>x", "{}")])
    assert reply.calls[0].name == "track"
    assert "track<|end|>x" in reply.repairs[0]


def test_a_providers_own_fields_are_kept_and_out_of_the_text():
    reply = read(
        content=[{"type": "thinking", "text": "Hm"}, {"type": "text", "text": "Lyon"}],
        role="assistant",
        refusal=None,
        reasoning_content="Hm",
        tool_calls=[call("track", "{}", id="c", index=0, seal={"a": "b"})],
    )
    assert (reply.text, reply.extra) == ("Lyon", {"reasoning_content": "Hm"})
    assert reply.calls[0].extra == {"seal": {"a": "b"}}


@pytest.mark.parametrize(
    ("usage", "output_tokens"),
    [
        ({"completion_tokens": 40, "completion_tokens_details": {"reasoning_tokens": 30}}, 40),
        ({"completion_tokens": 10, "completion_tokens_details": {"reasoning_tokens": 30}}, 40),
        ({"completion_tokens": 10, "total_tokens": 45}, 40),
    ],
)
def test_reasoning_counts_as_output_once(usage, output_tokens):
    assert read(usage={"prompt_tokens": 5, **usage}).output_tokens == output_tokens


@pytest.mark.parametrize("usage", [None, "?", {"prompt_tokens": 0, "completion_tokens": -3}])
def test_missing_usage_is_estimated_within_the_reservation(usage):
    reply = read(usage=usage, content="x" * 9000)
    assert (reply.estimated, reply.input_tokens, reply.output_tokens) == (True, 100, 50)


def test_a_reply_eaten_by_reasoning_is_cut_off_and_charged():
    reply = read("length", content="<think>Let me")
    assert (reply.text, reply.cut_off, reply.output_tokens) == ("", True, 50)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"index": 0, "id": "a"}, {"index": 1, "id": "b"}),
        ({"index": 0, "id": "a"}, {"index": 1, "id": "a"}),
        ({"index": 0, "id": "a"}, {"index": 0, "id": "b"}),
        ({"index": 0, "id": ""}, {"index": 0, "id": ""}),
        ({"id": "a"}, {"id": "b"}),
        ({}, {}),
    ],
)
def test_streamed_calls_are_told_apart(first, second):
    pieces = [call("track", '{"n"', **first), call(None, ": 1}", index=first.get("index"))]
    pieces.append(call("track", '{"n": 2}', **second))
    reply = streamed(*({"tool_calls": [piece]} for piece in pieces))
    assert reply.calls == (ToolCall("track", {"n": 1}), ToolCall("track", {"n": 2}))


def test_interleaved_calls_that_repeat_their_names_stay_whole():
    pieces = [("a", '{"n"', 0), ("b", '{"n"', 1), ("a", ": 1}", 0), ("b", ": 2}", 1)]
    reply = streamed(*({"tool_calls": [call(n, text, index=i)]} for n, text, i in pieces))
    assert reply.calls == (ToolCall("a", {"n": 1}), ToolCall("b", {"n": 2}))


def test_streamed_extra_fields_are_put_together():
    reply = streamed(
        {"reasoning_content": "H", "channel": "x", "blocks": [{"index": 0, "text": "H"}]},
        {"reasoning_content": "m", "channel": "x", "blocks": [{"index": 0, "text": "m"}]},
    )
    blocks = [{"index": 0, "text": "Hm"}]
    assert reply.extra == {"reasoning_content": "Hm", "channel": "x", "blocks": blocks}
