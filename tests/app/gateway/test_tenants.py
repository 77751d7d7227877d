"""An identity that is bound to a tenant sees nothing of another, by any route."""

import base64
import json
from urllib.parse import quote

import pytest

from callboard.contracts.events.task import TaskOpened
from callboard.contracts.values import key_of
from support.gateway import Gateway, read_events, refusal

TEAM = {
    "agents": {"a": {"instructions": "A", "history": 5}},
    "flows": {"main": "a", "gated": ["a", {"gate": "blocking"}]},
}
MARKS = ("globex", "classified")
"""Every name, input and file of the others' tasks has one of these in it."""

PUBLIC = {
    "GET /",
    "GET /console/static/{name}",
    "GET /healthz",
    "GET /metrics",
    "GET /openapi.json",
}
ABOUT_THE_FLOWS = {"GET /console/api/me", "GET /v1/models", "GET /v1/models/{flow}"}
WHOLE_TEAM = {"GET /console/api/health", "GET /console/api/schedules"}
TRENDS, PURGE = "GET /console/api/trends", "DELETE /v1/tasks"
LISTINGS = {
    "GET /v1/tasks": [
        "",
        "status=waiting",
        "status=running",
        "flow=gated",
        "limit=1",
        "session=classified",
        "tenant=acme",
        "since=1h",
        "code=budget_exhausted",
        "updated_from=1&updated_to=9999999999",
    ],
    "GET /v1/usage": ["", *(f"by={by}" for by in ("tenant", "flow", "agent", "model", "day"))],
    "GET /v1/approvals": [""],
}
BY_ID = {
    "GET /v1/tasks/{id:path}": ("", None),
    "GET /v1/tasks/{id:path}/events": ("", None),
    "GET /v1/tasks/{id:path}/files/{ref}": ("", None),
    "GET /console/api/task": ("id={id}", None),
    "GET /console/api/node": ("task={id}&node=task", None),
    "GET /console/api/inputs": ("id={id}", None),
    "GET /console/api/record": ("task={id}", None),
    "POST /console/api/fork": ("task={id}", {"id": "forked", "step": "0"}),
    "POST /v1/approvals/{id:path}": ("", {"decision": "approve"}),
    "POST /v1/tasks/{id:path}/cancel": ("", {}),
    "POST /v1/tasks/{id:path}/retry": ("", None),
    "POST /v1/tasks/{id:path}/signals/{name}": ("", {}),
    "DELETE /v1/tasks/{id:path}": ("", None),
}
"""Each with its query and body."""
SUBMITTING = {
    "POST /v1/tasks": lambda text, **share: {"input": text, **share},
    "POST /v1/chat/completions": lambda text, **share: {
        "model": "main",
        "messages": [{"role": "user", "content": text}],
        "callboard": share,
    },
}


def with_file(text):
    data = base64.b64encode(text.encode()).decode()
    return [text, {"$file": {"name": "a.txt", "media_type": "text/plain", "data": data}}]


@pytest.fixture
async def shared(tmp_path, bus):
    """A gateway with the tasks of the tenant globex, and some of no tenant, in every state."""
    async with Gateway(tmp_path, TEAM, bus=bus) as gateway:
        gateway.bind("ann", "acme")
        gateway.bind("globex_app", "globex")
        client, secret = gateway.client, with_file("classified")
        for tenant, prefix in [("globex", ""), (None, ""), (None, "acme/")]:
            mine = {"tenant": tenant, "session": f"{prefix}classified"}
            await (await client.submit(secret, id=f"{prefix}done", **mine)).result()
            gone = await (await client.submit(secret, id=f"{prefix}gone", tenant=tenant)).result()
            signed = client._service.connection.signed
            await client.purge(gone.id)
            await (await client.submit(secret, id=f"{prefix}asks", flow="gated", **mine)).result()
            await (await client.submit(secret, id=f"{prefix}next", **mine)).result()
            poor = client.submit(secret, id=f"{prefix}poor", tenant=tenant, budget={"tokens": 1})
            await (await poor).result()
        done = await signed.first_event("globex/done", "task", TaskOpened)
        gateway.ref = done.request.files[0]["ref"]
        yield gateway


async def call(gateway, identity, route, query="", body=None, id=""):
    """Return the status and the text. A stream is read for as long as it has something to say."""
    method, path = route.split()
    values = {"id": quote(id, safe=""), "ref": gateway.ref, "name": "main.js", "flow": "main"}
    url = f"{path.replace(':path', '')}?{query}".format(**values)
    async with gateway.http(identity).stream(method, url, json=body) as reply:
        text = ""
        async for piece in reply.aiter_text():
            text += piece
            if "event: " in text:
                break
        return reply.status_code, text


def routes_of(router):
    for route in router.routes:
        if included := getattr(route, "original_router", None):
            yield from routes_of(included)
        else:  # A mount or a websocket has no methods, and must be listed all the same.
            methods = getattr(route, "methods", None) or {"ANY"}
            yield from (f"{method} {route.path}" for method in methods - {"HEAD"})


async def test_this_file_covers_every_route(idle):
    """If this fails, add the new route to the table above that says what a tenant gets from it."""
    covered = [*PUBLIC, *ABOUT_THE_FLOWS, *WHOLE_TEAM, TRENDS, PURGE]
    covered += ["GET /console/api/quotas"]  # In test_usage_page.py.
    covered += [*LISTINGS, *BY_ID, *SUBMITTING]
    covered += ["POST /v1/ag-ui/{flow}"]  # In test_agui_interrupts.py.
    covered += [f"GET /console/api/inbox{each}" for each in ("", "/closings", "/inputs")]
    covered += ["POST /mcp"]  # In mcp/test_access.py.
    covered += ["GET /.well-known/agent-card.json", "POST /a2a"]  # In a2a/test_access.py.
    covered += [f"{method} /a2a/{{operation:path}}" for method in ("GET", "POST", "DELETE")]

    assert sorted(routes_of(idle.app)) == sorted(covered)


async def test_anothers_task_is_answered_exactly_as_one_that_does_not_exist(shared):
    before = await shared.client.tasks()
    names = [
        prefix + name
        for name in ("done", "gone", "asks", "next", "poor")
        for prefix in ("", "globex/", "../globex/", "acme/")
    ]
    names += [key_of("globex/asks"), *(each.id for each in await shared.client.approvals())]

    for route, (query, body) in BY_ID.items():
        status, unknown = await call(shared, "ann", route, query, body, "nothing")
        assert status == 404, route
        for name in names:
            expected = (404, unknown.replace("nothing", name))
            assert await call(shared, "ann", route, query, body, name) == expected, (route, name)

    assert await shared.client.tasks() == before
    assert len(await shared.client.approvals()) == 3
    for route, (query, body) in BY_ID.items():
        name = "asks" if "approvals" in route else "poor" if "retry" in route else "done"
        assert (await call(shared, "globex_app", route, query, body, name))[0] in (200, 202), route


async def test_the_inbox_has_nothing_of_anothers(shared):
    ids = [each.id for each in await shared.client.approvals()]
    for id in ids[1:]:
        await shared.client.reject(id, "classified")

    async def inbox(identity, route="", **params):
        reply = await shared.http(identity).get(f"/console/api/inbox{route}", params=params)
        return reply.json()

    for params in ({}, {"task": "asks"}, {"task": "globex/asks"}):
        assert (await inbox("ann", **params))["total"] == 0
        assert (await inbox("alice", **params))["error"]["code"] == "forbidden"
    for route in ("/closings", "/inputs"):
        unknown = await inbox("ann", route, id="nothing.0")
        assert await inbox("ann", route, id=ids) == unknown * 3
        assert (await inbox("alice", route, id=ids))["error"]["code"] == "forbidden"
        assert "classified" in str(await inbox("operator", route, id=ids))
    [question] = (await inbox("globex_app", task="asks"))["questions"]
    assert question["task"] == "asks"


async def test_listings_and_totals_hold_only_the_tenants_own(shared):
    for route, queries in LISTINGS.items():
        for query in queries:
            assert await call(shared, "ann", route, query) == (200, "[]"), (route, query)
        theirs = (await call(shared, "globex_app", route, "by=tenant"))[1]
        assert any(mark in theirs for mark in MARKS), route
    for identity, tasks in [("ann", 0), ("globex_app", 5), ("operator", 15)]:
        periods = json.loads((await call(shared, identity, TRENDS))[1])["total"]["periods"]
        assert sum(period["tasks"] for period in periods) == tasks
    for route in WHOLE_TEAM:
        assert (await call(shared, "ann", route))[0] == 403, route
        assert (await call(shared, "operator", route))[0] == 200, route
    for route in PUBLIC | ABOUT_THE_FLOWS:
        status, text = await call(shared, "ann", route)
        assert status == 200 and not any(mark in text for mark in MARKS), route

    listed = (await shared.http("globex_app").get("/v1/tasks")).json()
    assert sorted((each["id"], each["session"], each["tenant"]) for each in listed) == [
        *((id, "classified", "globex") for id in ("asks", "done", "next")),
        ("poor", None, "globex"),
    ]


async def test_it_purges_no_session_or_tenant_of_another(shared):
    before = await shared.client.tasks()

    assert (await call(shared, "ann", PURGE, "tenant=globex"))[0] == 403
    for query in ("tenant=acme", "session=classified", "session=globex/classified"):
        status, text = await call(shared, "ann", PURGE, query)
        assert (status, json.loads(text)) == (200, {"tasks": 0, "bytes": 0, "kept": 0}), query
    assert await shared.client.tasks() == before

    purged = json.loads((await call(shared, "globex_app", PURGE, "tenant=globex"))[1])
    assert (purged["tasks"], purged["kept"]) == (2, 2)
    assert len(await shared.client.tasks()) == len(before) - 2


async def test_it_submits_as_its_own_tenant_and_no_other(shared):
    for route, body in SUBMITTING.items():
        status, text = await call(shared, "ann", route, body=body("hi", tenant="globex"))
        assert (status, json.loads(text)["error"]["code"]) == (403, "forbidden")
        for share in ({}, {"tenant": "acme"}):
            id = json.loads((await call(shared, "ann", route, body=body("hi", **share)))[1])["id"]
            assert (await shared.http("ann").get(f"/v1/tasks/{id}")).json()["id"] == id
            assert (await shared.client.task(f"acme/{id}").result()).output == "A(hi)"


async def test_an_id_that_a_task_with_no_tenant_has_taken_is_a_conflict_and_no_more(shared):
    replies = [
        await shared.submit(input, by="ann", id=id, session="classified")
        for input in (with_file("classified"), "other")
        for id in ("done", "gone")
    ]

    assert {refusal(reply) for reply in replies} == {(409, "id_conflict")}
    assert len({reply.text.replace("gone", "done") for reply in replies}) == 1


async def test_two_tenants_use_the_same_ids_sessions_and_idempotency_keys(tmp_path, bus):
    async with Gateway(tmp_path, TEAM, bus=bus) as gateway:
        gateway.bind("ann", "acme", ["submit"])
        gateway.bind("gus", "Globex & Söhne", ["submit"])
        for id in ("1", "2"):
            for by, prefix in [("ann", "acme/"), ("gus", "Globex & Söhne/"), ("alice", "")]:
                reply = await gateway.submit(f"{by} {id}", by=by, id=id, session="chat")
                assert (reply.status_code, reply.json()["id"]) == (202, id)
                assert reply.headers["location"] == f"/v1/tasks/{id}"
                await gateway.client.task(prefix + id).result()
                mine = (await gateway.http(by).get(f"/v1/tasks/{id}")).json()
                assert mine["output"].count(by) == 1
                said = json.dumps(gateway.model.requests[-1]["messages"])
                assert [name for name in ("ann", "gus", "alice") if name in said] == [by]
                assert f"{by} 1" in said

        for by in ("ann", "gus"):
            body, key = SUBMITTING["POST /v1/chat/completions"](by), {"Idempotency-Key": "k"}
            for _ in range(2):
                reply = await gateway.http(by).post("/v1/chat/completions", json=body, headers=key)
                assert reply.json()["choices"][0]["message"]["content"] == f"A({by})"
        assert len(gateway.model.requests) == 8


@pytest.mark.full
async def test_it_is_shown_its_own_names_and_they_work_when_given_back(tmp_path):
    async with Gateway(tmp_path, TEAM) as gateway:
        gateway.bind("ann", "acme")
        ann = gateway.http("ann")
        for id, flow in [("first", "gated"), ("acme/second", "main")]:
            await gateway.submit(by="ann", id=id, flow=flow, session="chat")
            await gateway.client.task(f"acme/{id}").result()

        [question] = (await ann.get("/v1/approvals")).json()
        assert question["task"] == "first"
        assert (await ann.get("/v1/tasks/first")).json()["waiting_for"] == [question]
        about = (await ann.get("/console/api/task", params={"id": "acme/second"})).json()["about"]
        assert (about["tenant"], about["session"], about["behind"]) == ("acme", "chat", "first")
        decided = await ann.post(f"/v1/approvals/{question['id']}", json={"decision": "approve"})
        assert decided.json()["id"] == "first"

        data = {}
        for id in ("first", "acme%2Fsecond"):
            async with ann.stream("GET", f"/v1/tasks/{id}/events") as reply:
                data |= {each["event"]: each["data"]["data"] async for each in read_events(reply)}
        assert (
            data["question.asked"]["question"]["task"] == data["task.queued"]["behind"] == "first"
        )
        assert data["task.ended"]["status"] == "completed"


async def test_within_a_tenant_each_identity_still_has_only_its_roles(tmp_path):
    async with Gateway(tmp_path, TEAM) as gateway:
        for name, role in [("app", "submit"), ("other", "submit"), ("clerk", "read")]:
            gateway.bind(name, "acme", [role])
        await gateway.submit(by="app", id="t", flow="gated", session="s")
        await gateway.client.task("acme/t").result()
        other, clerk = gateway.http("other"), gateway.http("clerk")

        assert refusal(await other.get("/v1/tasks/t")) == (404, "unknown_task")
        assert refusal(await gateway.submit(by="other", session="s")) == (403, "forbidden")
        assert (await clerk.get("/v1/tasks/t")).json()["status"] == "waiting"
        assert refusal(await gateway.submit(by="clerk")) == (403, "forbidden")
        decided = await clerk.post("/v1/approvals/t", json={"decision": "approve"})
        assert refusal(decided) == (403, "forbidden")


async def test_tasks_that_no_router_has_opened_are_kept_apart_too(idle):
    idle.bind("ann", "acme")
    await idle.submit(id="acme/squat")
    await idle.submit(id="t", tenant="globex")
    await idle.submit(id="t", by="ann")
    ann = idle.http("ann")

    assert [each["id"] for each in (await ann.get("/v1/tasks")).json()] == ["t"]
    assert refusal(await ann.get("/v1/tasks/squat")) == (404, "unknown_task")
    assert refusal(await idle.submit(id="squat", by="ann")) == (409, "id_conflict")
    decided = await ann.post("/v1/approvals/squat", json={"decision": "approve"})
    assert refusal(decided) == (404, "unknown_question")


async def test_the_console_does_not_send_a_tenant_to_the_teams_traces(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLBOARD_JAEGER_URL", "http://127.0.0.1:1")
    async with Gateway(tmp_path, TEAM, actors=False) as gateway:
        gateway.bind("ann", "acme", ["read"])
        ann, boss = [(await gateway.http(n).get("/console/api/me")).json() for n in ("ann", "boss")]

    assert (ann["tenant"], ann["roles"], ann["jaeger"]) == ("acme", ["read"], None)
    assert (boss["tenant"], boss["jaeger"]) == (None, "http://127.0.0.1:1")
