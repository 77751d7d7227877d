import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard.contracts.conversation import Exchange
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.task import ItemsListed
from callboard.contracts.large import LARGE_BYTES
from callboard.contracts.messages import AgentMessage, Decide, Submit
from callboard.contracts.packing import (
    INLINE_PAYLOAD_BYTES,
    INLINE_VALUE_BYTES,
    MAX_PAYLOAD_BYTES,
    pack,
    read_preamble,
    unpack,
)
from callboard.contracts.versions import Versioned

sizes = st.sampled_from([INLINE_VALUE_BYTES - 2, INLINE_VALUE_BYTES, INLINE_PAYLOAD_BYTES, 300_000])
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.builds(lambda character, size: character * size, st.sampled_from('aé"\0'), sizes),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["blobs", "blob", "at", "task", ""]), inner, max_size=3)
    ),
    max_leaves=4,
)
bodies = st.builds(
    Submit,
    values,
    metadata=st.dictionaries(st.text(), values, max_size=2),
    history=st.lists(st.builds(Exchange, values, values), max_size=2).map(tuple),
) | st.builds(Decide, st.just("q"), st.just("approve"), values | st.just(msgspec.UNSET))


class Listed(Versioned, frozen=True):
    task: str
    events: tuple[ItemsListed, ...]


def message_with(body):
    return AgentMessage(
        version=1,
        id="operator/1",
        task="t",
        step="task",
        sender="operator",
        receiver="router",
        body=body,
        trace_id="1" * 32,
        span_id="2" * 16,
        time=1.5,
    )


def packed(body):
    blobs = {}
    return pack(message_with(body), blobs), blobs


def unpacked(payload, blobs):
    return unpack(payload, read_preamble(payload), blobs, msgspec.json.Decoder(AgentMessage))[0]


@pytest.mark.full
@settings(derandomize=True, deadline=None, database=None)
@given(bodies)
def test_any_message_comes_back_whole_from_a_small_payload(body):
    payload, blobs = packed(body)

    assert len(payload) <= MAX_PAYLOAD_BYTES
    assert unpacked(payload, blobs) == message_with(body)


@pytest.mark.full
@settings(derandomize=True, deadline=None, database=None)
@given(bodies)
def test_the_way_that_saves_memory_packs_the_same_bytes(body):
    blobs = {}

    assert (pack(message_with(body), blobs, may_be_huge=True), blobs) == packed(body)


def test_a_large_value_that_a_message_repeats_is_parsed_once():
    value = ["x" * LARGE_BYTES]
    body = unpacked(*packed(Submit(value, history=(Exchange(value, value),)))).body

    assert body.input == value
    assert body.input is body.history[0].input is body.history[0].output


def test_the_items_of_a_map_are_the_same_copy_as_its_input():
    value, blobs = ["x" * LARGE_BYTES], {}
    sent = unpacked(*packed(Submit(value))).body.input
    payload = pack(Listed("t", (ItemsListed("task", value),)), blobs)

    entry, _ = unpack(payload, read_preamble(payload), blobs, msgspec.json.Decoder(Listed))
    assert entry.events[0].items is sent


def test_a_large_value_of_the_wrong_type_is_still_refused():
    with pytest.raises(msgspec.ValidationError):
        unpacked(*packed(Submit("hi", metadata=["x" * LARGE_BYTES])))


def test_a_value_that_looks_like_a_reference_stays_a_value():
    lookalike = {"blobs": [{"at": ["body", "input"], "blob": "0" * 32}]}
    payload, blobs = packed(Submit(lookalike))

    assert blobs == {}
    assert unpacked(payload, blobs).body.input == lookalike


def test_a_payload_of_many_small_parts_becomes_one_blob():
    body = Submit("now", history=tuple(Exchange(n, "x" * 1000) for n in range(300)))
    payload, blobs = packed(body)

    assert [moved.at for moved in read_preamble(payload).blobs] == [()]
    assert unpacked(payload, blobs).body == body


@pytest.mark.parametrize("fault", ["missing", "altered"])
def test_a_damaged_blob_is_named(fault):
    payload, blobs = packed(Submit("x" * 100_000))
    [(name, data)] = blobs.items()

    with pytest.raises(CallboardError, match=f"{name} is {fault}"):
        unpacked(payload, {name: data.replace(b"x", b"y", 1)} if fault == "altered" else {})
