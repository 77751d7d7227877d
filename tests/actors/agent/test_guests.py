"""A function agent's model calls through `context.openai()`."""

import asyncio
import json
from contextlib import suppress
from itertools import count

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import Agent, Context, Model, Team
from callboard._operations.prompts import prompts_of
from callboard.actors.agent.model_calls import TEMPLATE_TOKENS
from callboard.actors.agent.openai_client import requests
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import assignment as e
from callboard.contracts.models import ModelFault
from callboard.observability.timeline import timeline
from callboard.testing import Stage, outage
from support.cli import Cli
from support.model_server import HANG, ModelServer, echo
from support.protocols import APIS, Reply, speaking
from support.world import World, until, user, virtual

DOWN = ModelFault("transient", "Down.", cause="down")
SIZE = {"name": "size", "parameters": {"type": "object", "properties": {"of": {"type": "string"}}}}
PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA"
    "60e6kgAAAABJRU5ErkJggg=="
)


def team(guest, **keys):
    return {"agents": {"guest": {"python": guest, **keys}}, "flows": {"main": "guest"}}


async def say(context, *texts):
    messages = [{"role": "user", "content": text} for text in texts]
    client = context.openai().with_options(max_retries=3)
    reply = await client.chat.completions.create(model="any", messages=messages)
    return reply.choices[0].message.content


async def once(input, context: Context):
    return await say(context, input)


async def at_once(input, context: Context):
    return await asyncio.gather(*(say(context, str(n)) for n in range(input)))


async def stubborn(input, context: Context):
    for _ in range(20):
        with suppress(BaseException):
            await say(context, "more")
    return "done"


async def slowly(request):
    await asyncio.sleep(10 - int(user(request)))
    return echo(request)


@virtual
async def test_a_call_is_priced_traced_and_shown_and_its_messages_are_stored_once():
    async def guest(input, context: Context):
        return [await say(context, "a"), await say(context, "a", "b")]

    async with World(team(guest)) as world:
        result = await world.run()
        record, prompted = await world.record("task0"), await world.events("task0", e.Prompted)
    assert (result.output, result.degraded, result.usage.model_calls) == (["(a)", "(b)"], [], 2)
    assert result.usage.usd == pytest.approx((result.usage.input_tokens + 2 * 20) / 1e6)
    shown = [(p.model, len(p.messages), p.matches) for p in prompts_of(record)]
    assert shown == [("scripted", 1, True), ("scripted", 2, True)]
    calls = [(n.kind, n.name) for n in timeline(record).walk() if n.kind in ("model", "tool")]
    assert calls == [("model", "scripted")] * 2
    assert [len(each.parts) for each in prompted] == [1, 1]


@pytest.mark.parametrize(("budget", "most_seconds"), [(None, 11), ({"tokens": 1000}, 60)])
@virtual
async def test_calls_made_together_run_together_within_the_budget(budget, most_seconds):
    async with World(team(at_once, budget=budget), slowly) as world:
        began = world.bus.now()
        assert (await world.run(6)).output == [f"({n})" for n in range(6)]
        assert world.bus.now() - began < most_seconds


@virtual
async def test_calls_made_together_cannot_share_one_reservation():
    async with World(team(at_once, budget={"tokens": 1000}), lambda _: HANG) as world:
        await world.submit(6)
        await asyncio.sleep(5)
        reserved = [each.reserved.tokens for each in await world.events("task0", e.ModelRequested)]
    assert 0 < sum(reserved) <= 1000


@virtual
async def test_a_new_file_is_reserved_for_wherever_it_is_in_a_longer_prompt():
    async def guest(input, context: Context):
        first, said = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
        image = {"role": "user", "content": [{"type": "input_image", "image_url": PIXEL}]}
        for messages in ([first], [first, image, said, first]):
            await context.openai().responses.create(input=messages)

    async with World(team(guest)) as world:
        await world.run()
        _, second = await world.events("task0", e.ModelRequested)
    assert second.reserved.tokens > second.input_bytes + TEMPLATE_TOKENS + 100


@pytest.mark.full
@virtual
async def test_a_crash_repeats_only_the_calls_that_had_no_answer():
    async with World(team(at_once), slowly) as world:
        task = await world.submit(3)
        await until(lambda: world.events("task0", e.ModelAnswered))
        await world.stop()
        await world.start()
        result = await world.result(task)
    assert (result.output, result.degraded) == (["(0)", "(1)", "(2)"], [])
    assert sorted(map(user, world.model.requests)) == ["0", "0", "1", "1", "2"]


@virtual
async def test_a_prompt_that_changes_on_a_replay_gets_its_stored_answer_and_a_note():
    clock = count()

    async def guest(input, context: Context):
        topics = ["a", "b", "c"][:: -1 if next(clock) else 1]
        answers = await asyncio.gather(*(say(context, f"at {next(clock)}", t) for t in topics))
        last = await say(context, f"at {next(clock)}")
        await context.sleep("1h")
        return [dict(zip(topics, answers, strict=True)), last]

    async with World(team(guest)) as world:
        result = await world.run()
    assert result.output == [{"a": "(a)", "b": "(b)", "c": "(c)"}, "(at 4)"]
    assert ([n.code for n in result.degraded], len(world.model.requests)) == (["prompt_changed"], 4)


@pytest.mark.parametrize(
    ("limit", "code"),
    [
        ({"budget": {"tokens": 500}}, "budget_exhausted"),
        ({"quotas": {"team": {"tokens": 500, "per": "day"}}}, "quota_exhausted"),
    ],
)
@virtual
async def test_a_guest_cannot_swallow_the_end_of_its_money(limit, code):
    async with World(team(stubborn) | limit) as world:
        result = await world.run()
    assert result.error.code == code
    assert 0 < result.usage.input_tokens + result.usage.output_tokens <= 500


@virtual
async def test_a_cancel_aborts_the_call_whatever_the_guest_catches():
    async with World(team(stubborn), lambda _: HANG) as world:
        task = await world.submit()
        await until(lambda: world.model.requests)
        await task.cancel()
        assert (await world.result(task)).status == "cancelled"
        await until(lambda: world.model.aborted)
    assert len(world.model.requests) == 1


@virtual
async def test_only_the_agents_retries_apply_to_a_model_that_is_down():
    async with World(team(at_once, retries=1), lambda _: DOWN) as world:
        assert (await world.run(4)).error.code == "model_unavailable"
    assert len(world.model.requests) == 4 * 2


@virtual
async def test_calls_wait_out_an_outage_together():
    async with World(team(at_once, breaker={"max_wait": "1h"}, timeout=60)) as world:
        ends = world.bus.now() + 300
        world.model.script = lambda request: DOWN if world.bus.now() < ends else echo(request)
        assert (await world.run(3)).output == ["(0)", "(1)", "(2)"]
        assert await world.events("task0", e.Parked)


@virtual
async def test_a_fault_of_one_request_is_the_guests_to_handle():
    async def guest(input, context: Context):
        try:
            return await say(context, "long")
        except openai.BadRequestError as error:
            return await say(context, error.code)

    def script(request):
        return ModelFault("overflow", "Too long.") if user(request) == "long" else echo(request)

    async with World(team(guest), script) as world:
        result = await world.run()
    assert (result.output, len(world.model.requests)) == ("(context_length_exceeded)", 2)
    assert [note.code for note in result.degraded] == ["context_overflow"]


@virtual
async def test_what_cannot_be_mapped_is_a_400_that_names_it_and_buys_nothing():
    async def guest(input, context: Context):
        client, said = context.openai(), []
        image = {"role": "user", "content": [{"type": "input_image", "image_url": "x.png"}]}
        for call in (
            client.responses.create(input="a", previous_response_id="resp_1"),
            client.responses.create(input="a", tools=[{"type": "web_search"}]),
            client.responses.create(input=[image]),
            client.chat.completions.create(model="m", messages=[], n=2),
            client.embeddings.create(model="m", input="a"),
        ):
            with pytest.raises(openai.BadRequestError) as raised:
                await call
            said.append(raised.value.message)
        return said

    async with World(team(guest)) as world:
        said = (await world.run()).output
    names = ["previous_response_id", "web_search", "x.png", "`n`", "embeddings"]
    assert [name for name, text in zip(names, said, strict=True) if name in text] == names
    assert world.model.requests == []


WORDS = st.sampled_from(
    [
        "messages",
        "input",
        "tools",
        "type",
        "function",
        "name",
        "role",
        "user",
        "tool",
        "assistant",
        "content",
        "text",
        "tool_calls",
        "id",
        "function_call",
        "call_id",
        "arguments",
        "output",
        "image_url",
        "url",
        "stop",
        "tool_choice",
        "format",
        "n",
    ]
)
VALUES = st.recursive(
    st.none() | st.integers(0, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
)


@pytest.mark.full
@settings(max_examples=150, deadline=None)
@given(st.dictionaries(WORDS, VALUES, max_size=2), st.dictionaries(WORDS, VALUES, max_size=3))
def test_any_body_is_mapped_or_refused(body, message):
    for read, key in ((requests.from_chat, "messages"), (requests.from_responses, "input")):
        with suppress(CallboardError):
            asked = read({key: [{"role": "user", "content": "a"} | message]} | body)
            assert all(isinstance(m["content"], str | None) for m in asked["messages"])


async def by_chat(client, stream):
    async def ask(**options):
        if not stream:
            return (await client.chat.completions.create(**request, **options)).choices[0].message
        async with client.chat.completions.stream(**request, **options) as events:
            return (await events.get_final_completion()).choices[0].message

    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]}]
    request = {
        "model": "m",
        "messages": messages,
        "tools": [{"type": "function", "function": SIZE}],
    }
    (call,) = (said := await ask(tool_choice="required", temperature=0.25)).tool_calls
    messages += [said, {"role": "tool", "tool_call_id": call.id, "content": "1 by 1"}]
    return [call.function.arguments, (await ask(stop="!")).content]


async def by_responses(client, stream):
    async def ask(**options):
        if not stream:
            return await client.responses.create(**request, **options)
        async with client.responses.stream(**request, **options) as events:
            return await events.get_final_response()

    items = [{"role": "user", "content": [{"type": "input_image", "image_url": PIXEL}]}]
    request = {"model": "m", "input": items, "tools": [{"type": "function", **SIZE}]}
    (call,) = (await ask(tool_choice="required", temperature=0.25)).output
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "1 by 1"}]
    return [call.arguments, (await ask()).output_text.partition("!")[0]]


@pytest.mark.full
@pytest.mark.parametrize("api", APIS)
async def test_either_api_streamed_or_not_reaches_a_model_of_any_protocol(api, tmp_path):
    async def guest(input, context: Context):
        ways = [(way, stream) for way in (by_chat, by_responses) for stream in (False, True)]
        return [await way(context.openai(), stream) for way, stream in ways]

    replies = [Reply(calls=(("size", {"of": "it"}),), sealed="thought"), Reply("Tiny! Yes.")] * 4
    with ModelServer(speaking(api, replies)) as server:
        model = Model("m", base_url=server.url, api=api)
        agent = Agent("guest", python=guest, model=model)
        result = await Team("t", agents=[agent], bus=str(tmp_path / "store.db")).run("go")
    assert [(json.loads(a), text) for a, text in result.output] == [({"of": "it"}, "Tiny")] * 4
    for first, second in zip(server.requests[::2], server.requests[1::2], strict=True):
        assert first["tool_choice"] in ("required", {"type": "any"})
        assert first["temperature"] == 0.25 and PIXEL[-40:] in json.dumps(first)
        assert "thought" in json.dumps(second) and "1 by 1" in json.dumps(second)


def test_a_function_that_calls_no_model_needs_no_key_and_one_that_does_is_told(tmp_path):
    async def guest(input, context: Context):
        return await say(context, input) if input == "ask" else input

    agents, bus = [Agent("guest", python=guest)], str(tmp_path / "store.db")
    keyless = {"default": Model("gpt-4o-mini", api_key_env="NO_SUCH_KEY")}
    for models, why in ((keyless, "NO_SUCH_KEY"), ({}, "Give it a `model`")):
        made = Team("t", agents=agents, models=models, bus=bus)
        assert made.run_sync("hi").output == "hi"
        assert why in made.run_sync("ask").error.message


def test_a_stage_scripts_and_kills_a_guests_calls():
    stage = Stage(Agent("guest", python=once, model=Model("gpt-4o-mini")))
    result = stage.model("guest", outage(), "Hello").kill(during="guest").run("Hi")
    assert (result.output, result.usage.model_calls) == ("Hello", 1)
    assert stage.prompts("guest") == [[{"role": "user", "content": "Hi"}]] * 3


GUEST = """
import asyncio
from callboard import Context

async def guest(input, context: Context):
    asked = (context.openai().responses.create(input=text) for text in {texts})
    return sorted(reply.output_text for reply in await asyncio.gather(*asked))
"""


@pytest.mark.full
def test_a_record_replays_in_any_order_and_a_changed_prompt_is_a_difference(tmp_path):
    cli = Cli(tmp_path)
    with ModelServer() as server:
        models = {"default": {"name": "m", "base_url": server.url}}
        for name, texts in {"first": "ab", "swapped": "ba", "changed": "ac"}.items():
            cli.write(f"{name}.py", GUEST.format(texts=list(texts)))
            whole = {"team": "t", "models": models, **team(f"{name}.py:guest")}
            cli.write("team.yaml", json.dumps(whole))
            if name == "first":
                assert cli("run", "go", "--id", "one", "--json").json["output"] == ["(a)", "(b)"]
                cli.write("one.json", cli("export", "one", "--format", "record").out)
            ran = cli("replay", "one.json")
            assert ran.code == (name == "changed"), ran
    assert "prompt has changed" in ran.out + ran.err and len(server.requests) == 2


async def test_a_sync_function_in_a_thread_can_make_requests(tmp_path):
    async def guest(input, context: Context):
        return await asyncio.to_thread(lambda: asyncio.run(say(context, input)))

    async with World(team(guest), bus=tmp_path / "store.db") as world:
        assert (await world.run("hi")).output == "(hi)"
