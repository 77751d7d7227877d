"""Filters, `/v1/usage` and `/retry`, and what a tenant's identity gets from them."""

import pytest

from support.gateway import Gateway, refusal

POOR = {"tokens": 1}


async def column(http, path, field, **query):
    reply = await http.get(path, params=query)
    assert reply.status_code == 200, reply.text
    return [each[field] for each in reply.json()]


@pytest.mark.full
async def test_a_bound_identity_lists_sums_and_retries_only_its_tenants_tasks(gateway):
    gateway.bind("acme_app", "acme")
    acme, operator = gateway.http("acme_app"), gateway.http()
    used = (await gateway.run(id="ok", tenant="acme", session="chat")).usage
    for tenant in ("acme", "globex"):
        await gateway.run(id=f"bad-{tenant}", tenant=tenant, budget=POOR)
    await gateway.run(id="acme/lookalike", session="acme/chat")

    assert await column(acme, "/v1/tasks", "id") == ["bad-acme", "ok"]
    assert await column(acme, "/v1/tasks", "id", session="chat", since="1h") == ["ok"]
    assert await column(operator, "/v1/tasks", "id", tenant="globex") == ["globex/bad-globex"]
    assert refusal(await acme.get("/v1/tasks?tenant=globex")) == (403, "forbidden")

    assert await column(operator, "/v1/usage", "key", by="tenant") == ["acme", "globex", None]
    assert await column(acme, "/v1/usage", "key", by="tenant") == ["acme"]
    for by in ("flow", "agent", "model", "day"):
        [own] = await column(acme, "/v1/usage", "usage", by=by)
        assert (own["model_calls"], own["usd"]) == (1, used.usd)
    trends = (await acme.get("/console/api/trends?by=tenant")).json()
    assert [(part["key"], part["whole"]["tasks"]) for part in trends["parts"]] == [("acme", 2)]
    for route in ("trends", "quotas"):
        assert refusal(await acme.get(f"/console/api/{route}?tenant=globex")) == (403, "forbidden")

    assert (await acme.post("/v1/tasks/bad-acme/retry")).json()["id"] == "bad-acme~retry1"
    for id in ("bad-globex", "globex%2Fbad-globex"):
        assert refusal(await acme.post(f"/v1/tasks/{id}/retry")) == (404, "unknown_task")


@pytest.mark.full
async def test_usage_needs_the_read_role_and_a_bad_query_is_400(gateway):
    assert await column(gateway.http("auditor"), "/v1/usage", "key") == []
    assert refusal(await gateway.http("alice").get("/v1/usage")) == (403, "forbidden")
    for path in ("usage?by=week", "usage?since=soon", "tasks?since=-1", "tasks?tenant=a@b"):
        assert refusal(await gateway.http().get(f"/v1/{path}")) == (400, "bad_request")


@pytest.mark.full
async def test_retry_answers_202_for_a_new_task_and_200_for_one_under_way(tmp_path, team):
    async with Gateway(tmp_path, team) as gateway:
        await gateway.run(id="a/b", budget=POOR, by="alice")
        await gateway.run(id="done")
    async with Gateway(tmp_path, actors=False) as gateway:
        http, path = gateway.http(), "/v1/tasks/a%2Fb/retry"
        assert refusal(await gateway.http("alice").post(path)) == (403, "forbidden")
        first, second = await http.post(path), await http.post(path)

        assert (first.status_code, second.status_code) == (202, 200)
        assert first.json()["id"] == second.json()["id"] == "a/b~retry1"
        assert (await http.get(first.headers["Location"])).json()["status"] == "running"
        assert refusal(await http.post("/v1/tasks/done/retry")) == (409, "not_failed")


async def test_a_full_queue_refuses_a_new_retry(tmp_path, team):
    async with Gateway(tmp_path, team | {"limits": {"queue_depth": 1}}) as gateway:
        await gateway.run(id="t", budget=POOR)
    async with Gateway(tmp_path, actors=False) as gateway:
        await gateway.client.submit("fills the queue")

        assert refusal(await gateway.http().post("/v1/tasks/t/retry"))[1] == "queue_full"
        assert len(await gateway.client.tasks()) == 2
