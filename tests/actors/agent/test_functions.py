"""Function agents, alone and leading in code."""

import asyncio

import pytest
from pydantic import BaseModel

from callboard import Context, ToolError
from support.model_server import HANG, echo
from support.world import World, until, user, virtual


def team(lead, *tools, **keys):
    names = [tool.__name__ for tool in tools]
    return {
        "tools": {tool.__name__: {"python": tool, "effect": "read"} for tool in tools},
        "agents": {
            "lead": {"python": lead, "tools": names, "delegates": "aide", **keys},
            "aide": {"instructions": "A", "timeout": 5},
        },
        "flows": {"main": "lead"},
    }


def hang_on_bad(request):
    return HANG if user(request) == "bad" else echo(request)


class Order(BaseModel):
    cents: int


@virtual
async def test_a_function_takes_and_returns_models_and_calls_no_model():
    def lead(order: Order):
        return Order(cents=order.cents * 2)

    async with World(team(lead, output=Order)) as world:
        result = await world.run({"cents": 4})
        assert (result.output, result.usage.model_calls) == ({"cents": 8}, 0)
        assert (await world.run("words")).error.code == "bad_input"


@pytest.mark.parametrize(
    ("lead", "code"),
    [
        (lambda input: 1 / 0, "agent_error"),
        (lambda input: {"cents": "many"}, "invalid_output"),
        (lambda input: object(), "not_json"),
        (lambda input: asyncio.sleep(600), "timeout"),
    ],
)
@virtual
async def test_a_function_that_goes_wrong_fails_its_step(lead, code):
    async with World(team(lead, output=Order, timeout=5)) as world:
        error = (await world.run()).error
    assert (error.code, error.step) == (code, "lead")


@virtual
async def test_asks_and_calls_under_gather_run_at_once_and_once_each():
    together, ran = asyncio.Barrier(3), []

    async def meet(n: int):
        ran.append(n)
        await together.wait()
        return n

    async def lead(input, context: Context):
        async def branch(n):
            return await context.ask("aide", await context.call("meet", n=n))

        return await asyncio.gather(*map(branch, range(3)))

    async with World(team(lead, meet)) as world:
        assert (await world.run()).output == ["A(0)", "A(1)", "A(2)"]
    assert (sorted(ran), len(world.model.requests)) == ([0, 1, 2], 3)


@virtual
async def test_branches_of_different_speeds_are_not_taken_for_nondeterminism():
    async def lead(input, context: Context):
        async def branch(seconds):
            await asyncio.sleep(seconds)
            return await context.ask("aide", await context.ask("aide", seconds))

        return await asyncio.gather(*map(branch, (3, 0, 1)))

    async with World(team(lead)) as world:
        assert (await world.run()).output == ["A(A(3))", "A(A(0))", "A(A(1))"]


@virtual
async def test_a_failure_is_raised_in_the_function_and_listed():
    async def lead(input, context: Context):
        asks = [context.ask("aide", "bad"), context.ask("aid", "x"), context.call("aide", task="x")]
        return [error.code for error in await asyncio.gather(*asks, return_exceptions=True)]

    async with World(team(lead), hang_on_bad) as world:
        result = await world.run()

    assert result.output == ["timeout", "not_allowed", "not_allowed"]
    assert len(result.degraded) == 3


@virtual
async def test_a_call_in_a_finally_block_is_made_once_and_last():
    order = []

    def log(what: str):
        order.append(what)

    async def lead(input, context: Context):
        try:
            await context.call("log", what="work")
            return await context.ask("aide", input)
        finally:
            await context.call("log", what="clean up")

    async with World(team(lead, log)) as world:
        assert (await world.run()).output == "A(go)"
    assert order == ["work", "clean up"]


@virtual
async def test_a_branch_that_outlives_a_failed_gather_is_unwound():
    unwound = []

    async def lead(input, context: Context):
        async def other():
            await context.ask("aide", "one")
            try:
                await context.ask("aide", "two")
            finally:
                unwound.append(asyncio.current_task())

        try:
            await asyncio.gather(context.ask("aide", "bad"), other())
        except ToolError as error:
            return error.code

    async with World(team(lead), hang_on_bad) as world:
        assert (await world.run()).output == "timeout"
        assert [task.cancelled() for task in unwound] == [True]


@virtual
async def test_after_a_kill_it_runs_again_on_recorded_answers():
    stuck = []

    async def lead(input, context: Context):
        first = await context.ask("aide", input)
        if not stuck:
            stuck.append(True)
            await asyncio.sleep(60)
        return await context.ask("aide", first)

    async with World(team(lead)) as world:
        task = await world.submit()
        await until(lambda: stuck)
        await world.stop()
        await world.start()
        assert (await world.result(task)).output == "A(A(go))"
    assert len(world.model.requests) == 2


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("handled", [lambda request: request, asyncio.ensure_future])
@virtual
async def test_a_request_that_is_not_awaited_shows_in_the_result(handled):
    async def lead(input, context: Context):
        answer = await context.ask("aide", "first")
        handled(context.ask("aide", "second"))
        return answer

    async with World(team(lead)) as world:
        result = await world.run()

    assert (result.output, [note.code for note in result.degraded]) == ("A(first)", ["not_awaited"])
    assert len(world.model.requests) == 1
