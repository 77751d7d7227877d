"""The wall clock jumps by an hour, on every machine or on one, and no task fails for it."""

import asyncio

import pytest

from callboard.contracts.events.assignment import ModelAnswered
from callboard.contracts.events.task import AlarmRang
from callboard.contracts.models import ModelFault
from support.model_server import calls, echo
from support.world import World, in_turn, until, virtual

TEAM = {"agents": {"a": {"instructions": "a", "retries": 0}}}
either_way = pytest.mark.parametrize("seconds", [3600, -3600], ids=["forwards", "backwards"])
anywhere = pytest.mark.parametrize("where", ["everywhere", "a", "router", "watchdog"])


async def start_apart(world, where):
    """Starts each actor on a machine of its own. Returns the buses whose clock is to jump."""
    buses = {name: (await world.start(name)).bus for name in ("a", "router", "watchdog")}
    return [buses[where]] if where in buses else [world.bus, *buses.values()]


def jump(buses, seconds):
    for bus in buses:
        bus.clock_error_seconds += seconds


async def code_of_a_run(world):
    result = await world.run()
    await asyncio.sleep(0.2)
    return result.error.code if result.error else "ok"


@pytest.mark.full
@either_way
@anywhere
@virtual
async def test_a_jump_is_neither_working_time_nor_silence(seconds, where):
    replies = in_turn(calls(("look", {})), "done")

    async def slow(request):
        await asyncio.sleep(100)
        return replies(request)

    team = {
        "agents": {"a": {"instructions": "a", "tools": ["look"]}},
        "tools": {"look": {"python": lambda: "found", "effect": "read"}},
    }
    async with World(team, slow, start=False) as world:
        buses = await start_apart(world, where)
        task = await world.submit()
        await until(lambda: world.model.requests)
        jump(buses, seconds)

        assert (await world.result(task)).output == "done"
        answers = await world.events(task.id, ModelAnswered)
        assert [round(answer.seconds) for answer in answers] == [100, 100]
        assert len(await world.events(task.id, AlarmRang)) <= 200


@pytest.mark.full
@either_way
@anywhere
@virtual
async def test_a_breaker_that_was_open_closes_after_its_cooldown_and_can_open_again(seconds, where):
    def down(request):
        return ModelFault("transient", "HTTP 503")

    async with World(TEAM, down, start=False) as world:
        buses = await start_apart(world, where)
        assert [await code_of_a_run(world) for _ in range(4)][-1] == "breaker_open"
        jump(buses, seconds)
        world.model.script = echo
        await asyncio.sleep(61)
        assert await code_of_a_run(world) == "ok"
        await asyncio.sleep(world.processes[0].host.presence.beat_seconds)
        assert [await code_of_a_run(world) for _ in range(3)] == ["ok"] * 3

        if where == "everywhere":
            world.model.script = down
            assert [await code_of_a_run(world) for _ in range(4)][-1] == "breaker_open"


@either_way
@virtual
async def test_an_agent_that_dies_at_a_jump_is_still_found_silent(seconds):
    async with World(TEAM, start=False) as world:
        buses = await start_apart(world, "everywhere")
        await asyncio.sleep(1)
        await world.processes[0].stop()
        jump(buses, seconds)
        began = world.bus.monotonic()

        assert await code_of_a_run(world) == "unavailable"
        assert world.bus.monotonic() - began < 3 * world.definition.spec.silence


@pytest.mark.full
@either_way
@pytest.mark.parametrize(("outage", "waited"), [(300, 300), (9999, 600)], ids=["ends", "lasts"])
@virtual
async def test_a_jump_neither_uses_up_nor_stretches_the_wait_for_an_outage(seconds, outage, waited):
    async with World(TEAM | {"breaker": {"max_wait": "10m"}}, start=False) as world:
        buses = await start_apart(world, "everywhere")
        assert await code_of_a_run(world) == "ok"
        began, fault = world.bus.monotonic(), ModelFault("transient", "HTTP 503", cause="down")
        world.model.script = lambda r: fault if world.bus.monotonic() < began + outage else echo(r)
        tasks = [await world.submit(f"row {n}") for n in range(5)]
        await asyncio.sleep(100)
        jump(buses, seconds)

        for task in tasks:
            assert ((await world.result(task)).status == "completed") == (outage == 300)
            assert waited <= world.bus.monotonic() - began < waited + 150


@virtual
async def test_an_answer_before_a_jump_back_does_not_put_an_outage_down_to_the_input():
    async with World(TEAM | {"breaker": {"max_wait": "10m"}}, start=False) as world:
        buses = await start_apart(world, "everywhere")
        assert await code_of_a_run(world) == "ok"
        await asyncio.sleep(5)
        jump(buses, -3600)
        end, fault = world.bus.monotonic() + 100, ModelFault("transient", "HTTP 500")
        world.model.script = lambda request: fault if world.bus.monotonic() < end else echo(request)

        assert await code_of_a_run(world) == "ok"


@virtual
async def test_a_deadline_is_a_date_so_a_jump_can_pass_it():
    async def slow(request):
        jump([world.bus, world.processes[0].bus], 3600)
        await asyncio.sleep(1)
        return "done"

    async with World(TEAM, slow) as world:
        assert (await world.run(deadline="10m")).error.code == "deadline"
