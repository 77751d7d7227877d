import asyncio

import pytest

from callboard.bus.concurrency import as_chore, background
from callboard.bus.virtual_time import run_in_virtual_time, within_limit
from support.world import World, virtual

DAY = 86400


async def tick(times):
    while True:
        await asyncio.sleep(1)
        times.append(asyncio.get_running_loop().time())


async def chore(times):
    with as_chore():
        await tick(times)


@virtual
async def test_chores_run_only_around_other_timers_which_ring_on_time():
    (loop := asyncio.get_running_loop()).skip_idle_time(30)
    async with background(chore(times := [])):
        for day in (14, 365):
            await asyncio.sleep(day * DAY - loop.time())
            assert loop.time() == pytest.approx(day * DAY, abs=0.01)

    near = [sum(abs(time - day * DAY) < 32 for time in times) for day in (0, 14, 365)]
    assert sum(near) == len(times) and min(near) >= 29


@virtual
async def test_a_timer_that_is_no_chore_is_never_skipped():
    asyncio.get_running_loop().skip_idle_time(30)
    async with background(tick(times := [])):
        await asyncio.sleep(1000.5)

    assert len(times) == 1000


@pytest.mark.parametrize("endless", [tick, chore])
def test_work_that_never_ends_meets_the_limit(endless):
    async def main():
        asyncio.get_running_loop().skip_idle_time(30)
        await within_limit(endless([]), 3600)

    with pytest.raises(TimeoutError, match="had not ended"):
        run_in_virtual_time(main())


@pytest.mark.full
@virtual
async def test_a_team_has_no_chore_that_keeps_a_year_from_being_skipped():
    team = {"agents": {"a": {"instructions": "A"}}, "flows": {"main": [{"sleep": "365d"}, "a"]}}
    async with World(team | {"retention": "30d"}) as world:
        first = await world.submit(session="s")
        assert (await world.run(session="s")).status == "completed"
        world.tasks.remove(first.id)

    # Chores run for some minutes around each of the watchdog's looks at a long alarm.
    loop = asyncio.get_running_loop()
    assert loop.time() > 730 * DAY and loop.time() - loop.skipped_seconds < 2 * 3600
