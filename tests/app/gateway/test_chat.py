import asyncio
from contextlib import asynccontextmanager

import openai
import pytest

from callboard.actors.models.endpoint import Endpoint
from callboard.contracts.models import ModelFault, ModelReply, ToolCall
from support.gateway import Gateway
from support.model_server import completion, raw

HI = [{"role": "user", "content": "hi"}]


@asynccontextmanager
async def sdk(gateway, who="alice"):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.tokens[who]) as ai:
        yield ai


def text_of(chunks):
    return [c.choices[0].delta.content for c in chunks if c.choices and c.choices[0].delta.content]


@pytest.fixture
def drafts(monkeypatch):
    """Each model call starts the next draft and waits for release. One ending in `...` fails."""
    queue, released = [], asyncio.Event()

    async def complete(self, request, on_text):
        draft = queue.pop(0)
        on_text(draft[:5])
        await released.wait()
        if draft.endswith("..."):
            return ModelFault("transient", "The stream broke.")
        return ModelReply(draft, input_tokens=3, output_tokens=2)

    monkeypatch.setattr(Endpoint, "complete", complete)
    return queue, released


@pytest.mark.full
async def test_flows_are_models_and_earlier_messages_are_history(gateway):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "system", "content": "Be a pirate."},
        *HI,
        {"role": "assistant", "content": "hello"},
        {"role": "user", "content": parts},
    ]
    async with sdk(gateway) as ai:
        assert [model.id async for model in ai.models.list()] == ["main", "gated", "plain"]
        reply = await ai.chat.completions.create(
            model="main", messages=messages, temperature=1, seed=None
        )
        plain = await ai.chat.completions.create(model="plain", messages=messages[1:])

    usage = (await gateway.client.task(reply.id).status()).usage
    assert reply.choices[0].message.content == "A(one\ntwo)"
    heard = [message["content"] for message in gateway.model.requests[0]["messages"]]
    assert heard == ["A", "hi", "hello", "one\ntwo"]
    assert reply.usage.total_tokens == usage.input_tokens + usage.output_tokens > 0
    assert reply.callboard["ignored"] == ["system", "temperature"]
    assert plain.callboard["ignored"] == ["history"]


async def test_what_cannot_be_answered_is_refused_before_a_task_starts(idle):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    async with sdk(idle) as ai:
        with pytest.raises(openai.NotFoundError, match="Did you mean 'main'"):
            await ai.chat.completions.create(model="mian", messages=HI)
        for options in ({"messages": image}, {"messages": []}, {"messages": HI, "n": 2}):
            with pytest.raises(openai.BadRequestError):
                await ai.chat.completions.create(model="main", **options)
    assert await idle.client.tasks() == []


@pytest.mark.full
@pytest.mark.parametrize(("flow", "code"), [("main", "model_rejected"), ("gated", "waiting")])
async def test_an_unfinished_task_is_an_error_that_is_not_retried(tmp_path, team, flow, code):
    async with Gateway(tmp_path, team, lambda _: raw(400, "No.")) as gateway, sdk(gateway) as ai:
        with pytest.raises(openai.APIStatusError) as whole:
            await ai.chat.completions.create(model=flow, messages=HI)
        (task,) = await gateway.client.tasks()
        with pytest.raises(openai.APIError) as streamed:
            async for _ in await ai.chat.completions.create(model=flow, messages=HI, stream=True):
                pass

    assert task.id in whole.value.message
    assert whole.value.code == streamed.value.code == code
    assert streamed.value.body["task_id"] in streamed.value.message


@pytest.mark.full
async def test_an_idempotency_key_gives_one_task_for_each_identity(gateway):
    request = {"model": "main", "messages": HI, "extra_headers": {"Idempotency-Key": "k"}}
    async with sdk(gateway) as alice, sdk(gateway, "bob") as bob:
        ids = [(await ai.chat.completions.create(**request)).id for ai in (alice, alice, bob)]

    assert ids[0] == ids[1] != ids[2]
    assert len(gateway.model.requests) == 2


@pytest.mark.full
async def test_a_stream_ends_with_the_degraded_notes_and_the_usage(tmp_path):
    team = {
        "model": {"stream": True},
        "agents": {"a": {"instructions": "A", "fallback": ["b"]}, "b": {"instructions": "B"}},
        "flows": {"main": ["a"]},
    }

    def script(request):
        return raw(400, "No.") if request["messages"][0]["content"] == "A" else "From b."

    async with Gateway(tmp_path, team, script) as gateway, sdk(gateway) as ai:
        stream = await ai.chat.completions.create(
            model="main", messages=HI, stream=True, stream_options={"include_usage": True}
        )
        *chunks, ending, last = [chunk async for chunk in stream]

    assert text_of(chunks) == ["From b."]
    assert ending.choices[0].finish_reason == "stop"
    assert [note["code"] for note in ending.callboard["degraded"]] == ["model_rejected"]
    assert last.usage.completion_tokens > 0


@pytest.mark.full
@pytest.mark.parametrize("last", ["b", {"route": "input", "cases": {"x": "a"}, "else": "b"}])
async def test_only_the_answering_agents_text_is_live(tmp_path, drafts, last):
    queue, released = drafts
    queue += ["Notes to self", "Final answer"]
    agents = {name: {"instructions": name} for name in "ab"}
    team = {"model": {"stream": True}, "agents": agents, "flows": {"main": ["a", last]}}
    async with Gateway(tmp_path, team) as gateway, sdk(gateway) as ai:
        stream = await ai.chat.completions.create(model="main", messages=HI, stream=True)
        await _release_first_draft(gateway, (await anext(stream)).id, released)
        live = await anext(stream)
        released.set()
        assert text_of([live, *[chunk async for chunk in stream]]) == ["Final", " answer"]


@pytest.mark.full
async def test_a_retry_that_says_the_same_goes_on_where_the_stream_broke(tmp_path, drafts):
    queue, released = drafts
    queue += ["Right start...", "Right answer"]
    team = {"model": {"stream": True}, "agents": {"a": {"instructions": "A"}}}
    async with Gateway(tmp_path, team) as gateway, sdk(gateway) as ai:
        stream = await ai.chat.completions.create(model="main", messages=HI, stream=True)
        assert text_of([await anext(stream), await anext(stream)]) == ["Right"]
        released.set()
        assert text_of([chunk async for chunk in stream]) == [" answer"]


@pytest.mark.full
async def test_what_is_said_before_a_call_stays_as_a_paragraph(tmp_path, monkeypatch):
    heard = asyncio.Event()

    async def complete(self, request, on_text):
        if request.messages[-1]["role"] == "tool":
            return ModelReply("It is 4.")
        on_text("Let me see.")
        await heard.wait()
        return ModelReply("Let me see.", calls=(ToolCall("read_ref", {"ref": "none"}),))

    monkeypatch.setattr(Endpoint, "complete", complete)
    team = {"model": {"stream": True}, "agents": {"a": {"tools": ["read_ref"]}}}
    async with Gateway(tmp_path, team) as gateway, sdk(gateway) as ai:
        stream = await ai.chat.completions.create(model="main", messages=HI, stream=True)
        assert text_of([await anext(stream), await anext(stream)]) == ["Let me see."]
        heard.set()
        assert text_of([chunk async for chunk in stream]) == ["\n\nIt is 4."]


@pytest.mark.full
async def test_live_text_that_a_crash_makes_void_is_an_error_and_not_an_answer(tmp_path, drafts):
    queue, released = drafts
    queue += ["First words", "Other words"]
    team = {"model": {"stream": True}, "agents": {"a": {"instructions": "A"}}}
    async with Gateway(tmp_path, team, actors=False) as gateway, sdk(gateway) as ai:
        stream = await ai.chat.completions.create(model="main", messages=HI, stream=True)
        async with Gateway(tmp_path):
            assert text_of([await anext(stream), await anext(stream)]) == ["First"]
        released.set()
        async with Gateway(tmp_path):
            with pytest.raises(openai.APIError, match="start again"):
                await anext(stream)


async def _release_first_draft(gateway, id, released):
    """Once listeners have heard it. The next call waits again."""
    async for event in gateway.client.task(id).events():
        if event.type == "text":
            released.set()
            released.clear()
            return


@pytest.mark.full
async def test_usage_has_cached_and_reasoning_tokens(tmp_path, team):
    usage = {
        "prompt_tokens": 50,
        "completion_tokens": 20,
        "prompt_tokens_details": {"cached_tokens": 30},
        "completion_tokens_details": {"reasoning_tokens": 12},
    }
    answer = completion("Hi.", usage)
    async with Gateway(tmp_path, team, lambda _: answer) as gateway, sdk(gateway) as ai:
        reply = await ai.chat.completions.create(model="main", messages=HI)

    assert reply.usage.total_tokens == 70
    assert reply.usage.prompt_tokens_details.cached_tokens == 30
    assert reply.usage.completion_tokens_details.reasoning_tokens == 12


async def test_a_retry_that_joins_in_mid_sentence_streams_the_whole_answer(tmp_path, drafts):
    queue, released = drafts
    queue += ["First words"]
    team = {"model": {"stream": True}, "agents": {"a": {"instructions": "A"}}}
    request = {"model": "main", "messages": HI, "stream": True}
    async with Gateway(tmp_path, team) as gateway, sdk(gateway) as ai:
        async with await ai.chat.completions.create(**request) as first:
            assert text_of([await anext(first), await anext(first)]) == ["First"]
        again = {"x-stainless-retry-count": "1"}
        stream = await ai.chat.completions.create(**request, extra_headers=again)
        released.set()
        assert "".join(text_of([chunk async for chunk in stream])) == "First words"
        assert len(await gateway.client.tasks()) == 1
