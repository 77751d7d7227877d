"""Signals over HTTP, and waits in the chat endpoint and AG-UI."""

import pytest

from callboard.actors.router import signals
from support.agui import Chat, named
from support.gateway import Gateway, refusal


@pytest.fixture
def team():
    flows = {"main": {"wait": "cancel", "timeout": "1h"}}
    return {"agents": {"a": {"instructions": "A"}}, "flows": flows}


async def test_a_signal_ends_a_wait_whatever_their_names(tmp_path, team, bus):
    async with Gateway(tmp_path, team, bus=bus) as gateway:
        await gateway.run(id="a/b")
        path, http = "/v1/tasks/a%2Fb/signals/cancel", gateway.http()
        assert (await http.post(path, json={"value": [1], "key": "k"})).status_code == 202
        assert (await gateway.client.task("a/b").result()).output == [1]
        again = await http.post(path, json={"value": [2], "key": "k"})
        assert (again.status_code, again.json()["output"]) == (200, [1])


@pytest.mark.full
async def test_bad_signals_and_the_routers_refusal_are_errors(gateway, monkeypatch):
    monkeypatch.setattr(signals, "MOST_KEPT_SIGNALS", 1)
    await gateway.run(id="t")
    post = gateway.http().post
    assert refusal(await post("/v1/tasks/u/signals/n")) == (404, "unknown_task")
    assert refusal(await post("/v1/tasks/t/signals/a%20b")) == (400, "bad_request")
    for body in ({"key": ""}, {"key": 1}, {"valeu": 1}):
        assert refusal(await post("/v1/tasks/t/signals/n", json=body)) == (400, "bad_request")
    assert (await post("/v1/tasks/t/signals/n")).json()["status"] == "waiting"
    assert refusal(await post("/v1/tasks/t/signals/n")) == (409, "too_many_signals")


async def test_only_whoever_may_cancel_a_task_may_signal_it(gateway):
    gateway.bind("ann", "acme")
    gateway.bind("zed", "other")
    gateway.bind("eye", "acme", ["read"])
    await gateway.submit(id="t", by="ann")
    path = "/v1/tasks/t/signals/cancel"
    assert refusal(await gateway.http("zed").post(path)) == (404, "unknown_task")
    assert refusal(await gateway.http("eye").post(path)) == (403, "forbidden")
    sent = await gateway.http("ann").post(path, json={"value": 1})
    assert (sent.status_code, sent.json()["id"]) == (202, "t")
    assert (await gateway.client.task("acme/t").result()).output == 1


async def test_a_signal_is_stored_while_no_router_runs(idle):
    await idle.submit(id="t")
    sent = await idle.http().post("/v1/tasks/t/signals/n")
    assert (sent.status_code, sent.json()["status"]) == (202, "running")


async def test_the_chat_endpoint_names_the_signal(gateway):
    asked = {"model": "main", "messages": [{"role": "user", "content": "hi"}]}
    error = (await gateway.http().post("/v1/chat/completions", json=asked)).json()["error"]
    assert "waiting for the signal cancel" in error["message"]


async def test_an_interrupt_for_a_wait_decides_nothing(gateway):
    chat = Chat(gateway)
    await chat.say("hi")
    [wait] = chat.interrupts
    facts = wait["metadata"]["callboard"]
    assert (wait["reason"], facts["mayDecide"]) == ("callboard:signal", False)
    await chat.resume(None)
    assert chat.interrupts == [wait]
    assert (await chat.resume({"approved": True}))[-1]["code"] == "bad_decision"

    await gateway.client.signal(facts["task"], facts["signal"], "here")
    chat.interrupts = [wait]
    events = await chat.resume(None)
    assert events[-1]["result"] == "here"
    assert [each["decision"] for each in named(events, "decided")] == ["signalled"]
