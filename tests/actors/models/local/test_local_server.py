import asyncio
import threading

import openai
import pytest
from aiohttp import web

from callboard.actors.models.local.server import Piece, make_runner
from support.servers import free_port


class Echo:
    """Stands in for the model: says the last message back, a character at a time."""

    def __init__(self):
        self.heard = []
        self.may_answer = threading.Event()
        self.may_answer.set()

    def generate(self, prompt):
        self.heard.append(text := prompt.messages[-1]["content"])
        self.may_answer.wait(30)
        yield from map(Piece, text)
        yield Piece("", "stop", 7, len(text))


@pytest.fixture
async def served():
    runner = make_runner(model := Echo(), "key")
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    url = f"http://127.0.0.1:{port}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key="key", max_retries=0) as client:
        yield model, client, runner.server
    await runner.cleanup()


async def ask(client, text, **options):
    messages = [{"role": "user", "content": text}]
    return await client.chat.completions.create(model="m", messages=messages, **options)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_wrong_key_or_option_never_reaches_the_model(served):
    model, client, _ = served

    with pytest.raises(openai.AuthenticationError):
        await ask(client.with_options(api_key="other"), "Hi")
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        await ask(client, "Hi", max_tokens=0)

    assert model.heard == []


async def test_a_streamed_call_arrives_as_a_tool_call_with_usage(served):
    _, client, _ = served
    text = '{"name": "clock", "arguments": {"zone": "UTC"}}'
    tools = [{"type": "function", "function": {"name": "clock"}}]

    *chunks, last = [chunk async for chunk in await ask(client, text, tools=tools, stream=True)]

    deltas = [chunk.choices[0].delta for chunk in chunks]
    [call] = [call.function for delta in deltas for call in delta.tool_calls or ()]
    assert (call.name, call.arguments) == ("clock", '{"zone": "UTC"}')
    assert not any(delta.content for delta in deltas)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    assert last.usage.total_tokens == 7 + len(text)


async def test_queued_work_is_dropped_when_its_client_has_gone(served):
    model, client, server = served
    model.may_answer.clear()
    first = asyncio.create_task(ask(client, "first"))
    await until(lambda: model.heard)
    abandoned = asyncio.create_task(ask(client, "abandoned"))
    await until(lambda: server.requests_count == 2)

    abandoned.cancel()
    await until(lambda: len(server.connections) == 1)
    model.may_answer.set()
    await first
    await ask(client, "last")

    assert model.heard == ["first", "last"]
