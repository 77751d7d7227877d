import datetime
import re
from dataclasses import dataclass

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard.contracts.errors import CallboardError
from callboard.contracts.values import MAX_VALUE_BYTES, MAX_VALUE_DEPTH, digest, key_of, plain


def refusal(value):
    with pytest.raises(CallboardError, match="The input") as caught:
        plain(value, "The input")
    return caught.value.code


def nested(depth):
    value = 1
    for level in range(depth):
        value = [value] if level % 2 else {"in": value}
    return value


def test_a_value_is_given_as_it_will_read_back():
    @dataclass
    class Line:
        sizes: tuple

    class Order(pydantic.BaseModel):
        due: datetime.date

    value = {1: Line((2, 3)), "order": Order(due="2030-01-02")}

    assert plain(value, "It") == {"1": {"sizes": [2, 3]}, "order": {"due": "2030-01-02"}}


@pytest.mark.full
def test_the_size_limit_is_exact():
    assert len(plain("x" * MAX_VALUE_BYTES, "It")) == MAX_VALUE_BYTES
    assert refusal("x" * (MAX_VALUE_BYTES + 1)) == "too_large"


def test_the_depth_limit_is_exact():
    assert plain(nested(MAX_VALUE_DEPTH), "It") == nested(MAX_VALUE_DEPTH)
    assert refusal(nested(MAX_VALUE_DEPTH + 1)) == "too_deep"


def test_a_value_that_holds_itself_is_too_deep():
    loop = []
    loop.append(loop)
    assert refusal(loop) == "too_deep"


def test_an_object_of_an_unknown_class_is_refused():
    assert refusal({"handle": object()}) == "not_json"


def test_a_digest_ignores_the_order_of_keys_and_nothing_else():
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})
    assert len({digest("ab", "c"), digest("a", "bc"), digest(1), digest("1")}) == 4


@pytest.mark.parametrize("id", ["ticket-17", "A_b", "7", "x" * 64])
def test_a_plain_id_is_its_own_key(id):
    assert key_of(id) == id


@pytest.mark.parametrize("id", ["a.b", "*", ">", "../x", "-f", "a\n", "é", "x" * 65])
def test_any_other_id_is_hashed(id):
    assert re.fullmatch(r"_[0-9a-f]{32}", key_of(id))


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(min_size=1))
def test_a_key_is_one_safe_token_that_no_other_id_can_spell(id):
    key = key_of(id)

    assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", key)
    assert key == id or key_of(key) != key
