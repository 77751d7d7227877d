import asyncio

import pytest

from callboard._operations.health import health_of
from callboard.contracts.models import ModelFault
from support.model_server import HANG
from support.wire import put
from support.world import World, until, virtual

TEAM = {"agents": {"a": {"concurrency": 1, "retries": 0}}}


async def health(world):
    found = await health_of(world.service)
    return found, {actor.name: actor for actor in found.actors}


async def test_health_counts_replicas_queues_and_dead_letters(bus):
    async with World(TEAM, lambda _: HANG, bus=bus) as world:
        second = await world.start("a")
        for _ in range(5):
            await world.submit()
        await put(world, "router", b"nonsense")

        async def settled():
            found, actors = await health(world)
            return (actors["a"].busy, len(found.dead_letters)) == (2, 1)

        await until(settled)
        found, actors = await health(world)
        assert (found.ok, actors["a"].replicas, actors["a"].queued) == (True, 2, 3)
        assert (actors["router"].dead_letters, found.dead_letters[0].code) == (1, "malformed")

        await world.stop()

        async def gone():
            return not any(actor.replicas for actor in (await health(world))[0].actors)

        await until(gone)
        assert second.task.done()
        assert not (await health(world))[0].ok


@virtual
async def test_health_shows_an_open_breaker_even_with_no_watchdog_running():
    async with World(TEAM, lambda _: ModelFault("exhausted", "No credit.")) as world:
        await world.run()
        await asyncio.sleep(1)
        assert (await health(world))[0].breakers == {"model:default": "open"}

        await world.stop()
        await asyncio.sleep(20)
        found, _ = await health(world)
        assert (found.ok, found.breakers) == (False, {"model:default": "open"})


@virtual
async def test_a_task_is_overdue_only_when_nothing_can_move_it(monkeypatch):
    monkeypatch.setattr(World, "slow_heartbeats", False)
    async with World(TEAM, lambda _: HANG) as world:
        late, stuck = await world.submit(deadline=400), await world.submit()
        await asyncio.sleep(300.5)
        assert (await health(world))[0].overdue == []

        await world.stop()
        await asyncio.sleep(200)
        reasons = {task.id: task.reason for task in (await health(world))[0].overdue}
        assert "deadline" in reasons[late.id]
        assert "no replica of a" in reasons[stuck.id]


@virtual
async def test_an_old_question_is_seen_to_be_overdue_behind_many_finished_tasks():
    flows = {"main": "a", "gated": [{"gate": "blocking", "timeout": 400}, "a"]}
    async with World(TEAM | {"flows": flows}) as world:
        asking = await world.run(flow="gated")
        for _ in range(5):
            await world.run()
        await world.stop()
        await asyncio.sleep(500)

        assert [task.id for task in (await health(world))[0].overdue] == [asking.id]


@pytest.mark.full
@virtual
async def test_health_shows_the_teams_quota_and_names_it_while_it_is_spent():
    async with World(TEAM | {"quotas": {"team": {"tokens": 600, "per": "hour"}}}) as world:
        usage = (await world.run()).usage
        await asyncio.sleep(1)
        found, _ = await health(world)
        assert found.ok and found.quota.spent["tokens"] == usage.input_tokens + usage.output_tokens

        while (await world.run()).status == "completed":
            pass
        found, _ = await health(world)
        assert (found.ok, [each.kind for each in found.problems]) == (False, ["quota_spent"])

        await asyncio.sleep(3600)
        found, _ = await health(world)
        assert found.ok and found.quota.spent["tokens"] == 0


@virtual
async def test_health_names_a_task_whose_journal_is_damaged_until_it_is_restored():
    async with World(TEAM | {"flows": {"main": [{"gate": "blocking"}, "a"]}}) as world:
        waiting = await world.run(id="t")
        await world.stop()
        log = world.broker.logs["journal.router.t.task"]
        sound, log[0] = log[0], log[0]._replace(data=log[0].data.replace(b'"go"', b'"no"'))
        await world.client.approve(waiting.waiting_for[0].id)
        world.slow_heartbeats = False
        await world.start()
        await asyncio.sleep(5)

        [problem] = [each for each in (await health(world))[0].problems if each.kind == "damaged"]
        assert problem.subject == "router" and "task 't'" in problem.cause

        log[0] = sound
        await asyncio.sleep(90)
        assert (await world.client.task("t").status()).status == "completed"
        assert (await health(world))[0].ok
