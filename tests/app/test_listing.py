"""`tasks` and `usage`, on tasks that have really run."""

import asyncio
import logging

import pytest

from callboard._operations.health import health_of
from callboard._operations.retention import purge
from callboard._operations.trends import trends_of
from callboard._tasks.listing import TaskFilter
from callboard.actors.index.builder import forget_tenant
from callboard.actors.index.pages import Pages
from callboard.bus.nats.streams import Streams
from callboard.contracts.errors import CallboardError
from callboard.contracts.usage import Usage
from support.statuses import status_of
from support.world import MODEL, PRICE, World, until, virtual

TEAM = {
    "models": {"default": MODEL | {"price": PRICE}, "big": MODEL | {"price": PRICE}},
    "agents": {"a": {}, "b": {"model": "big"}},
    "flows": {
        "main": {"value": 1},
        "failing": {"value": "{{ 1 / 0 }}"},
        "one": "a",
        "two": ["a", "b"],
    },
}


async def ids(client, *arguments, **filters):
    return [result.id for result in await client.tasks(*arguments, **filters)]


def by_key(totals):
    return {total.key: (total.tasks, total.usage) for total in totals}


def total_of(*results):
    return len(results), sum((result.usage for result in results), Usage())


async def test_a_router_indexes_by_itself_and_on_nats_polling_then_reads_few_statuses(
    nats_url, monkeypatch
):
    monkeypatch.setattr("callboard.actors.index.builder.LONGEST_TAIL", 0)
    read, get = set(), Streams._get

    async def counting(self, *arguments):
        stored = await get(self, *arguments)
        if stored and ".status.t" in stored.subject:
            read.add(stored.subject.rpartition(".")[2])
        return stored

    async with World(TEAM, bus=nats_url) as world:
        await world.bus.put_status(world.signed.latest(status_of("t-old", "running"), 1, {}))
        for number in range(300):
            await world.bus.put_status(world.signed.latest(status_of(f"t{number}"), 1, {}))
        [last] = await world.bus.list_status(["completed"], 1)

        async def is_indexed():
            return (await Pages(world.signed).root()).end == last.position

        await until(is_indexed)
        await world.stop()
        monkeypatch.setattr(Streams, "_get", counting)

        await health_of(world.service)
        assert await world.service.listing.unfinished() == ["t-old"]
        assert await ids(world.client, "running") == ["t-old"]
        assert await ids(world.client, "failed") == []
        assert [total.tasks for total in await world.client.usage()] == [301]

    assert 0 < len(read) < 10


async def test_the_cursor_leads_past_other_and_purged_tasks_to_an_old_match(bus, monkeypatch):
    monkeypatch.setattr("callboard._tasks.listing.MOST_EXAMINED", 4)
    async with World(TEAM, bus=bus) as world:
        for _ in range(5):
            await world.run()
        cutoff = world.bus.now()
        failed = await world.run(flow="failing")
        for _ in range(5):
            await world.run()
        assert (await purge(world.service, cutoff, dry_run=False)).tasks == 5

        found, cursor = await world.service.listing.page(TaskFilter("failed"), 100, None)
        while cursor is not None:
            page, cursor = await world.service.listing.page(TaskFilter("failed"), 100, cursor)
            found += page

    assert [status.task for status in found] == [failed.id]


@virtual
async def test_filters_combine_and_hold_for_tasks_that_no_router_has_opened():
    async with World(TEAM) as world:
        await world.run(id="old", session="chat")
        await asyncio.sleep(120)
        await world.run(id="theirs", session="chat", tenant="acme", flow="failing")
        await world.run(id="acme/lookalike")
        await world.stop()
        await world.submit(id="queued", tenant="acme")
        await world.submit(id="behind")
        client = world.client

        assert await ids(client, tenant="acme") == ["acme/queued", "acme/theirs"]
        assert await ids(client, limit=1, tenant="acme") == ["acme/queued"]
        assert await ids(client, session="chat") == ["old"]
        assert await ids(client, session="chat", tenant="acme") == ["acme/theirs"]
        assert await ids(client, session="acme/chat", flow="failing") == ["acme/theirs"]
        assert await ids(client, "completed", since="1m") == ["acme/lookalike"]
        assert await ids(client, "completed", since=600) == ["acme/lookalike", "old"]
        assert await ids(client, "failed", flow="main") == []


@pytest.mark.parametrize(
    ("method", "options", "said"),
    [
        ("tasks", {"status": "done"}, "one of running"),
        ("tasks", {"tenant": "a/b"}, "without / or @"),
        ("tasks", {"session": ""}, "session's name"),
        ("tasks", {"flow": "\ud800"}, "flow's name"),
        ("tasks", {"since": "yesterday"}, "not a duration"),
        ("usage", {"since": -1}, "not a duration"),
        ("usage", {"by": "week"}, "not by 'week'"),
    ],
)
@virtual
async def test_a_bad_filter_is_refused_with_its_cure(method, options, said):
    async with World(TEAM, start=False) as world:
        with pytest.raises(CallboardError, match=said):
            await getattr(world.client, method)(**options)


async def test_usage_equals_the_tasks_own_however_it_is_grouped_and_survives_a_purge(bus):
    async with World(TEAM, bus=bus) as world:
        one = await world.run(flow="one", tenant="bolt")
        two = await world.run("a longer input", flow="two", tenant="globex")
        free = await world.run(flow="failing")

        async def every_grouping():
            groupings = (None, "tenant", "flow", "agent", "model", "day")
            return {by: by_key(await world.client.usage(by)) for by in groupings}

        before, everything = await every_grouping(), total_of(one, two, free)
        assert everything[1].model_calls == 3 and everything[1].usd > 0
        assert before[None] == {None: everything}
        each = [total_of(one), total_of(two), total_of(free)]
        assert before["tenant"] == dict(zip(["bolt", "globex", None], each, strict=True))
        assert before["flow"] == dict(zip(["one", "two", "failing"], each, strict=True))
        agents = before["agent"]
        assert {name: tasks for name, (tasks, _) in agents.items()} == {"a": 2, "b": 1}
        assert before["model"] == {"default": agents["a"], "big": agents["b"]}
        for by in ("agent", "day"):
            assert sum((used for _, used in before[by].values()), Usage()) == everything[1]

        assert (await purge(world.service, float("inf"), dry_run=False)).tasks == 3
        assert await world.client.tasks() == []
        assert await every_grouping() == before

        await forget_tenant(world.signed, "bolt")
        erased, *others = await world.client.usage("tenant")
        assert erased.key.startswith("erased/") and erased.usage == one.usage
        assert [total.key for total in others] == ["globex", None]


@virtual
async def test_usage_goes_by_the_time_of_a_tasks_last_change():
    async with World(TEAM) as world:
        await world.run(flow="one")
        await asyncio.sleep(120)
        recent = await world.run("later", flow="two")

        assert by_key(await world.client.usage(since="1m")) == {None: total_of(recent)}
        assert [total.key for total in await world.client.usage("day")] == ["2027-01-15"]
        periods = (await trends_of(world.service, 60, 4)).total.periods
        assert [period.tasks for period in periods] == [0, 1, 0, 1]


@virtual
async def test_usage_says_when_it_leaves_out_a_damaged_status(caplog):
    async with World(TEAM, start=False) as world:
        sealed = world.signed.latest(status_of("t"), 1, {})
        await world.bus.put_status(sealed._replace(data=sealed.data.replace(b"main", b"mine")))

        with caplog.at_level(logging.WARNING):
            assert await world.client.usage() == []

    assert "leaves out 1 task" in caplog.text
