"""Whatever a model or its server writes, it is understood or refused."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.actors.models.chat.replies import StreamedCompletion, read_reply
from callboard.actors.models.failures import CallFailure
from callboard.actors.models.output import ReasoningFilter, find_json
from callboard.contracts.models import ModelReply
from support.properties import json_values, mangled, seeded

AWKWARD = ["{", "}", "[", "]", '"', "\\", "```", "\n", "<think>", "</think>", " ", "a", ":", "1"]
awkward = st.lists(st.sampled_from(AWKWARD), max_size=12).map("".join)
objects = st.dictionaries(st.text("ab", max_size=2), json_values(texts=awkward), min_size=1)
WRAPPINGS = ["%s", "```json\n%s\n```", "Here it is: %s. Done [1].", "<think>{no}</think>\n%s"]
CALL = {"index": 0, "id": "c", "function": {"name": "track", "arguments": '{"id": 1}'}}
DELTA = {"content": "Hi", "tool_calls": [CALL], "reasoning_details": [{"index": 0, "text": "Hm"}]}
CHUNK = {"choices": [{"delta": DELTA, "finish_reason": "stop"}], "usage": {"prompt_tokens": 3}}


@pytest.mark.full
@seeded
@given(objects, st.sampled_from(WRAPPINGS), st.sampled_from([None, 2]))
def test_json_is_found_in_whatever_it_is_wrapped(value, wrapping, indent):
    assert find_json(wrapping % json.dumps(value, indent=indent)) == value


@seeded
@given(awkward | st.text())
def test_any_text_gives_json_that_can_be_stored_or_a_reason(text):
    try:
        value = find_json(text)
    except ValueError as error:
        assert str(error).startswith("The reply ")
    else:
        assert msgspec.json.decode(msgspec.json.encode(value)) == value


@pytest.mark.full
@seeded
@given(st.lists(awkward, max_size=5))
def test_the_text_that_is_shown_does_not_depend_on_how_it_was_cut(pieces):
    text = "".join(pieces)

    assert "".join(map(ReasoningFilter().feed, text)) == ReasoningFilter().feed(text)
    assert "".join(map(ReasoningFilter().feed, pieces)) == ReasoningFilter().feed(text)


@pytest.mark.full
@seeded
@given(st.lists(mangled(CHUNK), max_size=3))
def test_a_stream_of_mangled_chunks_gives_a_reply_or_a_trouble(chunks):
    completion = StreamedCompletion()
    for chunk in chunks:
        completion.add(chunk)

    assert isinstance(read_reply(completion.whole(), 300, 50), ModelReply | CallFailure)
