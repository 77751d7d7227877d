"""Tokens, roles, tenants, limits, guards and origins hold at /mcp as on every other route."""

import subprocess
import sys

import pytest

from callboard._identities import changes
from support.gateway import refusal
from support.mcp_clients import (
    EARLIER,
    TEAM,
    Wire,
    bank,
    called,
    connected,
    held,
    only_task,
    release,
    task_in,
    words_of,
)

PING = {"id": 1, "method": "ping"}
PAGE = "https://app.example"


async def test_it_takes_a_token_and_a_team_that_exposes_something(tmp_path):
    async with bank(tmp_path, actors=False, expose={}) as gateway:
        nobody, alice = [await Wire(gateway.http(n), EARLIER).post(PING) for n in (None, "alice")]

    assert (refusal(nobody), nobody.headers["WWW-Authenticate"]) == (
        (401, "unauthorized"),
        "Bearer",
    )
    assert refusal(alice) == (404, "not_found") and "`expose`" in alice.text


@pytest.mark.full
def test_a_gateway_starts_without_the_sdk():
    program = "import sys, callboard._serve.app; sys.exit('mcp_types' in sys.modules)"

    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.full
async def test_a_caller_reaches_only_the_exposed_tasks_that_its_roles_cover(tmp_path, revision):
    async with bank(tmp_path) as gateway:
        gateway.bind("acme", "acme")
        gateway.bind("globex", "globex")
        wire = await Wire(gateway.http("acme"), revision).start()
        id = task_in(await wire.call("teller", {"input": "refund 1"}))["id"]
        hidden = await gateway.run("hi", flow="hidden")

        async def said(by, tool, **arguments):
            reply = await wire.call(tool, arguments, gateway.http(by))
            return reply["result"]["content"][0]["text"]

        for tool in ("get_task", "cancel_task"):
            for by in ("globex", "alice"):
                for name in (id, f"acme/{id}"):
                    assert (await said(by, tool, id=name)).startswith("unknown_task")
            assert (await said("operator", tool, id=hidden.id)).startswith("unknown_task")
        assert (await said("auditor", "teller", input="hi")).startswith("forbidden")
        assert (await said("auditor", "cancel_task", id=f"acme/{id}")).startswith("forbidden")
        assert "waits for a person" in await said("auditor", "get_task", id=f"acme/{id}")
        assert f"Task {id} was cancelled." in await said("acme", "cancel_task", id=id)


@pytest.mark.full
async def test_the_teams_limits_apply(tmp_path, revision, monkeypatch):
    monkeypatch.setattr("callboard._serve.mcp.call.WAIT_SECONDS", 0)
    limits = {"requests_per_minute": 1, "body_bytes": 2000, "queue_depth": 1}
    async with bank(tmp_path, actors=False, limits=limits) as gateway:
        wire = Wire(gateway.http("alice"), revision)
        first = await wire.call("teller", {"input": "hi"})
        fast = await wire.call("teller", {"input": "hi"})
        large = await wire.call("teller", {"input": "x" * 2000}, gateway.http("bob"))
        full = await wire.call("teller", {"input": "hi"}, gateway.http())

    assert task_in(first)["status"] == "running"
    assert [each["error"]["code"] for each in (fast, large)] == ["rate_limited", "too_large"]
    assert full["result"]["isError"] and "queue_full" in full["result"]["content"][0]["text"]


@pytest.mark.full
async def test_the_input_guard_and_the_screen_see_each_call(tmp_path):
    agents = TEAM["agents"] | {"screen": {"python": "bank.py:is_polite"}}
    guards = {"guard": {"input": "bank.py:mask"}, "screen": "screen", "agents": agents}
    async with bank(tmp_path, **guards) as gateway, connected(gateway, "alice") as client:
        masked = await called(client, "teller", input="4111")
        refused = await client.call_tool("teller", {"input": "forbidden"})
        screened = await called(client, "teller", input="rude")

    assert (masked["output"], screened["error"]["code"]) == ("****", "refused")
    assert refused.is_error and words_of(refused).startswith("input_refused")


@pytest.mark.full
async def test_revoking_a_token_ends_its_call_and_not_its_task(tmp_path, revision, monkeypatch):
    monkeypatch.setattr("callboard._serve.mcp.call.BEAT_SECONDS", 0.02)
    async with bank(tmp_path) as gateway:
        wire = await Wire(gateway.http("alice"), revision).start()
        async with wire.calling("teller", {"input": "hold"}) as messages:
            await anext(messages)
            await held(tmp_path)
            changes.revoke(gateway.keys, "alice")
            *_, last = [each async for each in messages]
        release(tmp_path)

        assert "unauthorized: This token is unknown or revoked" in str(last)
        assert (await (await only_task(gateway)).result()).status == "completed"


async def test_a_page_needs_an_allowed_origin_and_a_proxy_needs_nothing(tmp_path):
    async with bank(tmp_path, origins=[PAGE]) as gateway:
        wire = Wire(gateway.http(), EARLIER)
        cases = [
            ({"Host": "team.example"}, 200),
            ({"Host": "team.example", "Origin": PAGE}, 200),
            ({"Origin": gateway.url}, 200),
            ({"Host": "other.example", "Origin": "http://other.example"}, 403),
            ({"Origin": "http://localhost:1"}, 403),
            ({"Origin": "null"}, 403),
        ]
        replies = [await wire.post(PING, **headers) for headers, _ in cases]
        asking = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
        preflight = await gateway.http(None).options("/mcp", headers=asking)

    assert [each.status_code for each in replies] == [status for _, status in cases]
    assert "Mcp-Session-Id" in replies[1].headers["Access-Control-Expose-Headers"]
    assert preflight.headers["Access-Control-Allow-Origin"] == PAGE


@pytest.mark.full
@pytest.mark.parametrize("version", ["2026-07-28", EARLIER, "1999-01-01"])
async def test_a_malformed_request_gets_an_error_of_the_protocol(tmp_path, version):
    call = b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": %b}'
    bodies = [b"", b"{", b"[]", b"\xff", b"[" * 5000, call % b"{}", call % b'{"name": 1}']
    bodies.append(call % b'{"name": "teller", "arguments": {"input": "\\ud800"}}')
    async with bank(tmp_path, actors=False) as gateway:
        headers = Wire(None, version).headers | {"Content-Type": "application/json"}
        for body in bodies:
            reply = await gateway.http().post("/mcp", content=body, headers=headers)
            assert reply.status_code < 500 and reply.json()["error"]["code"] < 0, body

        assert (await gateway.http().get("/mcp")).status_code == 405
