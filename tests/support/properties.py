"""What the property tests share: a fixed seed, JSON values, and ways to damage one."""

from copy import deepcopy

from hypothesis import settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def json_values(keys=None, texts=None):
    numbers = st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False)
    return st.recursive(
        st.none() | st.booleans() | numbers | (st.text(max_size=8) if texts is None else texts),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(st.text(max_size=4) if keys is None else keys, inner, max_size=3)
        ),
        max_leaves=6,
    )


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@st.composite
def mangled(draw, original):
    """The JSON value with a part or two removed, or replaced by anything."""
    value = deepcopy(original)
    for _ in range(draw(st.integers(1, 2))):
        if places := list(_places(value)):
            parent, key = places[draw(st.integers(0, len(places) - 1))]
            if draw(st.booleans()):
                parent[key] = draw(json_values())
            else:
                del parent[key]
    return value


@st.composite
def spliced(draw, original):
    """The bytes with a few of them replaced by a few others."""
    start = draw(st.integers(0, len(original)))
    debris = st.binary(max_size=4) | st.sampled_from([b'"', b"1e999", b"\\ud800", b"[" * 2000])
    return original[:start] + draw(debris) + original[start + draw(st.integers(0, 8)) :]
