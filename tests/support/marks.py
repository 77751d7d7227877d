import pytest


def only_in_full(values):
    """Further values of a parameter, which a quick run leaves out."""
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


BUSES = [*only_in_full(["sqlite"]), "nats"]
"""For a test of both real buses. Many other quick tests run on SQLite, which is the default."""
