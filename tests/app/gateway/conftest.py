import pytest

from support.gateway import Gateway

FLOWS = {"main": ["a"], "gated": [{"gate": "blocking"}], "plain": [{"value": "{{ input }}"}]}


@pytest.fixture
def team():
    return {"agents": {"a": {"instructions": "A", "history": 5}}, "flows": FLOWS}


@pytest.fixture
async def gateway(tmp_path, team):
    async with Gateway(tmp_path, team) as gateway:
        yield gateway


@pytest.fixture
async def idle(tmp_path, team):
    """No actor runs, so no task is ever opened."""
    async with Gateway(tmp_path, team, actors=False) as gateway:
        yield gateway
