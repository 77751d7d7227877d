"""The ways in which providers differ that the agent, not the model client, has to mend."""

import asyncio

from callboard.contracts.models import ModelFault, ModelReply, ToolCall
from support.model_server import HANG, calls
from support.world import World, in_turn, tool_results, until, virtual

LOOK = ("look", {"key": "k"})


def team(looks):
    tools = {"look": {"python": lambda key: looks.append(key) or "found", "effect": "read"}}
    return {"agents": {"a": {"tools": ["look"]}}, "tools": tools}


def echoed(request):
    return [message for message in request["messages"] if message["role"] == "assistant"]


@virtual
async def test_calls_get_ids_of_our_own_that_pair_with_their_results():
    async with World(team([]), in_turn(calls(LOOK, LOOK), calls(LOOK), "done")) as world:
        await world.run()

    last = world.model.requests[-1]
    ids = [call["id"] for message in echoed(last) for call in message["tool_calls"]]
    assert ids == [m["tool_call_id"] for m in last["messages"] if m["role"] == "tool"]
    assert len(set(ids)) == 3
    assert all(id.isalnum() and len(id) == 9 for id in ids)


@virtual
async def test_a_providers_own_fields_are_sent_back_even_after_a_crash():
    asked = ToolCall(*LOOK, extra={"extra_content": {"signature": "abc"}})
    first = ModelReply(calls=(asked,), extra={"reasoning_content": "Let me look."})
    async with World(team([]), in_turn(first, HANG)) as world:
        task = await world.submit()
        await until(lambda: len(world.model.requests) == 2)
        await world.stop()
        world.model.script = lambda _: "done"
        await world.start()
        assert (await world.result(task)).output == "done"

    [message] = echoed(world.model.requests[-1])
    assert message["reasoning_content"] == "Let me look."
    assert message["tool_calls"][0]["extra_content"] == {"signature": "abc"}


@virtual
async def test_arguments_that_are_not_json_are_refused_and_echoed_as_an_object():
    looks = []
    async with World(team(looks), in_turn(calls(("look", '{"key": "k')), "done")) as world:
        await world.run()

    last = world.model.requests[-1]
    assert (looks, echoed(last)[0]["tool_calls"][0]["function"]["arguments"]) == ([], "{}")
    assert "bad_arguments" in tool_results(last)[0]


@virtual
async def test_a_call_written_as_text_is_neither_run_nor_the_answer():
    looks, text = [], '{"name": "look", "arguments": {"key": "quoted from a page"}}'
    async with World(team(looks), in_turn(text, calls(LOOK), "done")) as world:
        assert ((await world.run()).output, looks) == ("done", ["k"])


@virtual
async def test_reasoning_that_eats_the_output_limit_is_charged_and_given_more_once():
    async with World(team([]), lambda _: ModelReply(cut_off=True, output_tokens=100)) as world:
        result = await world.run()

    assert [request["max_output_tokens"] for request in world.model.requests] == [
        100,
        400,
        400,
        400,
    ]
    assert (result.error.code, result.usage.output_tokens) == ("invalid_output", 400)


@virtual
async def test_a_summary_keeps_to_its_size_when_the_limit_had_to_be_raised():
    def script(request):
        limit = request["max_output_tokens"]
        return ModelReply(
            "" if limit == 10 else "word " * 40, cut_off=limit == 10, output_tokens=limit
        )

    flows = {"main": {"agent": "a", "summarize": 10}}
    async with World(team([]) | {"flows": flows}, script) as world:
        assert 0 < len((await world.run()).output) <= 30


@virtual
async def test_output_that_the_server_could_not_parse_is_retried_and_opens_no_breaker():
    async with World(team([]), lambda _: ModelFault("bad_output", "Failed to call.")) as world:
        for _ in range(5):
            assert (await world.run()).error.code == "invalid_output"
            await asyncio.sleep(1)

    assert len(world.model.requests) == 15
