import pytest

from support.remote import FakeRemote


@pytest.fixture
def remote(monkeypatch):
    return FakeRemote(monkeypatch)
