"""What is polled costs the same however many tasks have been stored."""

import pytest

from callboard._operations.health import health_of
from callboard._operations.retention import purge
from callboard.bus.nats.streams import Streams
from support.world import World

TEAM = {"agents": {"a": {}}, "flows": {"main": {"value": 1}, "failing": {"value": "{{ 1 / 0 }}"}}}


@pytest.fixture(autouse=True)
def _small_bounds(monkeypatch):
    monkeypatch.setattr("callboard._operations.health.STATUSES_EXAMINED", 4)
    monkeypatch.setattr("callboard._tasks.listing.MOST_EXAMINED", 4)
    monkeypatch.setattr("callboard.bus.nats.streams.READERS", 1)


async def test_on_nats_polling_does_not_read_back_through_every_status(nats_url, monkeypatch):
    read, scan = set(), Streams.scan

    async def counting(self, subject, *arguments, **named):
        found = await scan(self, subject, *arguments, **named)
        read.update(each.subject for each in found if subject == "status.*")
        return found

    async with World(TEAM, bus=nats_url) as world:
        for _ in range(40):
            await world.run()
        monkeypatch.setattr(Streams, "scan", counting)

        await health_of(world.service)
        for state in ("running", "waiting", "failed"):
            await world.service.listing.page(state, None, 100, None)

    assert 0 < len(read) < 30


async def test_the_cursor_leads_past_other_and_purged_tasks_to_an_old_match(bus):
    async with World(TEAM, bus=bus) as world:
        for _ in range(5):
            await world.run()
        cutoff = world.bus.now()
        failed = await world.run(flow="failing")
        for _ in range(5):
            await world.run()
        assert (await purge(world.service, cutoff, dry_run=False)).tasks == 5

        found, cursor = await world.service.listing.page("failed", None, 100, None)
        while cursor is not None:
            page, cursor = await world.service.listing.page("failed", None, 100, cursor)
            found += page

    assert [status.task for status in found] == [failed.id]
