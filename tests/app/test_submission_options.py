"""A submission's tenant, priority and budget reach the router by every way in."""

import json
import uuid

import pytest

from callboard import Agent, Budget, CallboardError, Model, Team
from callboard._cli.options import DEFAULTS
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.usage import UNLIMITED, Amount
from callboard.testing import Stage
from support.cli import Cli
from support.gateway import Gateway, refusal

OPTIONS = {"tenant": "acme", "priority": "high", "budget": {"tokens": 50_000, "usd": 0.5}}
STORED = ("acme", "high", Amount(50_000, 500_000_000))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("CALLBOARD_BUS", "CALLBOARD_HOME", "CALLBOARD_IDENTITY"):
        monkeypatch.delenv(name, raising=False)


def same(input):
    return input


def team():
    return Team(f"t{uuid.uuid4().hex}", agents=[Agent("clerk", python=same)])


async def stored(client, id):
    opened = await client._service.connection.signed.first_event(id, "task", TaskOpened)
    return opened.request.tenant, opened.request.priority, opened.request.budget


async def test_python_passes_them_on_and_a_fork_keeps_them(bus):
    result = await (shop := team()).run("hi", id="t1", bus=bus, **OPTIONS)
    async with shop.start(bus) as client:
        plain = await (await client.submit("hi", id="t1", budget=Budget(tokens=9))).result()
        fork = await (await client._service.fork("acme/t1", "t2", "clerk")).result()

        assert (result.id, fork.id) == ("acme/t1", "acme/t2")
        assert await stored(client, result.id) == await stored(client, fork.id) == STORED
        assert await stored(client, plain.id) == (None, "normal", Amount(9, UNLIMITED))


@pytest.mark.full
async def test_http_and_chat_pass_them_on(tmp_path):
    async with Gateway(tmp_path, {"agents": {"a": {"instructions": "A"}}}) as gateway:
        task = await gateway.run(**OPTIONS)
        chat = {"model": "main", "messages": [{"role": "user", "content": "hi"}], "priority": 0}
        reply = await gateway.http().post(
            "/v1/chat/completions", json=chat | {"callboard": OPTIONS}
        )

        assert await stored(gateway.client, task.id) == STORED
        assert await stored(gateway.client, reply.json()["id"]) == STORED
        for wrong in ({"tenant": "a/b"}, {"priority": "top"}, {"budget": {"usd": 0}}):
            assert refusal(await gateway.submit(**wrong)) == (400, "bad_request")


def test_the_command_line_passes_them_on_and_rows_are_low_unless_it_says_otherwise(tmp_path):
    cli = Cli(tmp_path)
    cli.write("same.py", "def same(input): return input")
    cli.write("team.yaml", "team: shop\nagents: {clerk: {python: 'same.py:same'}}")
    cli.write("rows.jsonl", '"one"\n')
    flags = ["--tenant", "acme", "--priority", "high", "--budget", json.dumps(OPTIONS["budget"])]
    ids = [
        cli("run", "hi", "--json", *flags).json["id"],
        cli("run", "--each", "rows.jsonl", *flags).json["id"],
        cli("run", "--each", "rows.jsonl").json["id"],
    ]

    async def read(tasks):
        opened = [await tasks.connection.signed.first_event(id, "task", TaskOpened) for id in ids]
        return [(o.request.tenant, o.request.priority, o.request.budget) for o in opened]

    assert DEFAULTS.call(read) == [STORED, STORED, (None, "low", None)]


def test_the_test_kit_takes_them():
    assert Stage(team()).run("hi", id="t1", **OPTIONS).id == "acme/t1"


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("tenant", each) for each in ("", "a/b", "a@b", "x" * 257, 17)),
        *(("priority", each) for each in ("urgent", "", 1)),
        *(("budget", {"tokens": each}) for each in (0, -1, 1.5, True, "9")),
        *(("budget", {"usd": each}) for each in (0, -1, float("nan"), "1")),
        *(("budget", each) for each in (5, "5", [], {"dollars": 1}, Budget(usd=1, warn_at=0.5))),
    ],
)
async def test_a_wrong_value_is_refused_by_name(option, value):
    async with team().connect() as client:
        with pytest.raises(CallboardError, match=option) as raised:
            await client.submit("hi", **{option: value})
        assert raised.value.code == "bad_request"
        assert await client.tasks() == []


async def test_a_usd_budget_needs_the_price_of_each_model_that_the_flow_can_reach():
    writer = Agent("writer", model=Model("unlisted", base_url="http://127.0.0.1:9/v1"))
    clerk = Agent("clerk", python=same)
    boss = Agent("boss", python=same, delegates=[writer])
    shop = Team("shop", agents=[clerk, boss, writer], flows={"main": boss, "free": clerk})
    async with shop.connect() as client:
        with pytest.raises(CallboardError, match="needs prices, and that of 'unlisted'"):
            await client.submit("hi", budget={"usd": 1})
        await client.submit("hi", budget={"tokens": 1000})
        await client.submit("hi", flow="free", budget={"usd": 1})
        assert len(await client.tasks()) == 2


async def test_a_repeated_id_keeps_its_own_priority_and_budget_and_says_so(caplog):
    async with team().connect() as client:
        await client.submit("hi", id="t1", **OPTIONS)
        await client.submit("hi", id="acme/t1", **OPTIONS)
        assert not caplog.messages
        await client.submit("hi", id="t1", tenant="acme", priority="low", budget={"tokens": 5})

        assert [each.split("`")[1] for each in caplog.messages] == ["priority", "budget"]
        assert [task.id for task in await client.tasks()] == ["acme/t1"]
