import asyncio

import pytest

from callboard._identities import changes
from callboard._serve.errors import RefusalError
from callboard._serve.limits import RateLimit
from support.gateway import Gateway, read_events, refusal


@pytest.mark.full
async def test_every_v1_route_needs_a_token(idle):
    paths = idle.app.openapi()["paths"]
    routes = [(method, path) for path in paths if path.startswith("/v1") for method in paths[path]]

    assert len(routes) >= 10
    for method, path in routes:
        for headers in ({}, {"Authorization": "Bearer cb_wrong"}):
            reply = await idle.http(None).request(method, path, headers=headers, content=b"{")
            assert refusal(reply) == (401, "unauthorized"), path
            assert reply.headers["www-authenticate"].startswith("Bearer")


@pytest.mark.full
@pytest.mark.parametrize("actors", [True, False])
async def test_a_submitter_reaches_only_its_own_tasks_and_sessions(tmp_path, team, actors):
    async with Gateway(tmp_path, team, actors=actors) as gateway:
        task = {"id": "t", "flow": "gated", "session": "s"}
        await (gateway.run if actors else gateway.submit)(by="alice", **task)
        alice, bob = gateway.http("alice"), gateway.http("bob")

        for method, path in [("GET", "t"), ("GET", "t/events"), ("POST", "t/cancel")]:
            assert refusal(await bob.request(method, f"/v1/tasks/{path}")) == (404, "unknown_task")
        assert (await bob.get("/v1/tasks")).json() == []
        assert refusal(await gateway.submit(by="bob", session="s")) == (403, "forbidden")

        assert [each["id"] for each in (await alice.get("/v1/tasks")).json()] == ["t"]
        assert (await gateway.submit(by="alice", **task)).status_code == 200
        assert (await gateway.submit(by="operator", session="s")).status_code == 202
        assert (await gateway.submit(by="alice", session="s")).status_code == 202
        assert (await alice.post("/v1/tasks/t/cancel", json={"reason": "Oops."})).status_code == 200
        if actors:
            error = (await gateway.client.task("t").result()).error
            assert error.message == "Cancelled by alice. Oops."


@pytest.mark.full
async def test_resubmitting_anothers_task_does_not_even_confirm_its_input(gateway):
    await gateway.run("secret", id="t", by="alice")

    right, wrong = [await gateway.submit(guess, id="t", by="bob") for guess in ("secret", "other")]

    assert refusal(right) == (409, "id_conflict")
    assert right.content == wrong.content


@pytest.mark.full
async def test_each_role_does_only_its_part(gateway):
    await gateway.run(id="t", flow="gated", by="alice")
    chat = {"model": "main", "messages": [{"role": "user", "content": "hi"}]}
    forbidden = [
        ("alice", "GET", "approvals", None),
        ("alice", "POST", "approvals/t", {"decision": "approve"}),
        ("auditor", "POST", "approvals/t", {"decision": "approve"}),
        ("auditor", "POST", "tasks/t/cancel", None),
        ("auditor", "POST", "tasks", {"input": 1}),
        ("boss", "POST", "chat/completions", chat),
    ]

    for who, method, path, body in forbidden:
        reply = await gateway.http(who).request(method, f"/v1/{path}", json=body)
        assert refusal(reply) == (403, "forbidden"), (who, path)
    assert (await gateway.http("auditor").get("/v1/tasks/t")).json()["status"] == "waiting"
    await gateway.http("boss").post("/v1/tasks/t/cancel")
    assert (await gateway.client.task("t").result()).status == "cancelled"


@pytest.mark.full
async def test_rotating_and_revoking_need_no_restart(gateway, monkeypatch):
    monkeypatch.setattr("callboard._serve.sse.KEEP_ALIVE_SECONDS", 0.05)
    alice = gateway.http("alice")
    await gateway.run(by="alice", flow="plain")

    changes.rotate(gateway.keys, "alice", 0)
    assert (await gateway.run(id="t", by="alice", flow="gated")).status == "waiting"

    async with alice.stream("GET", "/v1/tasks/t/events") as reply:
        changes.revoke(gateway.keys, "alice")
        events = [event async for event in read_events(reply)]
    assert events[-1]["data"]["error"]["code"] == "unauthorized"
    assert refusal(await alice.get("/v1/tasks")) == (401, "unauthorized")


@pytest.mark.full
async def test_one_identitys_rate_is_not_anothers(tmp_path, team):
    limited = team | {"limits": {"requests_per_minute": 1}}
    async with Gateway(tmp_path, limited, actors=False) as gateway:
        first, second, others = [await gateway.submit(by=who) for who in ("alice", "alice", "bob")]

    assert (first.status_code, others.status_code) == (202, 202)
    assert refusal(second) == (429, "rate_limited")
    assert 1 <= int(second.headers["retry-after"]) <= 60


def test_waiting_as_long_as_told_is_enough():
    rate = RateLimit(2)
    rate.spend("a", 0), rate.spend("a", 0)

    with pytest.raises(RefusalError) as refused:
        rate.spend("a", 10)

    assert refused.value.headers["Retry-After"] in ("20", "21")
    rate.spend("a", 10 + int(refused.value.headers["Retry-After"]))


async def test_a_burst_cannot_overfill_the_queue(tmp_path, team, bus):
    limited = team | {"limits": {"queue_depth": 3}}
    async with Gateway(tmp_path, limited, bus=bus, actors=False) as gateway:
        await gateway.submit(id="known", flow="plain")
        burst = await asyncio.gather(*(gateway.submit(flow="plain") for _ in range(8)))
        refused = [reply for reply in burst if reply.status_code != 202]

        assert len(refused) >= 6
        assert {refusal(reply) for reply in refused} == {(429, "queue_full")}
        assert refused[0].headers["retry-after"]
        assert (await gateway.submit(id="known", flow="plain")).status_code == 200
        async with gateway.team.start(bus) as client:
            for each in await client.tasks():
                await client.task(each.id).result()
            assert (await gateway.submit(flow="plain")).status_code == 202


async def test_a_large_body_is_refused_before_it_has_all_arrived(tmp_path, team):
    async with Gateway(tmp_path, team | {"limits": {"body_bytes": 100}}, actors=False) as gateway:
        head = (
            f"POST /v1/tasks HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {gateway.tokens['bob']}"
        )
        for rest in (
            "Content-Length: 101\r\n\r\n",
            f"Transfer-Encoding: chunked\r\n\r\nff\r\n{1:255}",
        ):
            reader, writer = await asyncio.open_connection(
                "127.0.0.1", gateway.http().base_url.port
            )
            writer.write(f"{head}\r\n{rest}".encode())
            answer = await reader.readuntil(b"}}")
            writer.close()
            assert answer.startswith(b"HTTP/1.1 413") and b'"too_large"' in answer
        exact = b'{"input": 1}'.ljust(100)
        assert (await gateway.http().post("/v1/tasks", content=exact)).status_code == 202
