"""AG-UI: approvals and questions as interrupts."""

import json
from datetime import datetime

import pytest

from support.agui import TEAM, Chat, kinds, named, paid, shop
from support.gateway import refusal
from support.model_server import raw

YES = {"approved": True}


@pytest.fixture
async def gateway(tmp_path):
    async with shop(tmp_path) as gateway:
        yield gateway


def error_of(events):
    assert kinds(events) == ["RUN_STARTED", "RUN_ERROR"]
    return events[-1]["code"]


async def test_calls_are_approved_edited_and_rejected_once(tmp_path, bus):
    async with shop(tmp_path, bus=bus) as gateway:
        chat = Chat(gateway)
        await chat.say("refund 1 2 3 4")
        made = {c["id"]: c["function"] for m in chat.messages for c in m.get("toolCalls", ())}
        replies = {1: YES, 2: {**YES, "editedArgs": {"order": 20}}, 3: {"approved": False}, 4: None}
        results = []
        while asked := chat.interrupts:
            assert {each["reason"] for each in asked} == {"tool_call"}
            orders = [json.loads(made[each["toolCallId"]]["arguments"]) for each in asked]
            assert orders == [each["metadata"]["callboard"]["arguments"] for each in asked]
            payloads = [replies[each["order"]] for each in orders]
            events = await chat.resume(*payloads)
            assert "TOOL_CALL_START" not in kinds(events)
            results += [e["toolCallId"] for e in events if e["type"] == "TOOL_CALL_RESULT"]
            last = asked

        assert (sorted(results), len(made), paid(tmp_path)) == (sorted(made), 4, ["1", "20"])
        chat.interrupts = last
        assert (await chat.resume(*payloads))[-1]["outcome"] == {"type": "success"}
        assert (len(chat.answers), paid(tmp_path)) == (1, ["1", "20"])


@pytest.mark.full
async def test_a_bad_resume_decides_nothing(gateway, tmp_path):
    chat = Chat(gateway)
    await chat.say("refund 1")
    [asked] = chat.interrupts
    edits = [{**YES, "editedArgs": {"order": "x"}}, {**YES, "edited_args": {"order": 2}}]

    for payload in ["yes", {}, {"approved": "no"}, {**YES, "reason": 3}, *edits]:
        assert error_of(await chat.resume(payload)) == "bad_decision", payload
    for id in ("nonsense", asked["id"] + "0"):
        events = await chat.run(resume=[{"interruptId": id, "status": "resolved", "payload": YES}])
        assert events[-1]["code"] == "unknown_question"
    assert error_of(await chat.resume(YES, threadId="other")) == "unknown_question"

    assert paid(tmp_path) == []
    await chat.resume(True)
    assert paid(tmp_path) == ["1"]


@pytest.mark.full
async def test_one_who_may_not_decide_is_told_and_carries_on_later(gateway, tmp_path):
    chat = Chat(gateway, "alice")
    await chat.say("refund 1")
    [asked] = chat.interrupts
    assert asked["metadata"]["callboard"]["mayDecide"] is False
    assert error_of(await chat.resume(YES)) == "forbidden"

    chat.add("meanwhile")
    await chat.resume(None)
    assert (chat.answers, chat.interrupts, paid(tmp_path)) == (["You said: meanwhile"], [asked], [])

    await gateway.http("boss").post(f"/v1/approvals/{asked['id']}", json={"decision": "approve"})
    events = await chat.resume({"approved": False})
    assert [(e["decision"], e["by"]) for e in named(events, "decided")] == [("approve", "boss")]
    assert (chat.answers, chat.interrupts) == (["You said: meanwhile", "Done: refunded 1"], [])


@pytest.mark.full
async def test_a_late_approval_carries_on_with_the_rejection(tmp_path):
    timed = {"python": "tools.py:refund", "approval": {"by": "human", "timeout": 2}}
    async with shop(tmp_path, tools=TEAM["tools"] | {"refund": timed}) as gateway:
        [task] = named(await (chat := Chat(gateway)).say("refund 1"), "task")
        assert datetime.fromisoformat(chat.interrupts[0]["expiresAt"]).tzinfo
        async for _ in gateway.client.task(task["id"]).events():
            pass

        events = await chat.resume(YES)

        assert [each["decision"] for each in named(events, "decided")] == ["timeout"]
        assert "nobody decided" in chat.answers[0] and paid(tmp_path) == []


async def test_a_page_that_lost_its_interrupt_gets_it_again(gateway, tmp_path):
    await Chat(gateway).say("refund 1")
    reloaded = Chat(gateway)

    assert named(await reloaded.say("hello?"), "queued")
    await reloaded.resume(YES)

    assert reloaded.answers == ["Done: refunded 1", "You said: hello?"]


@pytest.mark.full
@pytest.mark.parametrize(("if_busy", "left"), [("overtake", 1), ("interrupt", 0), ("queue", 0)])
async def test_a_new_message_can_pass_an_interrupt(gateway, tmp_path, if_busy, left):
    chat = Chat(gateway)
    await chat.say("refund 1")
    chat.add("never mind")

    await chat.resume(None, forwardedProps={"if_busy": if_busy})

    assert (chat.answers[-1], len(chat.interrupts)) == ("You said: never mind", left)
    assert paid(tmp_path) == []


@pytest.mark.full
async def test_a_gate_holds_its_input_back_from_one_who_may_not_decide(gateway):
    events = await (chat := Chat(gateway, "alice", "gated")).say("hi")
    assert "You said" not in json.dumps(events)

    chat.by = "operator"
    await chat.run()
    assert chat.interrupts[0]["metadata"]["callboard"]["input"] == "You said: hi"
    chat.by = "boss"
    await chat.resume({**YES, "value": "Edited"})
    assert chat.answers == ["Edited"]


async def test_a_question_takes_its_answer(tmp_path):
    agents = TEAM["agents"] | {"clerk": {"instructions": "Clerk", "fallback": "human"}}
    async with shop(tmp_path, lambda _: raw(400, "no"), agents=agents) as gateway:
        await (chat := Chat(gateway)).say("hi")
        assert chat.interrupts[0]["reason"] == "input_required"
        await chat.resume("By hand")
        assert chat.answers == ["By hand"]


@pytest.mark.full
async def test_tenants_with_the_same_thread_and_message_share_nothing(gateway, tmp_path):
    gateway.bind("ann", "acme")
    gateway.bind("gus", "globex")
    ann, gus = Chat(gateway, "ann"), Chat(gateway, "gus")
    [task] = named(await ann.say("refund 1"), "task")
    gus.messages, gus.interrupts = [{**ann.messages[0], "content": "mine"}], ann.interrupts

    assert error_of(await gus.resume(YES)) == "unknown_question"
    assert refusal(await gus.post(forwardedProps={"tenant": "acme"})) == (403, "forbidden")
    await gus.run()
    assert (gus.answers, paid(tmp_path)) == (["You said: mine"], [])
    await ann.resume(YES)
    assert (await gateway.client.task(f"acme/{task['id']}").result()).output == ann.answers[0]
