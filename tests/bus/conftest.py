from contextlib import AsyncExitStack

import pytest

from callboard.bus.address import open_bus


@pytest.fixture
async def connect(tmp_path):
    """Opens another connection to one SQLite store."""
    async with AsyncExitStack() as stack:

        async def connect():
            bus = await open_bus(str(tmp_path / "store.db"), "team", "test", patient=True)
            stack.push_async_callback(bus.close)
            return bus

        yield connect
