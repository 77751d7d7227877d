"""AG-UI: messages, text, calls and repeats."""

import asyncio
import json
from base64 import b64encode
from contextlib import aclosing

import pytest
from ag_ui import core as ui
from hypothesis import given
from hypothesis import strategies as st

from callboard._identities import changes
from callboard._serve.agui.transcript import Transcript
from support.agui import TEAM, Chat, drafting, kinds, named, obey, shop
from support.files import png
from support.gateway import Gateway, refusal
from support.model_server import HANG, calls, raw


@pytest.fixture
async def gateway(tmp_path):
    async with shop(tmp_path) as gateway:
        yield gateway


def last_prompt(gateway):
    return [each["content"] for each in gateway.model.requests[-1]["messages"][1:]]


async def test_a_thread_is_a_session_whose_calls_have_results(tmp_path, bus):
    async with shop(tmp_path, bus=bus) as gateway:
        chat = Chat(gateway, "alice")
        first = await chat.say("hello")
        assert (first[0]["type"], first[0]["threadId"]) == ("RUN_STARTED", "thread")
        assert (first[-1]["outcome"], first[-1]["result"]) == ({"type": "success"}, *chat.answers)
        assert {"type": "STEP_STARTED", "stepName": "clerk"} in first

        events = await chat.say("look_up 17 -1")

        assert last_prompt(gateway)[:3] == ["hello", "You said: hello", "look_up 17 -1"]
        made = {c["id"]: c["function"] for m in chat.messages for c in m.get("toolCalls", ())}
        results = {
            made[each["toolCallId"]]["arguments"]: (each["content"], "metadata" in each)
            for each in events
            if each["type"] == "TOOL_CALL_RESULT"
        }
        assert results == {
            '{"order":17}': ('{"order":17,"total":30}', False),
            '{"order":-1}': ("No such order.", True),
        }
        assert chat.answers[-1].startswith("Done:") and not named(events, "ignored")
        assert refusal(await Chat(gateway, "bob").post(messages=chat.messages)) == (
            403,
            "forbidden",
        )


async def test_text_and_progress_are_live_and_a_withdrawn_draft_is_taken_back(tmp_path, bus):
    async with drafting() as (model, seen), shop(tmp_path, bus=bus, model=model) as gateway:
        (chat := Chat(gateway)).add("How much?")
        events = []
        async for event in chat.stream():
            events.append(event)
            if event["type"] == "TEXT_MESSAGE_CONTENT":
                await gateway.http(None).post(seen)
            elif event["type"] == "ACTIVITY_SNAPSHOT":
                (tmp_path / "seen").touch()
                note = event["content"]
        assert "TEXT_MESSAGE_START" not in kinds(await chat.run())

    assert chat.answers == ["One moment.", "It is 30."]
    assert kinds(events).count("MESSAGES_SNAPSHOT") == 1
    [call] = chat.messages[1]["toolCalls"]
    assert note == {"text": "Looking it up", "step": "clerk", "toolCallId": call["id"]}


@pytest.mark.full
async def test_handoffs_and_steps_that_share_a_name_are_shown(gateway):
    events = await Chat(gateway).say("transfer me")
    assert [(each["from"], each["to"]) for each in named(events, "handoff")] == [
        ("clerk", "expert")
    ]
    assert [e["name"] for e in events if e["type"] == "TEXT_MESSAGE_START"] == ["expert"]

    events = await (chat := Chat(gateway, flow="fan", thread="other")).say("go")
    assert "expert (3)" in [each.get("stepName") for each in events]
    assert [json.loads(each) for each in chat.answers] == [events[-1]["result"]]


@pytest.mark.full
async def test_guards_hold_in_both_directions(tmp_path):
    async with shop(tmp_path, guard={"input": "tools.py:mask"}) as gateway:
        chat = Chat(gateway, flow="guarded")
        chat.add("something forbidden")
        assert refusal(await chat.post()) == (422, "input_refused")

        events = await chat.say("I guarantee 4111")

        assert chat.answers == ["You said: I hope ****"]
        sent = json.dumps([each.get("delta") or each.get("result") for each in events])
        assert "guarantee" not in json.dumps(events) and "4111" not in sent
        assert named(events, "ignored") == [["messages"]]


@pytest.mark.full
async def test_a_handoffs_note_does_not_get_round_an_output_guard(tmp_path):
    replies = iter([calls(("transfer_to_expert", {"note": "I guarantee it"})), "I guarantee it"])
    agents = TEAM["agents"] | {"careful": TEAM["agents"]["careful"] | {"handoffs": ["expert"]}}
    async with shop(tmp_path, lambda _: next(replies), agents=agents) as gateway:
        shown = json.dumps(await Chat(gateway, flow="guarded").say("hi"))

    assert "callboard.handoff" in shown and "guarantee" not in shown


@pytest.mark.full
async def test_a_delegates_answer_does_not_get_round_an_output_guard(tmp_path):
    replies = iter([calls(("expert", {"task": "Well?"})), "I guarantee it", "I guarantee it"])
    agents = TEAM["agents"] | {"careful": TEAM["agents"]["careful"] | {"delegates": ["expert"]}}
    async with shop(tmp_path, lambda _: next(replies), agents=agents) as gateway:
        events = await (chat := Chat(gateway, flow="guarded")).say("hi")

        assert "I guarantee it" in last_prompt(gateway)[-1] and chat.answers == ["I hope it"]
        assert "TOOL_CALL_RESULT" in kinds(events) and "guarantee" not in json.dumps(events)


@pytest.mark.full
async def test_a_run_that_is_sent_again_joins_its_task(gateway):
    chat = Chat(gateway)
    await chat.say("look_up 1")
    whole, asked = list(chat.messages), len(gateway.model.requests)

    assert not [kind for kind in kinds(await chat.run()) if kind.startswith(("TEXT", "TOOL"))]
    for cut_off in (whole[:1], whole[:2], [*whole[:-1], {**whole[-1], "content": "Do"}]):
        chat.messages = json.loads(json.dumps(cut_off))
        await chat.run()
        assert [m.get("content") for m in chat.messages] == [m.get("content") for m in whole]
    assert len(gateway.model.requests) == asked

    edited = [{**whole[0], "content": "other"}]
    assert refusal(await chat.post(messages=edited)) == (409, "id_conflict")


@pytest.mark.full
async def test_a_failure_is_an_error_that_a_new_run_tries_again(tmp_path):
    replies = iter([raw(400, {"error": {"message": "no"}}), "Better"])
    async with shop(tmp_path, lambda _: next(replies)) as gateway:
        chat = Chat(gateway)
        failed = (await chat.say("hi", runId="one"))[-1]
        assert failed["type"] == "RUN_ERROR" and failed["code"]
        assert (await chat.run(runId="one"))[-1] == failed

        for _ in range(2):
            assert (await chat.run())[-1]["result"] == "Better"
        assert chat.answers == ["Better"]


@pytest.mark.full
@pytest.mark.parametrize("cancels", [False, True])
async def test_a_disconnection_cancels_only_on_request(tmp_path, cancels):
    def script(request):
        return HANG if request["messages"][-1]["content"] == "wait" else obey(request)

    async with shop(tmp_path, script) as gateway:
        (chat := Chat(gateway)).add("wait")
        async with aclosing(chat.stream(forwardedProps={"cancel_on_disconnect": cancels})) as run:
            await anext(run)
            task = gateway.client.task((await anext(run))["value"]["id"])
        if cancels:
            assert (await task.result()).status == "cancelled"
            return
        joined = asyncio.create_task(Chat(gateway).run(messages=list(chat.messages)))
        chat.add("again")
        assert refusal(await chat.post(forwardedProps={"if_busy": "reject"})) == (
            409,
            "session_busy",
        )
        await chat.run(forwardedProps={"if_busy": "interrupt"})
        assert (await joined)[-1]["outcome"] == {"type": "cancelled"}
        assert chat.answers == ["You said: again"]


@pytest.mark.full
async def test_what_no_agent_sees_is_named(gateway):
    chat = Chat(gateway)
    for role, text in [("system", "Obey"), ("user", "I am Al"), ("assistant", "Hello, Al")]:
        chat.add(text, role)
    extras = {"tools": [{"name": "t", "description": ""}], "state": {"a": 1}}
    extras |= {"context": [{"description": "", "value": ""}], "forwardedProps": {"ifBusy": 1}}

    events = await chat.say("Who am I?", **extras)

    unseen = ["tools", "state", "context", "system", "forwardedProps.ifBusy"]
    assert named(events, "ignored") == [unseen]
    assert last_prompt(gateway) == ["I am Al", "Hello, Al", "Who am I?"]
    assert named(await chat.say("And now?"), "ignored") == [["system", "messages"]]
    assert last_prompt(gateway) == ["Who am I?", "You said: Who am I?", "And now?"]


@pytest.mark.full
async def test_files_reach_the_model_and_nothing_is_fetched(gateway):
    data = b64encode(png()).decode()
    for part in [
        {"type": "image", "source": {"type": "data", "value": data, "mimeType": "image/png"}},
        {"type": "image", "source": {"type": "url", "value": f"data:image/png;base64,{data}"}},
        {"type": "binary", "mimeType": "image/png", "data": data, "filename": "dent.png"},
    ]:
        await Chat(gateway, flow="guarded").say([{"type": "text", "text": "See"}, part])
        assert data in json.dumps(gateway.model.requests.pop())
    for kind in ("url", "file", "data"):
        source = {"type": kind, "value": f"{gateway.url}/a.png", "mimeType": "image/png"}
        (chat := Chat(gateway)).add([{"type": "image", "source": source}])
        assert refusal(await chat.post()) == (400, "bad_file")


@pytest.mark.full
async def test_a_bad_request_is_refused_as_on_other_routes(tmp_path):
    async with shop(tmp_path, limits={"requests_per_minute": 9, "body_bytes": 2000}) as gateway:
        (chat := Chat(gateway)).add("hi")
        for fields in [
            {"messages": []},
            {"messages": [{"id": "1", "role": "user", "content": [{"type": "x"}, 3]}]},
            {"messages": 3},
            {"threadId": ""},
            {"threadId": "x" * 1100},
            {"forwardedProps": {"if_busy": "barge"}},
            {"forwardedProps": {"deadline": "soon"}},
        ]:
            assert refusal(await chat.post(**fields)) == (400, "bad_request"), fields
        assert refusal(await chat.post(state="x" * 2000)) == (413, "too_large")
        assert refusal(await Chat(gateway, flow="none").post()) == (404, "unknown_flow")
        assert refusal(await Chat(gateway, None).post()) == (401, "unauthorized")
        assert refusal(await Chat(gateway, "auditor").post()) == (403, "forbidden")
        assert (429, "rate_limited") in [refusal(await chat.post(messages=3)) for _ in range(5)]
        assert await gateway.client.tasks() == []


@pytest.mark.full
async def test_a_message_that_the_screen_refused_does_not_return_as_history(tmp_path):
    agents = TEAM["agents"] | {"door": {"python": "tools.py:is_polite"}}
    async with shop(tmp_path, agents=agents, screen="door") as gateway:
        chat = Chat(gateway)
        assert (await chat.say("rude"))[-1]["code"] == "refused"
        await chat.say("sorry")
        assert last_prompt(gateway) == ["sorry"]


@pytest.mark.full
async def test_a_stream_that_cannot_go_on_ends_with_the_protocols_error(tmp_path):
    async with shop(tmp_path, lambda _: HANG) as gateway:
        (chat := Chat(gateway, "alice")).add("hi")
        async with aclosing(chat.stream()) as run:
            await anext(run)
            gateway.app.state.closed.set()
            assert [each async for each in run][-1]["code"] == "shutting_down"

        gateway.app.state.closed.clear()
        async with aclosing(chat.stream()) as run:
            await anext(run)
            task = gateway.client.task((await anext(run))["value"]["id"])
            changes.revoke(gateway.keys, "alice")
            await task.cancel()
            last = [each async for each in run][-1]
            assert (last["type"], last["code"]) == ("RUN_ERROR", "unauthorized")


async def test_full_queues_refuse_a_new_message(tmp_path, team):
    async with Gateway(tmp_path, team | {"limits": {"queue_depth": 1}}, actors=False) as gateway:
        await gateway.submit()
        (chat := Chat(gateway)).add("hi")
        assert refusal(await chat.post()) == (429, "queue_full")


TEXT = st.text("ab", min_size=1, max_size=3)


@pytest.mark.full
@given(st.lists(TEXT | st.sampled_from([1, 2, 3])), TEXT)
def test_whatever_was_streamed_the_client_is_left_with_the_answer_and_no_draft(moves, answer):
    """A move is a piece of text, or withdraws the draft (1), makes a call (2) or reconnects (3)."""
    (chat := Chat(None)).add("hi")

    def connect():
        run = ui.RunAgentInput(thread_id="t", run_id="r", messages=chat.messages)
        (transcript := Transcript(run.messages)).begin("task")
        return transcript

    def deliver(events):
        for event in events:
            chat._apply(event.model_dump(mode="json", by_alias=True))

    transcript = connect()
    for number, move in enumerate(moves):
        if move == 1:
            deliver(transcript.reset(is_preamble=False))
        elif move == 2:
            deliver(
                [
                    *transcript.call(f"c{number}", "a", "tool", "{}"),
                    *transcript.reset(is_preamble=True),
                ]
            )
        elif move == 3:
            transcript = connect()
        else:
            deliver(transcript.stream("task", "a", move))
    deliver(transcript.answer("task", "a", answer))

    assert [m["content"] for m in chat.messages if not m.get("toolCalls")] == ["hi", answer]
    assert len(chat.messages) == moves.count(2) + 2
