"""The team file's `retention`."""

import asyncio

import pytest

from callboard import CallboardError
from callboard._operations.retention import purge
from callboard.actors.router.erasure import retention
from callboard.contracts import messages as m
from callboard.contracts.models import ModelReply
from support.erasure import TEAM, everything, script
from support.stores import files_with
from support.wire import message, put, sealed
from support.world import World, until, virtual

SECRET = "zq7secret"
KEEPING = TEAM | {"retention": "10m", "silence": "10m"}


async def code_for(world, id):
    try:
        return (await world.client.task(id).status()).status
    except CallboardError as error:
        return error.code


@pytest.mark.full
@virtual
async def test_old_tasks_go_then_their_tombstones_and_the_id_is_free_again(tmp_path):
    async with World(KEEPING, script, base=tmp_path) as world:
        await world.approve(await world.run(SECRET, id="old", flow="acting", session="chat"))
        waiting = await world.run("wait", flow="gated")
        await put(world, "router", SECRET.encode())
        await asyncio.sleep(590)
        assert await code_for(world, "old") == "completed"

        await asyncio.sleep(60)
        assert await code_for(world, "old") == "purged"
        assert SECRET not in everything(world) and not files_with(tmp_path, SECRET)
        await asyncio.sleep(3500)
        assert await code_for(world, "old") == "purged"

        await asyncio.sleep(200)
        assert await code_for(world, "old") == "unknown_task"
        assert "old" not in str((world.broker.logs, world.broker.statuses, world.broker.inboxes))
        assert (await world.run("anew", id="old", session="chat")).output == "re anew"
        assert (await world.approve(waiting)).output == "re wait"


@pytest.mark.full
@virtual
async def test_a_session_in_use_loses_only_its_old_exchanges_and_takes_an_id_again():
    async with World(KEEPING, script) as world:
        await world.run(SECRET, id="old", session="chat")
        for n in range(11):
            await asyncio.sleep(400)
            await world.run(f"turn {n}", session="chat")

        assert (await world.run("anew", id="old", session="chat")).output == "re anew"
        said = [each["content"] for each in world.model.requests[-1]["messages"][1::2]]
        assert said == ["turn 9", "turn 10", "anew"] and SECRET not in everything(world)


@pytest.mark.full
@virtual
async def test_a_tombstone_stays_while_a_duplicate_waits_in_an_inbox():
    async with World(KEEPING, script, start=False) as world:
        await world.start("router", "watchdog", "a")
        await world.run(id="old")
        await asyncio.sleep(700)  # A duplicate that came before the erasure would be erased too.
        copy = message("router", "b", m.Assign("again", 9), task="old", step="0-0-a0")
        await put(world, "b", sealed(world, "router", copy, time=world.bus.now()))
        await asyncio.sleep(4300)
        assert await code_for(world, "old") == "purged"

        await world.start("b")
        await asyncio.sleep(100)
        assert (await code_for(world, "old"), len(world.model.requests)) == ("unknown_task", 1)


@pytest.mark.full
@virtual
async def test_usage_outlasts_the_tombstones_and_a_purged_tenants_name_does_not():
    async with World(KEEPING, script) as world:
        for tenant in ("leaver", "stayer"):
            await world.run(id="t", tenant=tenant, flow="wide")
        groupings = (None, "flow", "agent", "model", "day", "tenant")
        *sums, tenants = [await world.client.usage(by) for by in groupings]

        await world.client.purge(tenant="leaver")
        assert [await world.client.usage(by) for by in groupings] == [*sums, tenants]

        await asyncio.sleep(5000)
        assert await code_for(world, "stayer/t") == "unknown_task"
        assert [await world.client.usage(by) for by in groupings[:-1]] == sums
        erased, stayer = await world.client.usage("tenant")
        assert (erased.key[:7], erased.usage, stayer) == ("erased/", tenants[0].usage, tenants[1])
        assert "leaver" not in str((world.broker.logs, world.broker.statuses, world.broker.blobs))


async def test_retention_clears_a_real_stores_bytes_and_tombstones(store, tmp_path, monkeypatch):
    address, folder, _ = store
    monkeypatch.setattr(retention, "LATEST_COPY_SECONDS", 0)
    async with World(TEAM | {"retention": "2s"}, script, bus=address, base=tmp_path) as world:
        asked = await world.run(SECRET, id="old", flow="acting", session="chat")
        await until(lambda: files_with(folder, SECRET))
        await world.client.approve(asked.id)

        async def is_gone():
            return await code_for(world, "old") == "unknown_task"

        await until(is_gone)
        assert files_with(tmp_path, SECRET) == []
        await world.client.submit("anew", id="old", flow="gated")
        assert (await world.result(world.client.task("old"))).status == "waiting"


def test_a_retention_must_be_a_duration():
    with pytest.raises(CallboardError, match="retention"):
        World(TEAM | {"retention": "soon"})


def quota_journals(world):
    return [name for name, log in world.broker.logs.items() if name.endswith(".quota") and log]


@pytest.mark.full
@pytest.mark.parametrize("chore", [{"retention": "10m"}, {}])
@virtual
async def test_a_quotas_journal_stays_until_its_period_is_over_so_nothing_is_refunded(chore):
    quotas = {"tenant": {"tokens": 1000, "per": "hour"}}
    team = TEAM | chore | {"silence": "10m", "quotas": quotas, "model": {"max_output_tokens": 600}}

    async def pass_time(seconds):
        await asyncio.sleep(seconds)
        if not chore:
            await purge(world.service, world.bus.now(), dry_run=False)

    async with World(team, lambda _: ModelReply("ok", output_tokens=600)) as world:
        assert (await world.run(tenant="acme")).status == "completed"
        await world.client.purge(tenant="acme")
        await pass_time(3000)
        assert (await world.run(tenant="acme")).error.code == "quota_exhausted"

        await pass_time(4400)
        assert quota_journals(world) == []
        assert (await world.run(tenant="acme")).status == "completed"
