"""A process never acts on what a later release wrote, unless it can read all that matters."""

import asyncio

import msgspec
import pytest

from callboard._operations.health import health_of
from callboard._operations.retention import purge
from callboard.contracts import messages as m
from callboard.contracts.errors import CallboardError
from callboard.contracts.signing import read_envelope
from callboard.contracts.values import sha256
from callboard.contracts.versions import VERSION
from support.model_server import HANG
from support.wire import dead_letters, message, put, sealed
from support.world import World, until, virtual

TEAM = {"agents": {"a": {"instructions": "a"}}}
GATED = {**TEAM, "flows": {"main": [{"gate": "blocking"}, "a"]}}
SUBMIT = message("operator", "router", m.Submit("go"), task="other")
RESULT = message("a", "router", m.Finished("completed", "early"), step="0-0-a0")
LATER = VERSION + 1


async def upgrades(world):
    health = await health_of(world.service)
    assert not (health.ok and health.upgrades)
    return [(each.actor, each.reads, each.needs) for each in health.upgrades]


async def append_as_a_later_release(world, **changes):
    subject = "journal.router.task0.task"
    last = await world.bus.read_last(subject)
    entry = msgspec.json.decode(read_envelope(last.data).payload)
    kept = {name: entry[name] for name in ("version", "task", "actor", "instance", "time", "owner")}
    entry = kept | {"seq": entry["seq"] + 1, "previous": sha256(last.data)} | changes
    data = world.keys.signer("router").seal("entry", msgspec.json.encode(entry))
    await world.bus.append(subject, last.position, data)
    world.tasks.clear()


async def test_a_later_message_waits_and_health_names_the_upgrade(bus):
    async with World(TEAM, bus=bus) as world:
        newer = sealed(world, "operator", SUBMIT, version=LATER, body={"type": "novelty"})
        assert await upgrades(world) == []
        await put(world, "router", newer)

        async def was_read():
            return await upgrades(world) or await dead_letters(world, "router")

        assert (await world.run()).status == "completed"
        await until(was_read)
        assert await upgrades(world) == [("router", VERSION, LATER)]
        assert await world.bus.peek("router", "work", 9) == [newer]
        assert await dead_letters(world, "router") == []


@virtual
async def test_health_names_the_upgrade_with_no_actor_running():
    async with World(TEAM, start=False) as world:
        await put(world, "router", sealed(world, "operator", SUBMIT, version=LATER + 4))

        assert await upgrades(world) == [("router", VERSION, LATER + 4)]


@pytest.mark.parametrize("size", [1, 40_000])
@pytest.mark.parametrize(("optional", "status"), [([], "running"), (["novelty"], "completed")])
@virtual
async def test_an_actors_unknown_field_waits_unless_it_is_optional(optional, status, size):
    async with World(TEAM, lambda _: HANG) as world:
        task = await world.submit()
        await until(lambda: world.model.requests)
        body = {"type": "finished", "status": "completed", "output": "x" * size}
        body["report"] = {"serial": 9, "novelty": True}
        await put(world, "router", sealed(world, "a", RESULT, body=body, optional=optional))
        await asyncio.sleep(60)

        assert (await task.status()).status == status
        assert len(await world.bus.peek("router", "work", 9)) == (status == "running")
        assert await dead_letters(world, "router") == []


@virtual
async def test_a_clients_unknown_field_is_named_in_the_log_and_kept_in_the_record(caplog):
    async with World(TEAM) as world:
        body = {"type": "submit", "input": {"novelty": 1}, "deadline": 5}
        await put(world, "router", sealed(world, "operator", SUBMIT, body=body))

        assert (await world.client.task("other").result()).status == "completed"
        assert "'body.deadline'" in caplog.text
        assert '"deadline":5' in (await world.record("other")).router[0].heard.proof


@pytest.mark.parametrize(
    "changes", [{"version": LATER, "events": [{"type": "novelty.v1"}]}, {"novelty": True}]
)
@virtual
async def test_a_later_journal_is_left_for_a_newer_replica_and_is_not_called_damaged(
    changes, caplog
):
    async with World(GATED) as world:
        await world.run()
        await append_as_a_later_release(world, **changes)
        await world.client.approve("task0")
        await asyncio.sleep(60)

        assert await upgrades(world) == [("router", VERSION, LATER)]
        assert (world.model.requests, "damaged" in caplog.text) == ([], False)
        with pytest.raises(CallboardError, match="Upgrade callboard") as raised:
            await world.record("task0")
        assert raised.value.code == "too_new"


@virtual
async def test_purge_keeps_a_task_whose_journals_it_cannot_all_find():
    async with World(TEAM) as world:
        await world.run()
        await append_as_a_later_release(world, version=LATER)

        totals = await purge(world.service, world.bus.now() + 1, dry_run=False)

        assert (totals.tasks, totals.kept) == (0, 1)
