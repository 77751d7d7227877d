import asyncio
from contextlib import AsyncExitStack
from urllib.parse import quote

import pytest
from opentelemetry.sdk.trace import TracerProvider

from callboard.bus.base import BusError
from support.gateway import Gateway, read_events, refusal
from support.world import until

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


async def test_a_known_id_is_never_started_twice(gateway):
    first = await gateway.submit(id="t")
    await gateway.client.task("t").result()
    again = await gateway.submit(id="t")

    assert (first.status_code, first.headers["location"]) == (202, "/v1/tasks/t")
    assert (again.status_code, again.json()["output"]) == (200, "A(hi)")
    assert refusal(await gateway.submit("other", id="t")) == (409, "id_conflict")
    assert len(gateway.model.requests) == 1


async def test_any_text_is_an_id_in_a_path(gateway):
    http = gateway.http()
    for id in ["a", "a/events", "a/cancel", "/x//y/", "é ?#%2F", "two\nlines"]:
        await gateway.run(id, id=id, flow="plain")
        path = f"/v1/tasks/{quote(id, safe='')}"
        assert (await http.get(path)).json()["output"] == id
        assert (await http.post(f"{path}/cancel")).json()["id"] == id
        assert "task.ended" in (await http.get(f"{path}/events")).text


@pytest.mark.full
async def test_a_bad_request_says_what_is_wrong_and_starts_nothing(idle):
    http = idle.http()
    bodies = {
        b"{": "not_json",
        b'{"input": "\xff"}': "not_json",
        b'{"input": NaN}': "not_json",
        b"": "bad_request",
        b'{"input": 1, "sesion": "s"}': "bad_request",
        b'{"input": 1, "id": ""}': "bad_request",
        b'{"input": 1, "flow": "mian"}': "unknown_flow",
        b'{"input": %s}' % (b"[" * 70 + b"]" * 70): "too_deep",
        b'{"input": %s}' % (b"[" * 200_000 + b"]" * 200_000): "too_deep",
    }
    for body, code in bodies.items():
        assert refusal(await http.post("/v1/tasks", content=body)) == (400, code), body[:40]
    assert refusal(await http.get("/v1/tasks?status=done")) == (400, "bad_request")
    assert refusal(await http.get("/v1/tasks/none")) == (404, "unknown_task")
    assert refusal(await http.put("/v1/tasks")) == (405, "method_not_allowed")
    assert (await http.get("/v1/tasks")).json() == []
    assert (await http.post("/v1/tasks", content=b'\xef\xbb\xbf{"input": 1}')).status_code == 202


async def test_pages_hold_each_task_once_whether_or_not_it_is_opened(tmp_path, team, bus):
    async with Gateway(tmp_path, team, bus=bus) as gateway:
        for n in range(3):
            await gateway.run(id=f"done{n}", flow="plain", by="alice")
    async with Gateway(tmp_path, bus=bus, actors=False) as gateway:
        for n in range(3):
            await gateway.submit(id=f"new{n}")

        async def listed(**query):
            reply = await gateway.http().get("/v1/tasks", params={"limit": 2, **query})
            cursor = reply.headers.get("x-next-before")
            return reply.json() + (await listed(**query | {"before": cursor}) if cursor else [])

        everything = await listed()
        assert [t["id"] for t in everything] == ["new2", "new1", "new0", "done2", "done1", "done0"]
        assert await listed(flow="plain") == await listed(status="completed") == everything[3:]
        assert await listed(status="running") == everything[:3]
    last = everything[-1]
    assert (last["flow"], last["submitter"], last["session"]) == ("plain", "alice", None)
    assert 0 < last["opened_at"] <= last["updated_at"]


@pytest.mark.full
@pytest.mark.parametrize(("given", "output"), [({}, "hi"), ({"value": None}, None)])
async def test_a_null_value_is_an_edit_and_an_absent_one_is_not(gateway, given, output):
    waiting, http = await gateway.run(flow="gated"), gateway.http("boss")
    (question,) = (await http.get("/v1/approvals")).json()
    path = f"/v1/approvals/{question['id']}"

    assert [question] == (await http.get(f"/v1/tasks/{waiting.id}")).json()["waiting_for"]
    assert refusal(await http.post(path, json={"decision": "retry"})) == (400, "bad_decision")
    assert (await http.post(path, json={"decision": "approve", **given})).status_code == 200
    assert refusal(await http.post(path, json={"decision": "reject"})) == (409, "already_decided")
    result = await gateway.client.task(waiting.id).result()
    assert (result.status, result.output) == ("completed", output)


@pytest.mark.full
async def test_a_rejection_is_signed_by_whoever_made_it(gateway):
    await gateway.run(id="t", flow="gated")
    await gateway.http("boss").post("/v1/approvals/t", json={"decision": "reject", "reason": "No."})

    events = [e async for e in gateway.client.task("t").events() if e.type == "question.closed"]
    assert [(e.data["by"], e.data["reason"]) for e in events] == [("boss", "No.")]


async def test_a_task_joins_its_callers_trace_over_http_and_from_python(idle):
    reply = await idle.submit(id="t", headers={"traceparent": f"00-{TRACE}-{SPAN}-01"})
    broken = await idle.submit(headers={"traceparent": f"00-{'0' * 32}-{SPAN}-01"})
    with TracerProvider().get_tracer("caller").start_as_current_span("call") as span:
        task = await idle.client.submit("hi")

    assert reply.json()["trace_id"] == TRACE
    assert (await idle.client.task("t")._handle._find_submission(search=False)).parent_id == SPAN
    assert int(broken.json()["trace_id"], 16)
    assert (await task.status()).trace_id == f"{span.context.trace_id:032x}"
    assert (
        await task._handle._find_submission(search=False)
    ).parent_id == f"{span.context.span_id:016x}"


async def test_events_resume_on_another_replica(tmp_path, team, nats_url):
    async with (
        Gateway(tmp_path, team, bus=nats_url) as one,
        Gateway(tmp_path, bus=nats_url, actors=False) as other,
    ):
        await other.submit(id="t", flow="gated", by="alice")
        seen = []
        async with one.http("alice").stream("GET", "/v1/tasks/t/events") as reply:
            async for event in read_events(reply):
                seen.append(event)
                if event["event"] == "question.asked":
                    break
        resume = {"Last-Event-ID": seen[-1]["id"]}
        async with other.http("alice").stream("GET", "/v1/tasks/t/events", headers=resume) as reply:
            await one.http("boss").post("/v1/approvals/t", json={"decision": "approve"})
            seen += [event async for event in read_events(reply)]

    assert [int(event["id"]) for event in seen] == list(range(1, len(seen) + 1))
    assert all(event["data"]["seq"] == int(event["id"]) for event in seen)
    assert (seen[0]["event"], seen[-1]["event"]) == ("task.opened", "task.ended")


async def test_a_quiet_stream_is_kept_alive_and_freed_when_its_listener_leaves(idle, monkeypatch):
    monkeypatch.setattr("callboard._serve.sse.KEEP_ALIVE_SECONDS", 0.05)
    await idle.submit(id="t")

    async with idle.http().stream("GET", "/v1/tasks/t/events") as reply:
        events = read_events(reply)
        assert await anext(events) == {"": "keep-alive"}
        while not idle.client._service.connection.waiters:
            await anext(events)
    while idle.client._service.connection.waiters:
        await asyncio.sleep(0.01)


@pytest.mark.full
async def test_a_listener_that_reads_nothing_does_not_hold_up_its_task(tmp_path, team):
    team["flows"] = {"main": [{"gate": "blocking"}, *[{"value": "{{ input }}"}] * 12]}
    async with Gateway(tmp_path, team) as gateway:
        await gateway.run("x" * 900_000, id="t")
        async with gateway.http().stream("GET", "/v1/tasks/t/events") as unread:
            task = await gateway.client.approve("t")
            assert (await task.result()).status == "completed"
            assert (await unread.aread()).count(b"event: task.ended") == 1


async def test_unread_streams_share_one_buffer_and_each_still_gets_everything(
    tmp_path, team, bus, monkeypatch
):
    monkeypatch.setattr("callboard._serve.sse.BUFFER_BYTES", 2**20)
    text, path = "".join(f"{n:09}" for n in range(120_000)), "/v1/tasks/t/events"
    team["flows"] = {"main": [{"value": "{{ input }}"}] * 2}
    async with Gateway(tmp_path, team, bus=bus) as gateway, AsyncExitStack() as stack:
        await (await gateway.client.submit(text, id="t")).result()
        http, buffer, sizes = gateway.http(), gateway.app.state.frames, []
        whole = (await http.get(path)).content
        add = buffer.add
        monkeypatch.setattr(buffer, "add", lambda *new: (add(*new), sizes.append(buffer.size)))

        replies = [await stack.enter_async_context(http.stream("GET", path)) for _ in range(6)]
        await until(lambda: len(sizes) >= len(replies))
        bodies = [await reply.aread() for reply in replies]

    assert whole.count(text.encode()) >= 4
    assert [body.replace(b": keep-alive\n\n", b"") == whole for body in bodies] == [True] * 6
    assert len(sizes) > len(replies), "frames were pushed out, and made again"
    assert max(sizes) < 2**20 + 2 * len(text), "what fits, and one value"
    assert buffer.size == 0


async def test_probes_need_no_token_and_health_is_really_checked(gateway, monkeypatch):
    http, connection = gateway.http(None), gateway.client._service.connection
    assert (await http.get("/healthz")).json() == {"status": "ok"}
    assert "callboard_" in (await http.get("/metrics")).text

    async def broken(_):
        raise BusError("bus_error", "Gone.")

    monkeypatch.setattr(connection.bus, "get_status", broken)
    assert refusal(await http.get("/healthz")) == (503, "bus_unreachable")
    connection.host.failure.set_result(RuntimeError())
    assert refusal(await http.get("/healthz")) == (503, "actors_stopped")


async def test_openapi_describes_the_bodies_and_loads_nothing_from_elsewhere(idle):
    http = idle.http(None)
    document = (await http.get("/openapi.json")).json()
    submit, schemas = document["paths"]["/v1/tasks"]["post"], document["components"]["schemas"]

    assert submit["requestBody"]["content"]["application/json"]["schema"] == {
        "$ref": "#/components/schemas/NewTask"
    }
    assert schemas["NewTask"]["required"] == ["input"]
    assert "waiting_for" in schemas["Result"]["properties"]
    assert "/v1/tasks/{id}/events" in document["paths"]
    assert [(await http.get(page)).status_code for page in ("/docs", "/redoc")] == [404, 404]
