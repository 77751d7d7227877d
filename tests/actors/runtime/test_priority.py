"""Urgent work gets the next free slot, and low work never starves."""

import asyncio

import pytest

from callboard.contracts.values import key_of
from support.world import World, until, user, virtual


def team(**keys):
    return {"agents": {"a": {"instructions": "a", "concurrency": 2}}} | keys


async def slowly(request):
    await asyncio.sleep(1)
    return "ok"


def order(world):
    return [user(request) for request in world.model.requests]


async def submit(world, priority, count):
    return [await world.submit(priority, priority=priority) for _ in range(count)]


@pytest.mark.full
@pytest.mark.parametrize("keys", [{}, {"budget": {"tokens": 5000}}])
@pytest.mark.parametrize(
    ("backlog", "urgent"), [("low", "normal"), ("low", "high"), ("normal", "high")]
)
@virtual
async def test_a_task_overtakes_a_backlog_of_lower_priority(backlog, urgent, keys):
    async with World(team(**keys), slowly) as world:
        await submit(world, backlog, 60)
        await asyncio.sleep(5.5)
        before = len(order(world))
        await world.run(urgent, priority=urgent)

        # With a budget, an assignment gives up its first slot to borrow.
        assert order(world).index(urgent) - before <= (4 if keys else 1)


@pytest.mark.full
@virtual
async def test_a_backlog_is_overtaken_after_the_router_restarts():
    async with World(team(), slowly, start=False) as world:
        first = await world.start("router", "synthesizer", "watchdog")
        await world.start("a")
        await submit(world, "low", 200)
        await asyncio.sleep(2)
        await first.stop()
        await world.start("router", "synthesizer", "watchdog")
        await asyncio.sleep(2.5)
        before = len(order(world))
        await world.run("normal")

        assert order(world).index("normal") - before <= 1


@pytest.mark.full
@pytest.mark.parametrize("flood", ["normal", "high"])
@virtual
async def test_low_work_gets_a_share_under_a_flood(flood):
    async with World(team(), slowly) as world:
        await submit(world, "low", 30)
        await submit(world, flood, 100)
        await until(lambda: len(order(world)) >= 60)

        assert 8 <= order(world)[10:60].count("low") <= 20


@pytest.mark.full
@virtual
async def test_urgent_work_keeps_to_the_concurrency_and_does_not_hold_up_a_cancel():
    running, most = set(), []

    async def script(request):
        running.add(id(request))
        most.append(len(running))
        try:
            await asyncio.sleep(100)
        finally:
            running.discard(id(request))
        return "ok"

    async with World(team(), script) as world:
        first, *rest = await submit(world, "high", 10)
        await asyncio.sleep(1)
        await first.cancel()
        await asyncio.sleep(1)

        assert (await first.status()).status == "cancelled"
        assert {(await world.result(task)).status for task in rest} == {"completed"}
        assert max(most) == 2


@virtual
async def test_priority_holds_in_the_queue_for_a_models_concurrency():
    spec = {"agents": {"a": {"instructions": "a"}}, "model": {"concurrency": 1}}
    async with World(spec, slowly) as world:
        await submit(world, "low", 30)
        await asyncio.sleep(2.5)
        before = len(order(world))
        await world.run("normal")

        assert order(world).index("normal") == before


async def test_a_task_overtakes_a_backlog_on_a_real_bus(bus):
    go = asyncio.Event()

    async def script(request):
        await go.wait()
        await asyncio.sleep(0.02)
        return "ok"

    async with World(team(), script, bus=bus) as world:
        await submit(world, "low", 40)
        await until(lambda: len(order(world)) == 2)
        tasks = [*await submit(world, "normal", 1), *await submit(world, "high", 1)]
        for task in tasks:
            await until(lambda task=task: world.bus.get_status(key_of(task.id)))
        go.set()
        for task in tasks:
            await world.result(task)

        assert max(order(world).index("normal"), order(world).index("high")) < 10
