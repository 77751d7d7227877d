import gc
import json
import tracemalloc
import weakref
from copy import deepcopy

import msgspec
import pytest

from callboard.contracts.large import LARGE_BYTES, copy_of_state, decode_shared, parsed_size


@pytest.mark.full
def test_a_large_value_is_parsed_once_while_in_use_and_then_freed():
    data = json.dumps(["x" * LARGE_BYTES]).encode()
    value = decode_shared(data)
    assert decode_shared(bytes(bytearray(data))) is value

    gone = weakref.ref(value)
    del value
    gc.collect()
    assert gone() is None


def test_a_copy_of_an_actors_state_shares_a_large_value_and_a_users_copy_does_not():
    state = {"input": decode_shared(json.dumps(["x" * LARGE_BYTES]).encode()), "seen": []}
    ours, theirs = copy_of_state(state), deepcopy(state)

    assert ours == theirs == state
    assert ours["input"] is state["input"] and ours["seen"] is not state["seen"]
    assert theirs["input"] is not state["input"]


@pytest.mark.full
@pytest.mark.parametrize(
    "item", [{"a": 1}, [], [[9000]], 9000, 0.5, "ab", {"id": 9000, "name": "ab", "score": 0.5}]
)
def test_the_estimate_is_near_what_parsing_takes(item):
    data = msgspec.json.encode([item] * 20_000)
    tracemalloc.start()
    try:
        value = msgspec.json.decode(data)
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert len(value) == 20_000
    assert 0.6 < parsed_size(data) / taken < 2


def test_punctuation_in_text_is_not_counted_however_it_is_escaped():
    texts = ['{[,"\\' * LARGE_BYTES, "\\", '"{']

    assert parsed_size(msgspec.json.encode(texts)) == parsed_size(b'["", "", ""]')
