"""A2A: tokens, roles, tenants, limits, guards and the screen."""

import pytest
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError

from callboard._identities import changes
from support.a2a_caller import (
    TEAM,
    VERSION,
    Peer,
    fault,
    message,
    output,
    questions,
    rpc,
    shop,
    state,
)
from support.gateway import read_events


@pytest.mark.full
async def test_a_call_needs_a_token_and_a_role(gateway):
    asked = message("hi")
    missing = await rpc(gateway, "SendMessage", None, message=asked)
    assert fault(missing) == (401, -32000, "unauthorized")
    assert missing.headers["www-authenticate"] == "Bearer"
    assert fault(await rpc(gateway, "SendMessage", "auditor", message=asked))[0] == 403
    for method in ("GET", "POST", "DELETE"):
        reply = await gateway.http(None).request(method, "/a2a/tasks/x", headers=VERSION)
        assert (reply.status_code, reply.json()["error"]["status"]) == (401, "UNAUTHENTICATED")


async def test_a_page_from_an_allowed_origin_may_read_the_card_and_call(tmp_path):
    page = {"Origin": "https://shop.example"}
    async with shop(tmp_path, actors=False, origins=[page["Origin"]]) as gateway:
        card = await gateway.http(None).get("/.well-known/agent-card.json", headers=page)
        for reply in (card, await rpc(gateway, "ListTasks", headers=page)):
            assert reply.headers["access-control-allow-origin"] == page["Origin"]


@pytest.mark.full
async def test_anothers_task_is_answered_as_one_that_does_not_exist(gateway):
    gateway.bind("ann", "acme")
    gateway.bind("gus", "globex")
    ann, gus = await Peer.of(gateway, "ann"), await Peer.of(gateway, "gus")
    task = await gus.send("x", skill="twice", contextId="talk")
    alices = await (await Peer.of(gateway, "alice")).send("x", skill="twice", contextId="mine")
    answer = {"decision": "approve", "question": questions(task)[0]["id"]}

    async def replies(by, id):
        calls = [(each, {"id": id}) for each in ("GetTask", "CancelTask", "SubscribeToTask")]
        calls.append(("SendMessage", {"message": message(answer, taskId=id)}))
        texts = [(await rpc(gateway, method, by, **params)).text for method, params in calls]
        return [text.replace(id, "ID") for text in texts]

    for by in ("ann", "bob"):
        unknown = await replies(by, "nothing")
        assert all("-32001" in text for text in unknown)
        for id in (task["id"], f"globex/{task['id']}", alices["id"]):
            assert await replies(by, id) == unknown
        assert (await rpc(gateway, "ListTasks", by)).json()["result"]["tasks"] == []
    assert fault(await rpc(gateway, "ListTasks", "ann", tenant="globex"))[0] == 403
    intruding = message("hi", contextId="mine")
    assert fault(await rpc(gateway, "SendMessage", "bob", message=intruding))[0] == 403
    own = await ann.send("x", skill="twice", contextId="talk")
    with pytest.raises(InvalidParamsError, match="no open question"):
        await ann.send(answer, taskId=own["id"])

    assert (await gus.list())["tasks"] == [task] and "globex/" not in str(task)
    operator = await Peer.of(gateway, binding="HTTP+JSON")
    seen = await operator.get(f"globex/{task['id']}")
    moved = await operator.send(answer, taskId=seen["id"], contextId=seen["contextId"])
    assert questions(moved)[0]["id"] != answer["question"]


async def test_an_identity_with_no_tenant_may_name_one(gateway):
    body = {"message": message("hi", skill="echo", contextId="talk")}
    reply = await gateway.http().post("/a2a/acme/message:send", json=body, headers=VERSION)

    task = reply.json()["task"]
    assert task["id"].startswith("acme/") and task["contextId"] == "acme/talk"
    for tenant, status in (("acme", 200), ("globex", 404)):
        got = await gateway.http().get(f"/a2a/{tenant}/tasks/{task['id']}", headers=VERSION)
        assert got.status_code == status


@pytest.mark.full
async def test_the_limits_hold_and_a_repeat_gets_past_a_full_queue(tmp_path):
    limits = {"requests_per_minute": 3, "queue_depth": 1, "body_bytes": 2000}
    async with shop(tmp_path, actors=False, limits=limits) as gateway:

        def send(text, id):
            asked, soon = message(text, messageId=id), {"returnImmediately": True}
            return rpc(gateway, "SendMessage", message=asked, configuration=soon)

        assert (await send("x" * 2000, "big")).status_code == 413
        first, full, again = [await send("hi", id) for id in "aba"]
        assert fault(full) == (429, -32000, "queue_full") and again.json() == first.json()
        while (limited := await send("hi", "a")).status_code == 200:
            pass
        assert fault(limited)[2] == "rate_limited" and limited.headers["retry-after"]


@pytest.mark.full
async def test_a_revoked_token_ends_a_stream(gateway):
    task = await (await Peer.of(gateway, "alice")).send("x", skill="twice")
    path = f"/a2a/tasks/{task['id']}:subscribe"

    async with gateway.http("alice").stream("POST", path, headers=VERSION) as reply:
        await anext(events := read_events(reply))
        changes.revoke(gateway.keys, "alice")
        await gateway.http("boss").post(f"/v1/approvals/{task['id']}", json={"decision": "reject"})
        [last] = [each async for each in events if "data" in each]

    assert (last["event"], last["data"]["error"]["code"]) == ("error", 401)


@pytest.mark.full
async def test_the_input_guard_the_screen_and_a_purge_apply(tmp_path):
    agents = TEAM["agents"] | {"doorman": {"python": "tools.py:is_polite"}}
    team = {"agents": agents, "screen": "doorman", "guard": {"input": "tools.py:mask"}}
    async with shop(tmp_path, **team) as gateway:
        peer = await Peer.of(gateway)

        for _ in range(2):
            masked = await peer.send("card 4111", skill="echo", messageId="m")
            assert output(masked) == [{"text": "card ****"}]
        assert state(await peer.send("rude", skill="echo")) == "REJECTED"
        refused = await rpc(gateway, "SendMessage", message=message("forbidden"))
        assert fault(refused) == (200, -32602, "input_refused")

        await gateway.http().delete(f"/v1/tasks/{masked['id']}")
        with pytest.raises(TaskNotFoundError):
            await peer.send("card 4111", skill="echo", messageId="m")
