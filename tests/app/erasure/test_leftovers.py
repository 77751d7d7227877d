"""Erasing what is out of the ordinary: agents that are gone, damage, and a session's last task."""

import asyncio

import pytest

from callboard import CallboardError
from callboard._operations.retention import purge
from callboard.actors.router import lifecycle
from callboard.actors.router.erasure import copies
from callboard.actors.router.erasure.retention import expire
from callboard.actors.router.session import turns
from callboard.bus.base import Latest, Removal
from callboard.contracts.routing import LANES
from callboard.contracts.status import Purged
from callboard.contracts.values import key_of
from support.erasure import TEAM, everything, script
from support.model_server import HANG
from support.stores import files_with
from support.wire import crash_before
from support.world import World, until, virtual

SECRET = "zq7secret"
RENAMED = {"agents": {"teller": {"instructions": "a"}}}


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(lifecycle, "GRACE_SECONDS", 0.1)


async def refusal_of(work):
    with pytest.raises(CallboardError) as raised:
        await work
    return raised.value


async def cancel(world, task):
    await world.client.cancel(task.id)
    assert (await world.result(task)).status == "cancelled"


async def damage_status(world, task, old, new):
    topic, status = key_of(task), await world.signed.status(task)
    sealed = await world.bus.get_status(topic)
    assert old in sealed
    await world.bus.shred(Removal(statuses=[topic]))
    await world.bus.put_status(Latest(topic, 2**53 + 2, status.label, sealed.replace(old, new)))


@pytest.mark.parametrize("how", ["id", "retention"])
@pytest.mark.parametrize("team", [RENAMED, TEAM], ids=["renamed", "stopped"])
async def test_a_task_whose_agent_is_gone_is_erased_with_its_work(store, monkeypatch, team, how):
    monkeypatch.setattr(copies, "HEAD_OF_WORK", 1)
    address, folder, _ = store
    async with World(TEAM, lambda _: HANG, bus=address, start=False) as world:
        await world.start("router", "watchdog")
        agent = await world.start("a")
        begun = await world.submit(SECRET, tenant="acme")
        await until(lambda: world.model.requests)
        await agent.stop()
        queued, other = await world.submit(SECRET, tenant="acme"), await world.submit("other")

        async def assignments():
            return len(await world.bus.queued("a", "work", 9))

        async def all_are_assigned():
            return await assignments() == 3

        await until(all_are_assigned)
        for task in (begun, queued):
            await cancel(world, task)
        await world.stop()
        world.edit(team)

        if how == "id":
            purged = await world.client_of("operator").purge(begun.id, queued.id)
            assert (purged.tasks, purged.kept) == (2, 0)
        else:
            await expire(world.signed, world.definition, 0)

        assert files_with(folder, SECRET) == [] and await assignments() == 1
        assert [each.id for each in await world.client.tasks()] == [other.id]


async def test_a_task_stays_while_an_agent_that_has_not_reported_is_alive(store, caplog):
    async with World(TEAM, lambda _: HANG, bus=store[0], start=False) as world:
        await world.start("router", "watchdog")
        agent = await world.start("a")
        task = await world.submit(SECRET, session="chat")
        await until(lambda: world.model.requests)
        agent.bus.commit = lambda *_: asyncio.Event().wait()
        await cancel(world, task)
        world.edit(RENAMED)
        client = world.client_of("operator")

        refusal = await refusal_of(client.purge(task.id))
        assert refusal.code == "unfinished" and "but a has not reported" in refusal.message
        assert await client.purge(session="chat") == Purged(kept=1)
        await expire(world.signed, world.definition, 0)
        assert "but a has not reported" in caplog.text

        await agent.stop()
        assert (await client.purge(task.id)).tasks == 1


@pytest.mark.parametrize("loses_heartbeats", [False, True])
@virtual
async def test_a_killed_agent_is_waited_for_and_starts_nothing_on_its_return(loses_heartbeats):
    async with World(TEAM | {"silence": 40}, lambda _: HANG, start=False) as world:
        await world.start("router", "watchdog")
        agent = await world.start("a")
        task = await world.submit(SECRET)
        await until(lambda: world.model.requests)
        await agent.stop()
        await cancel(world, task)
        if loses_heartbeats:
            await world.bus.shred(Removal(signals=["beat.a"]))
        await asyncio.sleep(20)
        assert (await refusal_of(world.client.purge(task.id))).code == "unfinished"

        await asyncio.sleep(21)
        assert (await world.client.purge(task.id)).tasks == 1
        await world.start("a")
        await asyncio.sleep(60)
        assert SECRET not in everything(world) and len(world.model.requests) == 1


@virtual
async def test_an_interrupted_erasure_still_empties_a_former_agents_inbox():
    async with World(TEAM | {"retention": 10}, script, start=False) as world:
        process = await world.start("router", "watchdog")
        task = await world.submit(SECRET)
        await asyncio.sleep(1)
        await cancel(world, task)
        crash_before(process, "shred", lambda removal: bool(removal.messages))
        await asyncio.wait([process.task])

        world.edit(RENAMED)
        await world.start("router", "watchdog")
        await asyncio.sleep(1)
        assert SECRET not in everything(world)
        assert not any([await world.bus.queued("a", lane, 9) for lane in LANES])


@pytest.mark.parametrize("damage", [(b'"operator"', b'"operatos"'), (b'{"signer"', b"?")])
async def test_a_damaged_status_stops_nothing_else_and_goes_by_its_id(store, caplog, damage):
    address, folder, _ = store
    async with World(TEAM, script, bus=address) as world:
        bad = await world.run(SECRET, id="bad", tenant="acme", session="chat")
        waiting = await world.run("wait", flow="gated")
        old = await world.run("old")
        await world.stop()
        await damage_status(world, bad.id, *damage)
        client = world.client

        assert [each.id for each in await client.tasks()] == [old.id, waiting.id]
        assert 'Task "acme/bad" is left out' in caplog.text
        assert await client.purge(tenant="acme") == Purged(kept=1)
        assert (await purge(world.service, world.bus.now(), dry_run=False)).tasks == 1
        await expire(world.signed, world.definition, 0)
        assert (await world.signed.status(old.id)).erased_at
        assert (await refusal_of(client.purge("bad", tenant="globex"))).code == "unknown_task"

        assert (await client.purge(bad.id)).tasks == 1
        assert files_with(folder, SECRET) == []
        await damage_status(world, bad.id, *damage)
        await client.purge(bad.id)
        assert (await refusal_of(client.task(bad.id).status())).code == "purged"

        await damage_status(world, waiting.id, *damage)
        assert (await refusal_of(client.purge(waiting.id))).code == "unfinished"
        world.tasks.remove(waiting.id)


async def test_a_session_is_found_after_older_than_has_removed_it(store, tmp_path):
    async with World(TEAM, script, bus=store[0], base=tmp_path) as world:
        await world.approve(await world.run(SECRET, flow="acting", session="chat"))
        await world.run("last", session="chat")
        await world.stop()
        await purge(world.service, world.bus.now(), dry_run=False)
        assert files_with(tmp_path / "work", SECRET)

        await world.client.purge(session="chat")

        assert files_with(tmp_path / "work", SECRET) == []
        assert b"chat" not in (await world.bus.read("tombstone.task0"))[0].data


@pytest.mark.parametrize("how", ["id", "session", "age"])
async def test_a_sessions_next_task_does_not_wait_for_one_that_was_purged(store, monkeypatch, how):
    monkeypatch.setattr(turns, "STRAGGLER_SECONDS", 3600)
    async with World(TEAM, script, bus=store[0]) as world:
        first = await world.run(SECRET, session="chat")

        async def has_left():
            return not await world.bus.peek("router", "resume", 1)

        await until(has_left)
        await world.stop()
        second = await world.submit("next", session="chat")

        if how == "age":
            await purge(world.service, world.bus.now(), dry_run=False)
        else:
            await (
                world.client.purge(first.id) if how == "id" else world.client.purge(session="chat")
            )

        await world.start()
        assert (await asyncio.wait_for(world.result(second), 30)).output == "re next"
        assert (SECRET in str(world.model.requests[-1])) == (how == "age")
