import asyncio
import json
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from callboard.actors.models.address import missing_key
from callboard.actors.models.base import SummaryRequest
from callboard.actors.models.chat.requests import prepare
from callboard.actors.models.endpoint import Endpoint
from callboard.contracts.models import ModelRequest, ToolCall, ToolOffer
from callboard.contracts.packing import encode
from callboard.contracts.team import ModelSpec
from support.model_server import HANG, ModelServer, calls, echo, raw

MESSAGES = [{"role": "system", "content": "Clerk"}, {"role": "user", "content": "Hi"}]
TRACK = ToolOffer("track", "Finds a parcel.", {"type": "object"})
SEARCH = {"type": "web_search"}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


@asynccontextmanager
async def serving(script=echo, env=None, **spec):
    with ModelServer(script) as server:
        spec = ModelSpec(**{"name": "m", "base_url": server.url, **spec})
        endpoint = Endpoint("default", spec, env or {}, Path())
        try:
            yield server, endpoint
        finally:
            await endpoint.close()


def ask(endpoint, on_text=lambda text: None, messages=MESSAGES, **request):
    return endpoint.complete(ModelRequest(messages, 50, **request), on_text)


def refusing(is_refused, error, answer="Lyon"):
    async def script(request):
        return raw(400, {"error": error}) if is_refused(request) else answer

    return script


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n" for chunk in chunks)


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def format_of(request):
    return request.get("response_format", {}).get("type")


@pytest.mark.parametrize("stream", [False, True])
async def test_text_and_usage_come_back(stream):
    shown = []
    async with serving(stream=stream) as (_, endpoint):
        reply = await ask(endpoint, shown.append)
    assert (reply.text, reply.output_tokens, reply.estimated) == ("Clerk(Hi)", 2, False)
    assert shown == (["Clerk(Hi", ")"] if stream else [])


@pytest.mark.parametrize("stream", [False, True])
async def test_tool_calls_come_back(stream):
    answer = calls(("track", {"id": 1}), ("track", {"id": 2}))
    async with serving(lambda _: answer, stream=stream) as (server, endpoint):
        reply = await ask(endpoint, tools=(TRACK,))
    assert reply.calls == (ToolCall("track", {"id": 1}), ToolCall("track", {"id": 2}))
    assert server.requests[0]["tools"][0]["function"]["description"] == "Finds a parcel."


async def test_options_cannot_buy_more_output():
    options = {"max_tokens": 9000, "n": 4, "max_new_tokens": 9000, "temperature": 0}
    async with serving(options=options) as (server, endpoint):
        await ask(endpoint)
    assert server.requests == [
        {"model": "m", "messages": MESSAGES, "max_tokens": 50, "temperature": 0}
    ]


async def test_a_providers_tools_are_sent_beside_ours_or_alone():
    unrunnable = {"type": "function", "function": {"name": "track"}}
    options = {"tools": [SEARCH, unrunnable], "tool_choice": "required"}
    async with serving(options=options) as (server, endpoint):
        await ask(endpoint, tools=(TRACK,))
        await ask(endpoint)
    beside, alone = server.requests
    assert [tool["type"] for tool in beside["tools"]] == ["function", "web_search"]
    assert (alone["tools"], alone["tool_choice"]) == ([SEARCH], "required")


async def test_the_choice_of_a_function_goes_only_with_functions():
    choice = {"type": "function", "function": {"name": "track"}}
    async with serving(options={"tools": [SEARCH], "tool_choice": choice}) as (server, endpoint):
        await ask(endpoint, tools=(TRACK,))
        await ask(endpoint)
    assert [request.get("tool_choice") for request in server.requests] == [choice, None]


async def test_a_summary_is_plain_text_without_tools_and_keeps_its_digest():
    options = {"tools": [SEARCH], "tool_choice": "auto", "response_format": {"type": "json_object"}}
    summary = SummaryRequest(MESSAGES, 50)
    async with serving(options=options) as (server, endpoint):
        await endpoint.complete(summary, lambda text: None)
    assert server.requests == [{"model": "m", "messages": MESSAGES, "max_tokens": 50}]
    assert encode(summary) == encode(ModelRequest(MESSAGES, 50))


def test_a_local_model_is_sent_no_providers_tools():
    spec = ModelSpec(local="some/model", options={"tools": [SEARCH]})
    assert (
        "tools" not in prepare(ModelRequest(MESSAGES, 50), spec, set(), is_open_server=False).body
    )


@pytest.mark.parametrize(
    "error",
    [
        {"message": "Missing required parameter: 'tools[1].function'."},
        {"message": "unknown variant `web_search`, expected `function`"},
    ],
)
async def test_a_providers_tools_that_are_refused_are_dropped_with_one_warning(error, caplog):
    script = refusing(lambda request: SEARCH in request["tools"], error)
    async with serving(script, options={"tools": [SEARCH]}) as (server, endpoint):
        replies = await asyncio.gather(*(ask(endpoint, tools=(TRACK,)) for _ in range(2)))
    assert [reply.text for reply in replies] == ["Lyon", "Lyon"]
    assert [tool["type"] for tool in server.requests[-1]["tools"]] == ["function"]
    assert caplog.text.count("refuses `options.tools`") == 1


async def test_an_option_that_is_refused_is_dropped_with_a_warning(caplog):
    script = refusing(lambda request: "seed" in request, {"message": "Unsupported: seed"})
    async with serving(script, options={"seed": 1}) as (_, endpoint):
        await ask(endpoint)
    assert "'default' refuses `seed`" in caplog.text


async def test_openais_secrets_stay_away_from_an_endpoint_in_the_team_file(monkeypatch):
    env = {
        "OPENAI_API_KEY": "secret",
        "OPENAI_ADMIN_KEY": "secret",
        "OPENAI_ORG_ID": "secret",
        "OPENAI_CUSTOM_HEADERS": "X-Token: secret",
    }
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    async with serving(env=env) as (server, endpoint):
        await ask(endpoint)
    assert "Authorization" not in server.headers[0]
    assert "secret" not in str(server.headers[0])


async def test_without_a_base_url_openais_variables_apply():
    with ModelServer() as server:
        env = {"OPENAI_BASE_URL": server.url + "/", "OPENAI_API_KEY": "sk-1\r\n"}
        endpoint = Endpoint("default", ModelSpec(name="m"), env, Path())
        await ask(endpoint)
        await endpoint.close()
    assert server.headers[0]["Authorization"] == "Bearer sk-1"


@pytest.mark.parametrize(
    ("spec", "env", "named"),
    [
        ({}, {}, "OPENAI_API_KEY"),
        ({}, {"OPENAI_API_KEY": "sk-1"}, None),
        ({}, {"OPENAI_API_KEY": "sk-…"}, "Copy the key again"),
        ({}, {"OPENAI_BASE_URL": "http://localhost/v1"}, None),
        ({"base_url": "http://localhost/v1"}, {}, None),
        ({"base_url": "http://localhost/v1", "api_key_env": "MINE"}, {"MINE": " "}, "MINE"),
        ({"base_url": "https://api.openai.com/v1"}, {"OPENAI_API_KEY": "k"}, "api_key_env"),
        ({"local": "a/b"}, {}, None),
    ],
)
def test_a_key_is_missed_only_where_one_is_needed(spec, env, named):
    error = missing_key("default", ModelSpec(**spec), env)
    assert named in error.message if named else error is None


async def test_a_refused_key_is_not_repeated_in_the_message():
    answer = raw(401, {"error": {"message": "Bad key sk-123456789"}})
    env = {"MINE": "sk-123456789"}
    async with serving(lambda _: answer, env, api_key_env="MINE") as (_, endpoint):
        fault = await ask(endpoint)
    assert fault.kind == "rejected"
    assert "MINE" in fault.message
    assert "sk-123456789" not in fault.message


async def test_an_unreachable_server_costs_nothing():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
    async with serving(base_url=f"http://me:hush@127.0.0.1:{port}/v1?key=hush") as (_, endpoint):
        fault = await ask(endpoint)
    assert (fault.kind, fault.maybe_billed) == ("transient", False)
    assert f"http://127.0.0.1:{port}/v1 cannot be reached (connection refused)" in fault.message
    assert "hush" not in fault.message


async def test_an_address_that_is_no_url_is_explained():
    async with serving(base_url="not a url") as (_, endpoint):
        assert "not an HTTP URL" in (await ask(endpoint)).message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "sent", [b"", b"nonsense\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"]
)
async def test_a_connection_lost_after_sending_may_be_billed(sent, stream):
    async def hang_up(reader, writer):
        await reader.readuntil(b"}]")
        writer.write(sent)
        writer.close()

    async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as rude:
        url = f"http://127.0.0.1:{rude.sockets[0].getsockname()[1]}/v1"
        async with serving(base_url=url, stream=stream) as (_, endpoint):
            fault = await ask(endpoint)
    assert (fault.kind, fault.maybe_billed) == ("transient", True)


async def test_a_call_past_its_timeout_may_be_billed():
    async with serving(lambda _: HANG, timeout=0.05) as (_, endpoint):
        fault = await ask(endpoint)
    assert (fault.kind, fault.maybe_billed) == ("transient", True)
    assert "0.05 s" in fault.message


@pytest.mark.parametrize("stream", [False, True])
async def test_cancelling_hangs_up(stream):
    async with serving(lambda _: HANG, stream=stream) as (server, endpoint):
        call = asyncio.create_task(ask(endpoint))
        await server.arrived(1)
        call.cancel()
        await server.disconnected(1)
    assert call.cancelled()


async def test_the_pool_holds_no_call_back():
    async def hang(_):
        return HANG

    async with serving(hang) as (server, endpoint):
        in_flight = [asyncio.create_task(ask(endpoint)) for _ in range(110)]
        await server.arrived(110)
        for call in in_flight:
            call.cancel()
        await asyncio.wait(in_flight)
    assert len(server.requests) == 110


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("answer", "kind", "billed"),
    [
        (raw(503, "busy"), "transient", False),
        (raw(308, "", {"Location": "/elsewhere"}), "rejected", False),
        (raw(200, "<html>", {"Content-Type": "text/html"}), "rejected", False),
        (raw(200, {"error": {"code": 503, "message": "Busy"}}), "transient", True),
        (raw(200, {"choices": None}), "transient", True),
        (raw(200, '{"choices": ['), "transient", True),
        (raw(200, "[" * 100_000), "transient", True),
        (raw(200, events(delta(content="Ly"))), "transient", True),
        (raw(200, events(delta(content="Ly")) + "data: [DONE]\n\n"), "transient", True),
        (raw(200, events(delta(content="Ly"), delta("error"))), "transient", True),
        (raw(200, events({"choices": [], "error": {"code": 502}})), "transient", True),
        (raw(200, events(delta("content_filter"))), "refused", True),
        (
            raw(200, 'data: {}\n\nevent: error\ndata: {"code": "tool_use_failed"}\n\n'),
            "bad_output",
            True,
        ),
    ],
)
async def test_a_failed_call_is_one_request_and_one_fault(answer, kind, billed, stream):
    async with serving(lambda _: answer, stream=stream) as (server, endpoint):
        fault = await ask(endpoint)
    assert (fault.kind, fault.maybe_billed, len(server.requests)) == (kind, billed, 1)


async def test_a_stream_survives_comments_crlf_and_unicode_line_breaks():
    body = ": wait\n\n" + events(delta(content="a\u2028b\x85c"), delta("stop"))
    answer = raw(200, body.replace("\n", "\r\n"), {"Content-Type": "text/plain"})
    async with serving(lambda _: answer, stream=True) as (_, endpoint):
        reply = await ask(endpoint)
    assert (reply.text, reply.estimated) == ("a\u2028b\x85c", True)


async def test_a_refused_limit_is_renamed_once_for_all_calls():
    error = {"message": "'max_tokens' is not supported here.", "param": "max_tokens"}
    async with serving(refusing(lambda r: "max_tokens" in r, error)) as (server, endpoint):
        replies = await asyncio.gather(*(ask(endpoint) for _ in range(20)))
        before = len(server.requests)
        later = await ask(endpoint)
    assert {reply.text for reply in replies} == {"Lyon"}
    assert replies[0].repairs == ("renamed max_tokens to max_completion_tokens",)
    assert (later.repairs, len(server.requests)) == ((), before + 1)
    assert all(r.get("max_tokens", r.get("max_completion_tokens")) == 50 for r in server.requests)


async def test_the_limit_is_never_dropped():
    error = "Unsupported: max_tokens, max_completion_tokens"
    async with serving(refusing(lambda _: True, error)) as (server, endpoint):
        fault = await ask(endpoint)
    assert fault.kind == "rejected"
    assert [r.keys() - {"model", "messages"} for r in server.requests] == [
        {"max_tokens"},
        {"max_completion_tokens"},
    ]


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("temperature", {"message": "Unsupported value: only 1 is taken", "param": "temperature"}),
        ("user", "Unrecognized request argument supplied: user"),
        ("stream_options", [{"loc": ["body", "stream_options"], "type": "extra_forbidden"}]),
        ("response_format", "response_format must be 'text'"),
    ],
)
async def test_only_the_refused_parameter_is_dropped(name, error):
    options = {"temperature": 0, "user": "u", "response_format": {"type": "json_object"}}
    script = refusing(lambda request: name in request, error)
    async with serving(script, options=options, stream=True) as (server, endpoint):
        reply = await ask(endpoint)
    first, second = server.requests
    assert first.keys() - second.keys() == {name}
    assert reply.repairs == (f"dropped the parameter {name}",)


@pytest.mark.parametrize(
    "error",
    ["temperature must be at most 2", "This provider does not support tools", "max_tokens > 40"],
)
async def test_an_error_that_refuses_no_parameter_changes_nothing(error):
    options = {"temperature": 9, "provider": {"data_collection": "deny"}}
    async with serving(refusing(lambda _: True, error), options=options) as (server, endpoint):
        fault = await ask(endpoint)
    assert (fault.kind, len(server.requests)) == ("rejected", 1)


@pytest.mark.parametrize("field", ["reasoning_content", "seal"])
async def test_echoed_fields_are_sent_until_refused(field):
    call = {"id": "c", "type": "function", "function": {"name": "track"}, "seal": "s"}
    history = [*MESSAGES, {"role": "assistant", "tool_calls": [call], "reasoning_content": "r"}]
    before = json.dumps(history)
    script = refusing(lambda r: field in json.dumps(r), f"messages.2: '{field}' is unsupported")
    async with serving(script) as (server, endpoint):
        reply = await ask(endpoint, messages=history)
    assert reply.repairs == (f"dropped {field} from earlier messages",)
    assert json.dumps(server.requests[0]["messages"]) == before == json.dumps(history)


async def test_a_server_that_may_not_show_the_model_its_schema_gets_it_in_the_prompt_too():
    async with serving() as (server, endpoint):
        await ask(endpoint, output_schema=CITY)

    [request] = server.requests
    instructions, _, shown = request["messages"][0]["content"].partition("this schema: ")
    assert (instructions.split()[0], json.loads(shown)) == ("Clerk", CITY)
    assert request["response_format"]["json_schema"]["schema"] == CITY


@pytest.mark.parametrize(("refused", "last"), [(1, "json_object"), (2, None)])
async def test_a_refused_format_steps_down_with_the_schema_in_the_prompt(refused, last):
    formats = ["json_schema", "json_object"][:refused]
    script = refusing(lambda r: format_of(r) in formats, "No such response_format")
    async with serving(script) as (server, endpoint):
        await ask(endpoint, output_schema=CITY)
        await ask(endpoint, output_schema={"type": "object", "required": ["town"]})
    assert [format_of(request) for request in server.requests] == [*formats, last, last]
    assert server.requests[0]["response_format"]["json_schema"]["strict"] is True
    system = server.requests[-1]["messages"][0]["content"]
    assert system.startswith("Clerk")
    assert "JSON" in system
    assert "town" in system


async def test_one_refused_schema_does_not_weaken_the_others():
    script = refusing(
        lambda request: "minimum" in json.dumps(request.get("response_format")),
        "Invalid schema for response_format 'output'",
    )
    async with serving(script) as (server, endpoint):
        await ask(endpoint, output_schema={"type": "object", "minimum": 1})
        await ask(endpoint, output_schema=CITY)
    assert [*map(format_of, server.requests)] == ["json_schema", "json_object", "json_schema"]


@pytest.mark.parametrize("answer", ['{"value": ["Lyon"]}', '["Lyon"]'])
async def test_a_list_is_asked_for_inside_an_object(answer):
    async with serving(lambda _: answer) as (server, endpoint):
        reply = await ask(endpoint, output_schema={"type": "array", "items": {"type": "string"}})
    assert server.requests[0]["response_format"]["json_schema"]["schema"]["type"] == "object"
    assert json.loads(reply.text) == ["Lyon"]


@pytest.mark.full
def test_importing_loads_neither_the_sdk_nor_the_prices():
    code = (
        "import sys, callboard.actors.models.endpoint, callboard.actors.models.prices;"
        "print({'openai', 'aiohttp', 'genai_prices'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
