"""Tools, schemas, faults, cost and files are alike in every protocol, streamed or not."""

import asyncio
import json
from base64 import b64encode
from contextlib import contextmanager

import pytest
from pydantic import BaseModel

from callboard import Agent, Budget, Citation, File, Model, Team, Tool, tool
from callboard.actors.models.address import address_of
from callboard.actors.models.chat.requests import prepare
from callboard.contracts.models import ModelRequest, ToolOffer
from callboard.contracts.team import ModelSpec
from support.files import PDF, PNG
from support.model_server import HANG, ModelServer, raw
from support.protocols import APIS, SOURCE, Reply, error, limit_of, speaking

LOOK = Reply(calls=(("stock", {"item": "lamp"}),), sealed="c2VhbGVk")
DONE = Reply("Seven.")
every_protocol = pytest.mark.parametrize("api", APIS)
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@tool(effect="read")
def stock(item: str) -> str:
    """How many there are."""
    return f"7 of {item}"


class Count(BaseModel):
    count: int


@contextmanager
def serving(api, script, name="m", **settings):
    with ModelServer(speaking(api, script)) as server:
        server.model = Model(name, base_url=server.url, api=api, **settings)
        yield server


def team_of(model, budget=None, **agent):
    agents = [Agent("clerk", model=model, **agent)]
    return Team("shop", agents=agents, budget=budget, backoff={"first": 0.01})


def sent(server, at=-1):
    return json.dumps(server.requests[at])


@pytest.mark.full
@every_protocol
@both_ways
async def test_a_tool_is_called_and_sealed_reasoning_goes_back_with_its_ids(api, stream):
    with serving(api, [LOOK, DONE], stream=stream) as server:
        result = await team_of(server.model, tools=[stock], instructions="Count.").run("Lamps?")

    assert (result.output, result.usage.input_tokens, result.degraded) == ("Seven.", 200, [])
    assert all(part in sent(server) for part in ("c2VhbGVk", "7 of lamp", "Count.", "Lamps?"))
    assert (sent(server).count("theirs-0") >= 2, "call00001" in sent(server)) == (True, False)
    assert server.paths == [{"chat": "chat/completions"}.get(api, api)] * 2


@pytest.mark.full
@every_protocol
async def test_an_earlier_turns_call_goes_back_under_an_id_of_its_own_without_reasoning(api):
    with serving(api, [LOOK, DONE, LOOK, DONE]) as server:
        team = team_of(server.model, tools=[stock], history={"turns": 2, "tools": True})
        for text in ("Lamps?", "And now?"):
            assert (await team.run(text, session="chat")).output == "Seven."

    assert "c2VhbGVk" not in sent(server, 2)
    counts = [sent(server).count(part) for part in ("past00001", "7 of lamp")]
    assert counts == [2, 2] and "theirs-0" in sent(server)


@pytest.mark.full
@every_protocol
async def test_streamed_text_reaches_listeners(api):
    with serving(api, [DONE], stream=True) as server:
        async with team_of(server.model).start() as client:
            task = await client.submit("Lamps?")
            events = [event async for event in task.events()]

    assert "".join(each.data["text"] for each in events if each.type == "text") == "Seven."


@pytest.mark.full
@every_protocol
@pytest.mark.parametrize(("later", "kept"), [({}, True), ({"name": "other"}, False)])
async def test_sealed_reasoning_outlasts_a_park_and_goes_only_to_its_own_model(api, later, kept):
    tools = [Tool("stock", python=lambda item: f"7 of {item}", approval="human")]
    with serving(api, [LOOK, DONE]) as server:
        waiting = await team_of(server.model, tools=tools).run("Lamps?")
        model = Model(**{"name": "m", "base_url": server.url, "api": api} | later)
        async with team_of(model, tools=tools).start() as client:
            result = await (await client.approve(waiting.id)).result()

    assert (result.output, "c2VhbGVk" in sent(server)) == ("Seven.", kept)
    assert "7 of lamp" in sent(server)


@pytest.mark.full
@pytest.mark.parametrize(("first", "then"), [("responses", "chat"), ("messages", "responses")])
async def test_a_conversation_goes_on_in_another_protocol_without_the_reasoning(first, then):
    tools = [Tool("stock", python=lambda item: f"7 of {item}", approval="human")]
    with serving(first, [LOOK]) as before, serving(then, [DONE]) as after:
        waiting = await team_of(before.model, tools=tools).run("Lamps?")
        async with team_of(after.model, tools=tools).start() as client:
            result = await (await client.approve(waiting.id)).result()

    assert (result.output, "c2VhbGVk" in sent(after)) == ("Seven.", False)
    assert sent(after).count("call00001") == 2


async def test_thinking_is_dropped_once_the_conversation_before_it_is_summarised():
    script = [LOOK, LOOK, Reply("Notes."), DONE]
    with serving("messages", script) as server:
        result = await team_of(server.model, tools=[stock], keep_rounds=1).run("Lamps?")

    assert ("c2VhbGVk" in sent(server, 1), "c2VhbGVk" in sent(server)) == (True, False)
    assert (result.output, "tool_result" in sent(server)) == ("Seven.", True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("api", "why"),
    [
        ("messages", "Invalid `signature` in `thinking` block"),
        ("responses", "Bad encrypted content"),
    ],
)
async def test_reasoning_that_the_server_refuses_is_left_out_of_that_call_only(api, why):
    with serving(api, [LOOK, error(400, why), DONE, LOOK, DONE]) as server:
        async with team_of(server.model, tools=[stock]).start() as client:
            outputs = [(await (await client.submit(n)).result()).output for n in "12"]

    assert outputs == ["Seven."] * 2
    assert ["c2VhbGVk" in sent(server, n) for n in (1, 2, 4)] == [True, False, True]


@pytest.mark.full
@pytest.mark.parametrize("status", [400, 404])
async def test_a_model_that_needs_responses_is_switched_once(status):
    responses = speaking("responses", [LOOK, DONE])

    def script(request):
        refusal = error(status, "Function tools are not supported here. Please use /v1/responses.")
        return responses(request) if "input" in request else refusal

    with ModelServer(script) as server:
        options = {"reasoning_effort": "low", "max_completion_tokens": 900}
        result = await team_of(Model("m", base_url=server.url, options=options), tools=[stock]).run(
            1
        )

    last = server.requests[-1]
    assert (result.output, server.paths) == ("Seven.", ["chat/completions", *["responses"] * 2])
    assert (last["store"], last["reasoning"], limit_of(last)) == (False, {"effort": "low"}, 900)


@pytest.mark.full
@every_protocol
@both_ways
async def test_an_output_that_is_not_an_object_is_asked_for_by_schema(api, stream):
    with serving(api, [Reply('{"value": [1, 2]}')], stream=stream) as server:
        result = await team_of(server.model, output={"type": "array"}).run("List.")

    assert (result.output, '"json_schema"' in sent(server)) == ([1, 2], True)


@pytest.mark.full
@every_protocol
async def test_an_open_server_enforces_the_schema_only_after_the_tools_and_a_bad_answer(api):
    with serving(api, [LOOK, DONE, Reply('{"count": 7}')]) as server:
        result = await team_of(server.model, tools=[stock], output=Count).run("Lamps?")

    assert ['"json_schema"' in sent(server, n) for n in range(3)] == [False, False, True]
    assert (result.output, "fits this schema" in sent(server, 0)) == ({"count": 7}, True)


@pytest.mark.full
@every_protocol
async def test_a_refused_format_is_stepped_down_from(api):
    def script(request):
        is_enforced = '"json_' in json.dumps(request)
        return error(400, "json_schema is not supported") if is_enforced else Reply('{"count": 7}')

    with serving(api, script) as server:
        assert (await team_of(server.model, output=Count).run("?")).output == {"count": 7}


@pytest.mark.full
@every_protocol
@both_ways
async def test_usd_is_what_is_billed_with_the_cache(api, stream):
    reply = Reply("ok", read=1000, cached=600, stored=300, written=50, reasoning=30)
    price = {"input": 1, "output": 10, "cached_input": 0.1, "cache_write": 2}
    with serving(api, [reply], stream=stream, price=price) as server:
        usage = (await team_of(server.model).run("?")).usage

    assert (usage.input_tokens, usage.cached_tokens, usage.reasoning_tokens) == (1000, 600, 30)
    assert usage.usd == pytest.approx((100 + 60 + 600 + 500) / 1e6)


@pytest.mark.full
@pytest.mark.parametrize(("read", "rate"), [(50_000, 1), (250_000, 2)])
async def test_a_listed_price_has_its_tiers_and_cache(read, rate):
    reply = Reply("ok", read=read, cached=read - 3000, stored=2000, written=1)
    with serving("messages", [reply], "claude-sonnet-4-5") as server:
        usd = (await team_of(server.model).run("?")).usage.usd

    inputs = rate * (1000 * 3 + 2000 * 3.75 + (read - 3000) * 0.3)
    assert usd == pytest.approx((inputs + (15, 22.5)[rate - 1]) / 1e6)


async def test_a_budget_is_charged_what_was_billed_and_not_what_was_reserved():
    cached = Reply(calls=LOOK.calls, read=1000, cached=1000, written=1)
    price = {"input": 1, "output": 1, "cached_input": 0}
    with serving("chat", [cached, cached, DONE], price=price, max_output_tokens=10) as server:
        result = await team_of(server.model, Budget(usd=0.002), tools=[stock]).run("?")

    assert result.output == "Seven."


@pytest.mark.full
@every_protocol
@both_ways
async def test_a_refusal_counts(api, stream):
    price = {"input": 1, "output": 1}
    with serving(api, [Reply(stop="refusal")], stream=stream, price=price) as server:
        result = await team_of(server.model).run("?")

    assert (result.error.code, result.usage.model_calls) == ("content_refused", 1)
    assert (result.usage.usd, result.usage.unreported_calls) == (0.00012, 0)


@pytest.mark.full
@every_protocol
async def test_a_broken_stream_and_an_overload_are_tried_again(api):
    broken = raw(200, 'data: {"type": "ping"}\n\n')
    with serving(api, [broken, error(529, "Overloaded"), DONE], stream=True) as server:
        result = await team_of(server.model).run("?")

    assert (result.output, result.usage.model_calls, result.usage.unreported_calls) == (
        "Seven.",
        1,
        1,
    )


@pytest.mark.full
@every_protocol
async def test_an_overload_that_opens_a_stream_costs_nothing(api):
    event = 'event: error\ndata: {"error": {"type": "overloaded_error"}}\n\n'
    overloaded = raw(200, event, {"Content-Type": "text/event-stream"})
    with serving(api, [overloaded, DONE], stream=True) as server:
        result = await team_of(server.model).run("?")

    assert (result.output, result.usage.unreported_calls) == ("Seven.", 0)


@pytest.mark.full
@every_protocol
async def test_a_cancelled_call_is_unreported(api):
    with serving(api, [HANG]) as server:
        async with team_of(server.model).start() as client:
            task = await client.submit("?")
            await server.arrived(1)
            await task.cancel()
            usage = (await task.result()).usage

    assert (usage.model_calls, usage.unreported_calls) == (0, 1)


@pytest.mark.full
@every_protocol
@both_ways
async def test_a_providers_tool_is_sent_beside_ours_and_its_citations_reach_the_result(api, stream):
    search, script = {"type": "web_search"}, [Reply("See.", cited=True)]
    with serving(api, script, stream=stream, options={"tools": [search]}) as server:
        result = await team_of(server.model, tools=[stock]).run("?")

    assert (len(server.requests[0]["tools"]), server.requests[0]["tools"][-1]) == (2, search)
    assert result.citations == [Citation("clerk", SOURCE["url"], SOURCE["title"])]


async def test_a_paused_turn_is_sent_back_to_go_on():
    with serving("messages", [Reply("Searching.", stop="pause"), DONE]) as server:
        result = await team_of(server.model).run("?")

    last = server.requests[1]["messages"][-1]
    assert (result.output, last["role"]) == ("Seven.", "assistant")
    assert last["content"][0]["text"] == "Searching."


@pytest.mark.full
@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_a_call_that_was_cut_off_is_not_run(api):
    ran = []
    cut = Reply(calls=(("pay", {} if api == "messages" else None),), stop="limit")
    whole = speaking(api, [cut, DONE])

    def script(request):
        reply = whole(request)
        return raw(200, json.dumps(reply.body).replace('"null"', '""'))

    with ModelServer(script) as server:
        model = Model("m", base_url=server.url, api=api)
        await team_of(model, tools=[Tool("pay", python=lambda: ran.append(1))]).run("?")

    assert (ran, "bad_arguments" in sent(server)) == ([], True)


@pytest.mark.full
@pytest.mark.parametrize(("tools", "marks"), [([], 1), ([stock], 2)])
async def test_messages_asks_for_caching_of_what_may_be_sent_again(tools, marks):
    with serving("messages", [DONE]) as server:
        await team_of(server.model, instructions="Count.", tools=tools).run("?")

    assert sent(server).count("cache_control") == marks


@pytest.mark.parametrize(("name", "asked"), [("anthropic/claude-9", True), ("openai/gpt-6", False)])
def test_claude_on_openrouter_is_asked_to_cache(name, asked):
    spec = ModelSpec(name=name, base_url="https://openrouter.ai/api/v1")
    request = ModelRequest([], 10, (ToolOffer("look", "", {}),))

    assert ("cache_control" in prepare(request, spec, set(), True).body) == asked


@pytest.mark.full
@every_protocol
@pytest.mark.parametrize("file", [File(PNG, name="a.png"), File(PDF, name="a.pdf")], ids=repr)
async def test_a_file_is_sent_once_as_a_part_and_not_as_text(api, file):
    with serving(api, [DONE]) as server:
        await team_of(server.model).run({"text": "What is this?", "files": [file, file]})

    request, data = server.requests[0], b64encode(file.data).decode()
    part, text = request["input" if api == "responses" else "messages"][0]["content"]
    is_image = file.media_type == "image/png"
    kinds = {"chat": ("file", "image_url"), "responses": ("input_file", "input_image")}
    assert part["type"] == kinds.get(api, ("document", "image"))[is_image]
    assert (sent(server).count(data), data in json.dumps(part), file.name in text["text"]) == (
        1,
        True,
        True,
    )


@pytest.mark.full
@every_protocol
async def test_a_text_file_is_sent_as_its_text(api):
    with serving(api, [DONE]) as server:
        await team_of(server.model).run(File("naïve </file>".encode(), name="a.txt"))

    assert "naïve &lt;/file>" in json.dumps(server.requests[0], ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
async def test_a_text_file_in_another_encoding_is_refused_by_name(encoding):
    with serving("chat", [DONE]) as server:
        result = await team_of(server.model).run(File("naïve".encode(encoding), name="a.txt"))

    assert ("'a.txt' is not UTF-8" in result.error.message, server.requests) == (True, [])


@pytest.mark.full
@every_protocol
@pytest.mark.parametrize("status", [400, 500])
async def test_a_model_that_cannot_take_a_file_says_so_at_once(api, status):
    with serving(api, [error(status, "image input is not supported")]) as server:
        failure = (await team_of(server.model).run(File(PNG, name="a.png"))).error

    assert (failure.code, len(server.requests)) == ("model_rejected", 1)
    assert "cannot take 'a.png' (image/png)" in failure.message


@pytest.mark.full
@every_protocol
async def test_headers_are_sent_and_can_replace_ours(api, monkeypatch):
    monkeypatch.setenv("KEY", "secret-1")
    headers = {"X-Title": "shop", "authorization": "Own 1"}
    with serving(api, [DONE], api_key_env="KEY", headers=headers) as server:
        await team_of(server.model).run("?")

    got = server.headers[0]
    assert (got["X-Title"], got.getall("Authorization")) == ("shop", ["Own 1"])
    assert got.get("X-Api-Key") == ("secret-1" if api == "messages" else None)


@pytest.mark.parametrize(
    ("base", "url"),
    [("", "https://api.anthropic.com/v1/messages"), ("http://proxy/", "http://proxy/v1/messages")],
)
def test_messages_goes_to_anthropic_with_its_own_key(base, url):
    env = {"ANTHROPIC_API_KEY": "theirs", "OPENAI_API_KEY": "other", "ANTHROPIC_BASE_URL": base}
    address = address_of(ModelSpec(name="m", api="messages"), env)

    assert (address.url, address.headers["X-Api-Key"]) == (url, "theirs")
    assert "other" not in str(address.headers)


async def test_concurrency_is_shared_by_a_models_agents():
    inside, most = [], []

    async def slow(request):
        inside.append(1)
        most.append(len(inside))
        await asyncio.sleep(0.05)
        inside.pop()
        return "ok"

    with ModelServer(slow) as server:
        models = {"default": Model("m", base_url=server.url, concurrency=2)}
        flow = {"parallel": ["a", "b"] * 4}
        team = Team("t", models=models, agents=[Agent("a"), Agent("b")], flows={"main": flow})
        result = await team.run("?")

    assert (result.status, len(most), max(most) <= 2) == ("completed", 8, True)


async def test_a_default_limit_above_the_servers_is_lowered():
    def script(request):
        too_high = error(400, "max_tokens: 16384 > 8192, which is the maximum allowed")
        return too_high if limit_of(request) > 8192 else DONE

    with serving("messages", script, "claude-opus-9") as server:
        assert (await team_of(server.model).run("?")).output == "Seven."


async def test_a_limit_that_does_not_fit_the_window_is_lowered_and_not_raised_again():
    def script(request):
        too_much = error(400, "The maximum context length is 9000 tokens (16384 in the completion)")
        spent = Reply(stop="limit", written=8192, reasoning=8192)
        return too_much if limit_of(request) > 9000 else spent

    with serving("chat", script, "gpt-6") as server:
        failure = (await team_of(server.model).run("?")).error

    assert [limit_of(request) for request in server.requests] == [16_384, 8192]
    assert "the most output that its server allows" in failure.message


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (error(500, "Oops. See the documentation."), "model_unavailable"),
        (error(404, "The model llama-vision does not exist"), "model_rejected"),
    ],
)
async def test_another_error_is_not_blamed_on_a_file(fault, code):
    with serving("chat", [fault]) as server:
        failure = (await team_of(server.model, retries=0).run(File(PNG))).error

    assert (failure.code, "cannot take" in failure.message) == (code, False)


async def test_a_blank_text_block_is_not_sent_back():
    with serving("messages", [Reply("\n\n", LOOK.calls), DONE]) as server:
        await team_of(server.model, tools=[stock]).run("?")

    assert [block["type"] for block in server.requests[1]["messages"][1]["content"]] == ["tool_use"]


@pytest.mark.full
async def test_the_tier_that_served_a_call_sets_its_price():
    def served_as(tier):
        usage = {"prompt_tokens": 1000, "completion_tokens": 100}
        return raw(
            200, {"choices": [{"message": {"content": "ok"}}], "usage": usage, "service_tier": tier}
        )

    with serving("chat", [served_as("default"), served_as("flex")], "gpt-5") as server:
        usual, flex = [(await team_of(server.model).run("?")).usage.usd for _ in range(2)]

    assert flex == pytest.approx(usual / 2)
