from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.contracts.durations import seconds_of
from support.properties import seeded

UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


@seeded
@given(st.integers(0, 36_500), st.sampled_from(["", " ", "\u00a0"]), st.sampled_from([*UNITS]))
def test_a_duration_is_its_number_of_units(number, space, unit):
    assert seconds_of(f"{number}{space}{unit}") == pytest.approx(number * UNITS[unit])


@seeded
@given(st.floats(0, 1e9).map(abs))
def test_a_number_is_that_many_seconds(seconds):
    assert seconds_of(seconds) == seconds


@seeded
@given(st.text("09.e+-smhd ") | st.floats() | st.integers())
def test_a_duration_is_never_negative_or_endless(written):
    with suppress(ValueError):
        assert 0 <= seconds_of(written) <= 36_500 * 86400


@pytest.mark.parametrize("written", ["1,5h", "2M", "1h30m", True, None, "9" * 400])
def test_what_is_unclear_is_not_a_duration(written):
    with pytest.raises(ValueError, match="duration"):
        seconds_of(written)
