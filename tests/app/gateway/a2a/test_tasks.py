"""A2A: the card, and sending, getting, listing and cancelling."""

import asyncio
import subprocess
import sys
from base64 import b64decode

import pytest
from a2a import types as a2a
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from google.protobuf.json_format import ParseDict

from callboard._serve.a2a import operations
from support.a2a_caller import (
    BINDINGS,
    ORDER,
    VERSION,
    Peer,
    fault,
    message,
    output,
    questions,
    remark,
    rpc,
    shop,
    state,
)
from support.agui import obey, paid
from support.gateway import Gateway, refusal
from support.model_server import raw

CARD = "/.well-known/agent-card.json"
JSON = "application/json"


@pytest.mark.full
async def test_the_card_has_the_exposed_flows_and_the_address_that_was_called(gateway):
    reply = await gateway.http(None).get(CARD)
    card = reply.json()
    validate_proto_required_fields(ParseDict(card, a2a.AgentCard()))
    skills = {each["id"]: each for each in card["skills"]}
    assert skills["support"]["description"] == "Helps." and not {"main", "hidden"} & skills.keys()
    assert skills["typed"]["inputModes"] == [JSON]
    schemas = card["capabilities"]["extensions"][0]["params"]["skills"]
    assert schemas["typed"]["inputSchema"]["required"] == ORDER["required"]
    assert {each["url"] for each in card["supportedInterfaces"]} == {f"{gateway.url}/a2a"}
    again = await gateway.http(None).get(CARD, headers={"If-None-Match": reply.headers["etag"]})
    assert again.status_code == 304 and "private" in reply.headers["cache-control"]

    proxy = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "shop.example, inner"}
    moved = await gateway.http(None).get(CARD, headers=proxy | {"X-Forwarded-Prefix": "/team/"})
    assert moved.json()["supportedInterfaces"][0]["url"] == "https://shop.example/team/a2a"
    odd = await gateway.http(None).get(CARD, headers={"X-Forwarded-Host": "a b"})
    assert odd.status_code == 400


@pytest.mark.full
async def test_a_team_that_exposes_nothing_has_no_a2a(idle):
    assert refusal(await idle.http(None).get(CARD)) == (404, "not_found")
    assert refusal(await rpc(idle, "ListTasks")) == (404, "not_found")
    loads = "import sys, callboard._serve.app; sys.exit('a2a' in sys.modules)"
    assert (await asyncio.to_thread(subprocess.run, [sys.executable, "-c", loads])).returncode == 0


@pytest.mark.full
@pytest.mark.parametrize("binding", BINDINGS)
async def test_a_context_is_a_session(gateway, binding):
    peer = await Peer.of(gateway, "alice", binding)

    first = await peer.send("one")
    second = await peer.send("two", contextId=first["contextId"])
    apart = await peer.send("three")

    assert (state(second), output(second)) == ("COMPLETED", [{"text": "You said: two"}])
    assert [len(each["messages"]) for each in gateway.model.requests] == [2, 4, 2]
    assert second["contextId"] == first["contextId"] != apart["contextId"]
    assert await peer.get(second["id"]) == second
    assert second["metadata"]["degraded"] == [] and second["metadata"]["skill"] == "support"
    with pytest.raises(errors.UnsupportedOperationError, match="`contextId` and no `taskId`"):
        await peer.send("more", taskId=first["id"])
    with pytest.raises(errors.TaskNotCancelableError):
        await peer.cancel(first["id"])
    with pytest.raises(errors.TaskNotFoundError):
        await peer.get("a/b:cancel")


async def test_a_message_sent_again_to_any_gateway_makes_no_second_task(tmp_path, bus):
    async with shop(tmp_path, bus=bus) as one, Gateway(tmp_path, bus=bus, actors=False) as two:
        one.tokens = two.tokens
        peers = [await Peer.of(each, "alice") for each in (one, two)]

        tasks = await asyncio.gather(*(each.send("hi", messageId="m") for each in peers * 2))

        assert len({each["id"] for each in tasks}) == len(one.model.requests) == 1
        assert {state(each) for each in tasks} == {"COMPLETED"}
        with pytest.raises(errors.InvalidParamsError, match="Give each message its own"):
            await peers[0].send("something else", messageId="m")
        others = await (await Peer.of(two, "bob")).send("hi", messageId="m")
        assert others["id"] != tasks[0]["id"]


@pytest.mark.full
async def test_parts_become_the_input_and_the_output_becomes_parts(gateway, peer):
    async def echoed(*values, skill="echo"):
        reply = await rpc(gateway, "SendMessage", message=message(*values, skill=skill))
        return [
            each.get("data", each.get("text")) for each in output(reply.json()["result"]["task"])
        ]

    assert await echoed("a", "b", {"n": 1}) == ['a\nb\n{"n":1}']
    assert await echoed({"input": "a"}) == ["a"]
    assert await echoed('{"order": 3}', skill="typed") == [{"order": 3}]
    assert await echoed({"order": 2**53 + 1}, skill="typed") == [{"order": 2**53 + 1}]

    marked = message(skill="echo", parts=[{"text": '{"input": "a"}', "mediaType": JSON}])
    reply = await rpc(gateway, "SendMessage", message=marked)
    assert output(reply.json()["result"]["task"]) == [{"text": "a"}]

    data, file = output(await peer.send("see", b"\xff\xfe>>>?", skill="echo"))
    assert data["data"]["files"][0]["$file"]["ref"] == file["metadata"]["ref"]
    assert (b64decode(file["raw"]), file["filename"]) == (b"\xff\xfe>>>?", "a.txt")
    url_safe = {"raw": "__4-Pj4_", "filename": "a.txt", "mediaType": "text/plain"}
    asked = message(skill="first_file", parts=[url_safe])
    assert output((await rpc(gateway, "SendMessage", message=asked)).json()["result"]["task"]) == [
        file
    ]


@pytest.mark.full
async def test_a_bad_request_gets_the_protocols_error_and_makes_no_task(gateway):
    messages = [
        (message("hi", skill="hidden"), -32602, "unknown_flow"),
        (message({"order": "x"}, skill="typed"), -32602, "bad_request"),
        (message("hi", skill="typed"), -32005, None),
        (message("hi", {"order": 1}, skill="typed"), -32005, None),
        (message(parts=[{"url": f"{gateway.url}/healthz"}]), -32602, "bad_file"),
        (message(parts=[{"raw": "not base64!"}]), -32602, "bad_file"),
        (message("hi", metadata={"callboard": {"budgit": 1}}), -32602, "bad_request"),
        (message("hi", taskId="nothing"), -32001, "unknown_task"),
        (message("hi", contextId="c" * 2000), -32602, "bad_request"),
        *((message(parts=each), -32602, None) for each in ([], [{}], [3], "x", [{"text": 3}])),
        (message("hi", messageId=""), -32602, None),
        (message("hi", metadata=[1]), -32602, None),
        ("hi", -32602, None),
    ]
    for each, *codes in messages:
        assert fault(await rpc(gateway, "SendMessage", message=each)) == (200, *codes), each
    methods = {"message/send": -32601, "GetExtendedAgentCard": -32004, "GetTask": -32602}
    for method, code in (methods | {"ListTaskPushNotificationConfigs": -32003}).items():
        assert fault(await rpc(gateway, method))[1] == code
    for version in ("", "0.3", "1.1"):
        assert fault(await rpc(gateway, "ListTasks", headers={"A2A-Version": version}))[1] == -32009
    for body, code in [(b"{", -32700), (b"[]", -32600), (b'{"id": {}}', -32600), (b"{}", -32600)]:
        assert fault(await gateway.http().post("/a2a", content=body, headers=VERSION))[1] == code
    for path, status in [("nonsense", 404), ("tasks?pageSize=x", 400), ("tasks?pageToken=x", 400)]:
        reply = await gateway.http().get(f"/a2a/{path}", headers=VERSION)
        assert reply.status_code == reply.json()["error"]["code"] == status
    form = await gateway.http().post("/a2a/message:send", data={"a": 1}, headers=VERSION)
    assert form.status_code == 415
    assert await gateway.client.tasks() == []


async def test_the_trace_and_the_options_reach_the_task(gateway):
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    asked = message("hi", metadata={"user": 17, "callboard": {"budget": {"tokens": 1}}})

    task = (await rpc(gateway, "SendMessage", headers=trace, message=asked)).json()["result"][
        "task"
    ]

    assert (state(task), task["metadata"]["trace"]) == ("FAILED", "a" * 32)
    assert "budget" in task["metadata"]["error"]["code"]
    opened = await gateway.client._service.task(task["id"]).opening()
    assert opened.request.metadata == {"user": 17}


@pytest.mark.full
async def test_a_failed_task_says_what_it_did(tmp_path):
    def script(request):
        return raw(400, {}) if request["messages"][-1]["role"] == "tool" else obey(request)

    async with shop(tmp_path, script) as gateway:
        peer = await Peer.of(gateway)
        asking = await peer.send("refund 1")
        answer = {"decision": "approve", "question": questions(asking)[0]["id"]}
        task = await peer.send(answer, taskId=asking["id"])

    assert (state(task), paid(tmp_path)) == ("FAILED", ["1"]) and "artifacts" not in task
    assert remark(task).endswith("Its actions: refund (done).")
    assert [each["arguments"] for each in task["metadata"]["actions"]] == [{"order": 1}]


@pytest.mark.full
@pytest.mark.parametrize("binding", BINDINGS)
async def test_a_list_is_filtered_and_paged_with_the_newest_first(gateway, binding):
    peer = await Peer.of(gateway, binding=binding)
    done = [await peer.send(str(n), skill="echo") for n in range(3)]
    hidden = await gateway.run(flow="hidden")
    asking = await peer.send("x", skill="twice", contextId="talk")

    first = await peer.list(pageSize=2)
    second = await peer.list(pageSize=2, pageToken=first["nextPageToken"], includeArtifacts=True)

    listed = [each["id"] for each in first["tasks"] + second["tasks"]]
    assert listed == [each["id"] for each in (asking, *reversed(done))]
    assert (first["totalSize"], second["totalSize"], second.get("nextPageToken")) == (4, 4, None)
    assert "artifacts" not in first["tasks"][1] and output(second["tasks"][1]) == [{"text": "0"}]
    since = {"statusTimestampAfter": asking["status"]["timestamp"]}
    for wanted in ({"contextId": "talk"}, {"status": "TASK_STATE_INPUT_REQUIRED"}, since):
        assert (await peer.list(**wanted))["tasks"] == [asking], wanted
    assert (await peer.list(status="TASK_STATE_WORKING"))["tasks"] == []
    with pytest.raises(errors.TaskNotFoundError):
        await peer.get(hidden.id)


async def test_a_cancel_ends_the_task_and_its_blocked_send(gateway, peer, monkeypatch):
    monkeypatch.setattr(operations, "CANCEL_SECONDS", 60)
    task = await peer.send("x", skill="waits", messageId="m", wait=False)
    assert state(task) in ("SUBMITTED", "WORKING")

    blocked, cancelled = await asyncio.gather(
        peer.send("x", skill="waits", messageId="m"), peer.cancel(task["id"])
    )

    assert state(blocked) == state(cancelled) == "CANCELED"


async def test_with_no_actors_a_task_is_submitted_and_a_cancel_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(operations, "CANCEL_SECONDS", 0.01)
    async with shop(tmp_path, actors=False) as gateway:
        peer = await Peer.of(gateway)
        task = await peer.send("x", skill="waits", wait=False)
        assert state(task) == state(await peer.cancel(task["id"])) == "SUBMITTED"
        assert [each["id"] for each in (await peer.list())["tasks"]] == [task["id"]]
        async with gateway.team.start() as client:
            assert (await client.task(task["id"]).result()).status == "cancelled"
