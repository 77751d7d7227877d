"""A function agent stays suspended between its requests, and a replay goes the same way."""

import asyncio
import itertools
import random
from contextvars import ContextVar
from datetime import UTC, datetime
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel

from callboard import Agent, Context, Team, Tool, ToolError
from callboard.actors.agent.effects import KEPT_SECONDS
from support.model_server import HANG
from support.world import World, until, virtual


def team(lead, *tools, effect="read"):
    names = [tool.__name__ for tool in tools]
    return {
        "tools": {tool.__name__: {"python": tool, "effect": effect} for tool in tools},
        "agents": {
            "lead": {"python": lead, "tools": names, "delegates": "aide"},
            "aide": {"instructions": "A", "timeout": "1h"},
        },
        "flows": {"main": "lead"},
    }


def double(n: int):
    return 2 * n


async def restart(world):
    await world.stop()
    await world.start()


@pytest.mark.parametrize("effect", ["read", "once"])
async def test_calls_in_sequence_start_the_function_once(bus, effect):
    starts = []

    async def lead(count, context: Context):
        starts.append(count)
        return sum([await context.call("double", n=n) for n in range(count)])

    async with World(team(lead, double, effect=effect), bus=bus) as world:
        assert (await world.run(20)).output == 380
    assert starts == [20]


@pytest.mark.parametrize("deps", [None, "pool"])
async def test_each_run_starts_it_once_with_its_own_variables(bus, deps):
    starts, who = [], ContextVar("who")

    async def lead(count, context: Context):
        starts.append(who.get())
        first = [await context.call("double", n=n) for n in range(count)]
        await context.wait("go")
        return sum(first + [await context.call("double", n=n) for n in range(count)])

    tools = [Tool("double", python=double, effect="read")]
    shop = Team(f"t{uuid4().hex}", agents=[Agent("lead", python=lead, tools=tools)])
    who.set("first")
    assert (await shop.run(10, id="t", bus=bus, deps=deps)).status == "waiting"
    async with shop.connect(bus) as client:
        await client.signal("t", "go")
    who.set("second")
    assert (await shop.run(10, id="t", bus=bus, deps=deps)).output == 180
    assert starts == ["first", "second"]


@pytest.mark.full
@virtual
async def test_replicas_that_take_turns_each_start_it_at_most_once():
    starts = []

    async def lead(count, context: Context):
        starts.append(count)
        return sum([await context.call("double", n=n) for n in range(count)])

    async with World(team(lead, double, effect="once")) as world:
        await world.start("lead")
        assert (await world.run(30)).output == 870
    assert len(starts) <= 2


@virtual
async def test_after_a_long_wait_it_is_unwound_and_then_replayed():
    log = []

    async def lead(input, context: Context):
        log.append("start")
        try:
            return await context.ask("aide", input)
        finally:
            log.append("end")

    async with World(team(lead), lambda _: asyncio.sleep(KEPT_SECONDS + 60, "late")) as world:
        assert (await world.run()).output == "late"
    assert log == ["start", "end", "start", "end"]


@virtual
async def test_a_cancel_unwinds_a_suspended_function():
    seen = []

    async def lead(input, context: Context):
        try:
            await context.ask("aide", input)
        finally:
            seen.append(context.cancelled.is_set())

    async with World(team(lead), lambda _: HANG) as world:
        task = await world.submit()
        await until(lambda: world.model.requests)
        await task.cancel()
        assert (await world.result(task)).status == "cancelled"
        assert seen == [True]


@virtual
async def test_a_timeout_around_a_request_does_not_change_the_course():
    async def lead(input, context: Context):
        try:
            return await asyncio.wait_for(context.ask("aide", input), 1)
        except TimeoutError:
            return await context.call("double", n=1)

    async with World(team(lead, double), lambda _: asyncio.sleep(9, "slow")) as world:
        assert (await world.run()).output == "slow"


@pytest.mark.parametrize("seed", range(8))
@virtual
async def test_branches_end_in_the_same_order_after_a_kill(seed):
    orders, chance = [], random.Random(seed)

    async def slow(n: int):
        await asyncio.sleep(chance.random())
        return n

    async def lead(input, context: Context):
        order = []

        async def branch(n):
            for _ in range(1 + n % 3):
                await context.call("slow", n=n)
            order.append(n)

        await asyncio.gather(*map(branch, random.Random(seed).sample(range(6), 6)))
        orders.append(order)
        await context.wait("go")
        return await context.ask("aide", order)

    async with World(team(lead, slow)) as world:
        await world.result(task := await world.submit())
        await restart(world)
        await world.client.signal(task.id, "go")
        assert (await world.result(task)).status == "completed"
    assert orders == [orders[0]] * 2


@virtual
async def test_a_branch_that_slept_between_effects_is_waited_for_in_a_replay():
    async def lead(input, context: Context):
        async def late():
            await asyncio.sleep(20)
            return await context.call("double", n=2)

        async def busy():
            return [await context.ask("aide", n) for n in range(5)]

        found = await asyncio.gather(late(), busy())
        await context.wait("go")
        return found[0]

    async with World(team(lead, double), lambda _: asyncio.sleep(6, "ok")) as world:
        await world.result(task := await world.submit())
        await restart(world)
        await world.client.signal(task.id, "go")
        assert (await world.result(task)).output == 4


@pytest.mark.parametrize("then", ["asks for something else", "returns"])
@virtual
async def test_a_function_that_changes_course_in_a_replay_fails_with_a_clear_error(then):
    runs = itertools.count()

    async def lead(input, context: Context):
        if (run := next(runs)) and then == "returns":
            return "early"
        await context.ask("aide", f"run {run}")
        return await context.sleep("1m")

    async with World(team(lead)) as world:
        error = (await world.run()).error

    assert error.code == "nondeterministic"
    assert "aide(run 0)" in error.message
    assert len(world.model.requests) == 1


class Stock(BaseModel):
    left: int


async def stocks(pool, *, count) -> list[Stock]:
    return [Stock(left=n) for n in range(count)]


@virtual
async def test_a_step_runs_once_and_gives_the_same_typed_value_in_a_replay():
    seen = []

    async def lead(input, context: Context):
        seen.append(
            [
                await context.step(datetime.now, UTC),
                await context.step(uuid4),
                await context.step(random.random),
                await context.step(lambda: Stock(left=random.randrange(10**9))),
                await context.step(stocks, object(), count=2),
            ]
        )
        await context.sleep("1m")

    async with World(team(lead)) as world:
        result = await world.run()

    assert (result.status, result.degraded) == ("completed", [])
    assert seen == [seen[0]] * 2
    assert list(map(type, seen[0])) == [datetime, UUID, float, Stock, list]
    assert seen[0][4] == [Stock(left=0), Stock(left=1)]


@virtual
async def test_steps_under_gather_overlap_and_keep_their_own_results():
    together = asyncio.Barrier(3)

    async def meet(n):
        await together.wait()
        return n

    async def lead(input, context: Context):
        found = await asyncio.gather(*(context.step(meet, n) for n in range(3)))
        await context.sleep("1m")
        return found

    async with World(team(lead)) as world:
        assert (await world.run()).output == [0, 1, 2]


@virtual
async def test_a_step_that_raises_is_recorded_too():
    ran = []

    def broken():
        ran.append(True)
        raise KeyError("sku")

    async def lead(input, context: Context):
        async def nested():
            await context.call("double", n=1)

        errors = await asyncio.gather(*map(context.step, (broken, nested)), return_exceptions=True)
        await context.sleep("1m")
        return [(isinstance(error, ToolError), error.code) for error in errors]

    async with World(team(lead, double)) as world:
        result = await world.run()

    assert result.output == [[True, "step_error"], [True, "not_an_agent"]]
    assert (len(ran), len(result.degraded)) == (1, 2)
