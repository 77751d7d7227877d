"""Many tasks sleep for long, and the rest of the team does not notice."""

import asyncio

import pytest

from callboard.actors.runtime.worker import Worker
from callboard.actors.watchdog import pacing
from callboard.contracts.routing import LANES
from support.world import World, until, virtual

HOUR, DAY = 3600, 86_400
TEAM = {
    "agents": {"a": {"instructions": "a"}},
    "flows": {
        "main": [{"sleep": {"until": "input"}}],
        "parcel": [{"wait": "parcel", "timeout": "14d"}],
    },
}


async def alarms(world, lanes=LANES):
    return sum([sum(await world.bus.depth("watchdog", lane)) for lane in lanes])


async def sleeper(world, seconds, **options):
    task = await world.submit(world.bus.now() + seconds, **options)

    async def is_asleep():
        return (await task.status()).wakes_at

    await until(is_asleep)
    return task


@pytest.mark.parametrize("days", [0.01, 3, 365, 10**6])
def test_an_alarm_comes_back_seldom_and_is_never_postponed_past_its_time(days):
    now, due, looks = 0.0, days * DAY, 0
    while now < min(due, 365 * DAY):
        seconds = pacing.postponement(0, due, now)
        now, looks = now + seconds, looks + 1

    assert now <= due
    assert looks <= 6
    assert pacing.postponement(0, due, due / 2) * 10**9 < 2**62


@virtual
async def test_long_alarms_are_kept_apart_from_short_ones():
    async with World(TEAM) as world:
        for seconds in (60, DAY, 365 * DAY):
            await sleeper(world, seconds)

        assert [await alarms(world, [lane]) for lane in ("work", "control")] == [1, 2]


@virtual
async def test_the_alarm_of_a_task_that_ended_early_goes_long_before_it_is_due():
    async with World(TEAM) as world:
        ended, _ = await world.run(flow="parcel"), await world.run(flow="parcel")
        result = await world.result(await world.client.signal(ended.id, "parcel", "here"))
        assert result.output == "here"
        assert await alarms(world) == 2
        await world.stop()
        await asyncio.sleep(HOUR)
        await world.start()
        await asyncio.sleep(10)

        assert await alarms(world) == 1


@virtual
async def test_sleepers_that_wake_at_once_wait_for_the_router_and_a_short_timer_does_not(
    monkeypatch,
):
    monkeypatch.setattr(pacing, "BURST", 4)
    monkeypatch.setattr("callboard.actors.runtime.inbox.MOST_CONTROL", 4)
    async with World(TEAM, start=False) as world:
        await world.start("router")
        tasks = [await sleeper(world, 400) for _ in range(30)]
        await sleeper(world, 1, id="short")
        await world.stop()
        await asyncio.sleep(500)
        await world.start("watchdog")
        await asyncio.sleep(3)

        rung = await world.bus.peek("router", "control", 100)
        assert 4 <= len(rung) <= 13
        assert any(b'"task":"short"' in each for each in rung)
        await world.start("router")
        assert {(await world.result(task)).status for task in tasks} == {"completed"}


@virtual
async def test_a_router_takes_only_so_many_rung_timers_at_once(monkeypatch):
    monkeypatch.setattr("callboard.actors.runtime.inbox.MOST_CONTROL", 3)
    monkeypatch.setattr("callboard.actors.runtime.inbox.CONTROL_BATCH", 2)
    async with World(TEAM, start=False) as world:
        await world.start("router")
        tasks = [await sleeper(world, 100) for _ in range(20)]
        await world.stop()
        await world.start("watchdog")
        await asyncio.sleep(110)
        handle, gate = Worker.handle, asyncio.Event()

        async def held_up(*arguments):
            await gate.wait()
            await handle(*arguments)

        monkeypatch.setattr(Worker, "handle", held_up)
        await world.start("router")
        await asyncio.sleep(1)

        assert await world.bus.depth("router", "control") == (16, 4)
        gate.set()
        assert {(await world.result(task)).status for task in tasks} == {"completed"}
