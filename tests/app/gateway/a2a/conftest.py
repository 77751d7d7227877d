import pytest

from support.a2a_caller import Peer, shop


@pytest.fixture
async def gateway(tmp_path):
    async with shop(tmp_path) as gateway:
        yield gateway


@pytest.fixture
async def peer(gateway):
    return await Peer.of(gateway)
