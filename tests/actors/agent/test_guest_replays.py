"""A replayed guest's changed prompts, and what a `default` model means to other functions."""

import asyncio

import pytest

from callboard import Context
from support.world import World, until, virtual


def team(guest, **keys):
    return {"agents": {"guest": {"python": guest, **keys}}, "flows": {"main": "guest"}}


async def say(context, text):
    return (await context.openai().responses.create(input=text)).output_text


@pytest.mark.full
@pytest.mark.parametrize("topics", [("cats", "dogs"), ("part 1", "part 2")])
@pytest.mark.parametrize("delay", [0, 2])
@virtual
async def test_branches_that_change_places_keep_their_own_answers(topics, delay):
    runs = []

    async def guest(input, context: Context):
        async def about(topic, seconds):
            await asyncio.sleep(seconds)
            return topic, await say(context, f"{topic} at 9:0{len(runs)}")

        runs.append(None)
        first, second = topics if len(runs) == 1 else topics[::-1]
        answers = await asyncio.gather(about(first, 0), about(second, delay))
        await context.sleep("1h")
        return dict(answers)

    async with World(team(guest)) as world:
        result = await world.run()
    assert result.output == {topic: f"({topic} at 9:01)" for topic in topics}
    assert (len(runs), len(world.model.requests)) == (2, 2)


@virtual
async def test_a_new_time_counts_for_less_than_another_topic():
    """On the replay, `dogs` is asked at the recorded time, and `cats` at a later one."""
    asks = [(0, "cats at 1"), (60, "dogs at 1"), (0.1, "cats at 2"), (0, "dogs at 1")]

    async def guest(input, context: Context):
        async def about(seconds, text):
            await asyncio.sleep(seconds)
            answered.append(said := await say(context, text))
            return said

        return await asyncio.gather(about(*asks.pop(0)), about(*asks.pop(0)))

    answered = []
    async with World(team(guest)) as world:
        task = await world.submit()
        await until(lambda: answered)
        await world.stop()
        await world.start()
        assert (await world.result(task)).output == ["(cats at 1)", "(dogs at 1)"]
    assert len(world.model.requests) == 2


@virtual
async def test_a_question_that_was_never_asked_does_not_take_a_slower_branchs_answer():
    delays = [0, 60, 2, 0]

    async def guest(input, context: Context):
        async def about(topic):
            await asyncio.sleep(delays.pop(0))
            said = await say(context, topic)
            answered.append(said)
            return said

        return await asyncio.gather(about("cats"), about("dogs"))

    answered = []
    async with World(team(guest)) as world:
        task = await world.submit()
        await until(lambda: answered)
        await world.stop()
        await world.start()
        result = await world.result(task)
    assert (result.output, result.degraded) == (["(cats)", "(dogs)"], [])


@pytest.mark.full
@pytest.mark.parametrize("in_a_branch", [False, True])
@virtual
async def test_a_changed_prompt_may_be_the_same_as_a_later_one(in_a_branch):
    async def guest(input, context: Context):
        said = []
        for _ in range(8):
            day = "Monday" if asyncio.get_running_loop().time() < 3 * 3600 else "Tuesday"
            asking = say(context, day)
            said.append(await (asyncio.create_task(asking) if in_a_branch else asking))
            await context.sleep("1h")
        return said

    async with World(team(guest, timeout=30)) as world:
        result = await world.run()
    assert result.output == ["(Monday)"] * 3 + ["(Tuesday)"] * 5
    assert len(world.model.requests) == 8


@pytest.mark.parametrize(("model", "code"), [(None, "breaker_open"), ("default", "agent_error")])
@virtual
async def test_only_a_function_that_names_a_model_passes_its_open_breaker(model, code):
    async def broken(input):
        raise ConnectionError("Down.")

    async with World(team(broken, model=model) | {"breaker": {"max_wait": "10m"}}) as world:
        for _ in range(3):
            await world.run()
        await asyncio.sleep(5)
        assert (await world.run()).error.code == code
