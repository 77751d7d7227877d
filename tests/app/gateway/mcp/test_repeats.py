"""Calls that are sent again, cut off or cancelled, on one replica and on two."""

import asyncio

import pytest

from callboard._serve.mcp.call import Call
from support.mcp_clients import (
    CURRENT,
    EARLIER,
    Wire,
    bank,
    called,
    connected,
    held,
    next_with,
    only_task,
    paid,
    release,
    replica,
    task_in,
    words_of,
)


@pytest.fixture
def disconnected(monkeypatch):
    """Set once the gateway has done whatever it does about a closed connection."""
    event, handle = asyncio.Event(), Call.disconnect

    async def noting(call):
        await handle(call)
        event.set()

    monkeypatch.setattr(Call, "disconnect", noting)
    return event


async def cut_off(wire, folder, arguments):
    async with wire.calling("teller", arguments) as messages:
        await anext(messages)
        await held(folder)


async def test_a_key_names_one_task_of_one_identity_on_any_replica(tmp_path, revision, bus):
    async with (
        bank(tmp_path, bus) as gateway,
        replica(gateway) as other,
        connected(gateway, "alice", revision) as here,
        connected(other, "alice", revision) as there,
        connected(other, "bob", revision) as bob,
    ):
        calls = (called(c, "teller", input="pay 1", idempotency_key="k") for c in (here, there) * 2)
        same = await asyncio.gather(*calls)
        changed = await here.call_tool("teller", {"input": "pay 2", "idempotency_key": "k"})
        bobs = await called(bob, "teller", input="pay 3", idempotency_key="k")
        await called(there, "teller", input="pay 1", idempotency_key="another")

    assert len({each["id"] for each in same}) == 1 and bobs["id"] != same[0]["id"]
    assert changed.is_error and "had other arguments" in words_of(changed)
    assert paid(tmp_path) == ["1", "1", "3"]


@pytest.mark.full
async def test_with_no_key_only_a_recent_action_makes_a_call_join(tmp_path, monkeypatch):
    async with bank(tmp_path) as gateway, connected(gateway, "alice") as client:
        harmless = [await called(client, "teller", input="hi") for _ in range(7)]
        first, again = [await called(client, "teller", input="pay 1") for _ in range(2)]
        assert paid(tmp_path) == ["1"]
        monkeypatch.setattr("callboard._serve.mcp.naming.REPEAT_SECONDS", 0)
        later = await called(client, "teller", input="pay 1")

    assert [each["id"].rpartition("-")[2] for each in harmless] == list("1234567")
    assert first["id"] == again["id"] != later["id"] and paid(tmp_path) == ["1", "1"]
    assert ["identical call" in each["notes"][-1] for each in (first, again)] == [False, True]


@pytest.mark.full
async def test_a_purged_task_keeps_its_key_and_without_one_is_soon_passed_over(
    tmp_path, monkeypatch
):
    async with bank(tmp_path) as gateway, connected(gateway) as client:
        for key in ("k", None):
            task = await called(client, "teller", input="hi", idempotency_key=key)
            await gateway.http().delete(f"/v1/tasks/{task['id']}")

        keyed = await client.call_tool("teller", {"input": "hi", "idempotency_key": "k"})
        assert keyed.is_error and "has been purged" in words_of(keyed)
        assert "has just run" in words_of(await client.call_tool("teller", {"input": "hi"}))
        monkeypatch.setattr("callboard._serve.mcp.naming.REPEAT_SECONDS", 0)
        assert (await called(client, "teller", input="hi"))["output"] == "hi"


@pytest.mark.full
@pytest.mark.parametrize(
    ("revision", "arguments"),
    [
        (CURRENT, {"input": "hold, pay 1, pay 2", "idempotency_key": "k"}),
        (CURRENT, {"input": "pay 1, hold, pay 2"}),
        (EARLIER, {"input": "hold, pay 1, pay 2"}),
    ],
)
async def test_a_task_outlives_a_broken_connection(tmp_path, revision, arguments, disconnected):
    async with bank(tmp_path) as gateway, replica(gateway) as other:
        wire = await Wire(gateway.http("alice"), revision).start()
        await cut_off(wire, tmp_path, arguments)
        if revision == CURRENT:
            await disconnected.wait()
        release(tmp_path)

        again = task_in(await wire.call("teller", arguments, other.http("alice")))

        assert (again["status"], again["id"]) == ("completed", (await only_task(gateway)).id)
        assert paid(tmp_path) == ["1", "2"]


@pytest.mark.full
async def test_closing_a_call_with_no_key_cancels_a_task_that_has_not_acted(tmp_path, disconnected):
    async with bank(tmp_path) as gateway, connected(gateway, "alice") as client:
        call = asyncio.create_task(called(client, "teller", input="hold, pay 1"))
        await held(tmp_path)
        call.cancel()
        await disconnected.wait()
        first = await (await only_task(gateway)).result()
        release(tmp_path)

        again = await called(client, "teller", input="hold, pay 1")

    assert (first.status, again["status"], paid(tmp_path)) == ("cancelled", "completed", ["1"])


@pytest.mark.full
async def test_a_call_that_is_sent_again_before_the_break_is_noticed_still_pays_once(tmp_path):
    async with bank(tmp_path) as gateway:
        wire, arguments = Wire(gateway.http("alice"), CURRENT), {"input": "hold, pay 1"}
        async with wire.calling("teller", arguments) as again:
            async with wire.calling("teller", arguments) as broken:
                await anext(broken)
                await held(tmp_path)
                await anext(again)
                first = await only_task(gateway)
            assert (await first.result()).status == "cancelled"
            release(tmp_path)
            *_, last = [each async for each in again]

    assert (task_in(last)["status"], paid(tmp_path)) == ("completed", ["1"])


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_cancellation_reaches_its_own_task_from_any_replica(tmp_path, elsewhere, bus):
    async with bank(tmp_path, bus) as gateway, replica(gateway) as other:
        wire, bystander = [await Wire(gateway.http("alice"), EARLIER).start() for _ in range(2)]
        async with (
            wire.calling("teller", {"input": "hold, pay 1", "idempotency_key": "k"}) as messages,
            bystander.calling("teller", {"input": "hold, pay 2"}) as others,
        ):
            id = (await anext(messages))["params"]["message"].split()[1]
            await anext(others)
            cancel = {"method": "notifications/cancelled", "params": {"requestId": wire.last_id}}
            reply = await wire.post(cancel, other.http("alice") if elsewhere else None)
            cancelled = await gateway.client.task(id).result()
            release(tmp_path)
            *_, last = [each async for each in others]

    assert (reply.status_code, cancelled.status) == (202, "cancelled")
    assert (task_in(last)["status"], paid(tmp_path)) == ("completed", ["2"])


async def test_a_client_that_times_out_on_a_form_leaves_the_question_open(tmp_path):
    async with bank(tmp_path) as gateway:
        wire = await Wire(gateway.http(), EARLIER, forms=True).start()
        async with wire.calling("teller", {"input": "refund 1"}) as messages:
            await next_with(messages, "elicitation/create")
            await wire.post({"method": "notifications/cancelled", "params": {"requestId": 1}})
            assert not [each async for each in messages if "result" in each]

        assert (await (await only_task(gateway)).result()).status == "waiting"


@pytest.mark.full
async def test_a_gateway_that_stops_returns_the_id_and_cancels_nothing(tmp_path, revision):
    async with bank(tmp_path) as gateway:
        wire = await Wire(gateway.http("alice"), revision).start()
        async with wire.calling("teller", {"input": "hold, pay 1"}) as messages:
            await anext(messages)
            gateway.app.state.closing.set()
            *_, last = [each async for each in messages]
        release(tmp_path)

        assert task_in(last)["status"] == "running"
        assert (await gateway.client.task(task_in(last)["id"]).result()).status == "completed"
