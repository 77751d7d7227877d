import gc

import pytest

from callboard._process import YOUNG_OBJECTS, prepare_process


@pytest.mark.parametrize(("before", "after"), [(700, YOUNG_OBJECTS), (123, 123), (0, 0)])
def test_a_programs_own_threshold_for_collecting_garbage_is_kept(before, after):
    original = gc.get_threshold()
    gc.set_threshold(before)
    try:
        prepare_process()
        assert gc.get_threshold() == (after, *original[1:])
    finally:
        gc.set_threshold(*original)
