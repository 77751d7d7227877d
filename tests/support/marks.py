import pytest


def only_in_full(values):
    """Further values of a parameter, which a quick run leaves out."""
    return [pytest.param(value, marks=pytest.mark.full) for value in values]
