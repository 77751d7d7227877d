"""Our client against the A2A SDK's own server, over loopback, on both bindings and buses."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvicorn
from a2a import helpers, types
from a2a.server import routes
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette

from callboard._serve.server import _Server, listen, url_of
from callboard.bus.concurrency import background
from support.world import World, until


class Notary(AgentExecutor):
    def __init__(self):
        self.started, self.cancelled = [], []

    async def execute(self, context, event_queue):
        self.started.append(text := context.get_user_input())
        if text == "hello":
            await event_queue.enqueue_event(helpers.new_text_message("Hello to you."))
            return
        if not context.current_task:
            await event_queue.enqueue_event(helpers.new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        if text == "ask":
            await task.requires_input(task.new_agent_message([types.Part(text="Which court?")]))
        elif text == "hang":
            await asyncio.Future()
        else:
            await task.add_artifact([types.Part(text="Filed ")], "a")
            await task.add_artifact([types.Part(text=f"in {text}.")], "a", append=True)
            await task.complete()

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@asynccontextmanager
async def serving(notary, binding, streaming):
    with listen("127.0.0.1", 0) as listener:
        url = url_of(listener)
        interface = {"url": f"{url}/v1", "protocol_binding": binding, "protocol_version": "1.0"}
        card = types.AgentCard(
            name="notary",
            supported_interfaces=[interface],
            capabilities={"streaming": streaming},
            default_input_modes=["text/plain"],
        )
        handler = DefaultRequestHandler(notary, InMemoryTaskStore(), card)
        own = (
            routes.create_jsonrpc_routes(handler, "/v1")
            if binding == "JSONRPC"
            else routes.create_rest_routes(handler, path_prefix="/v1")
        )
        app = Starlette(routes=[*routes.create_agent_card_routes(card), *own])
        config = uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1)
        async with background((server := _Server(config)).serve([listener])) as running:
            yield url
            server.should_exit = True
            await asyncio.wait(running)


@pytest.mark.parametrize(("binding", "streaming"), [("JSONRPC", True), ("HTTP+JSON", False)])
async def test_a_message_a_task_a_question_and_a_cancel(bus, binding, streaming):
    async with (
        serving(notary := Notary(), binding, streaming) as url,
        World({"agents": {"legal": {"a2a": url}}}, bus=bus) as world,
    ):
        assert (await world.run("hello")).output == "Hello to you."
        assert (await world.run({"n": 1})).output == 'Filed in {"n":1}.'

        asked = await world.run("ask")
        assert asked.waiting_for[0].question == "Which court?"
        assert (await world.approve(asked, "Lyon")).output == "Filed in Lyon."

        task = await world.submit("hang")
        await until(lambda: "hang" in notary.started)
        await task.cancel()
        result = await world.result(task)
        await until(lambda: notary.cancelled)

    assert (result.status, result.degraded, len(notary.started)) == ("cancelled", [], 5)
