"""`callboard mcp`, and a gateway that is killed, as real processes."""

import asyncio
import json
import os
import re
import signal
import subprocess
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import StdioServerParameters

from support.cli import COMMAND, Cli, finish
from support.gateway import write_team
from support.mcp_clients import (
    APPROVE,
    CODE,
    CURRENT,
    TEAM,
    Person,
    Wire,
    bank,
    called,
    client_of,
    held,
    only_task,
    paid,
    release,
    task_in,
)

ENV = dict(os.environ)
META = {
    "io.modelcontextprotocol/protocolVersion": CURRENT,
    "io.modelcontextprotocol/clientCapabilities": {},
}


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "bank.py").write_text(CODE + "\nprint('imported')\n")
    write_team(tmp_path, TEAM, "http://127.0.0.1:1/v1")
    return Cli(tmp_path)


def send(process, text):
    params = {"name": "teller", "arguments": {"input": text}, "_meta": META}
    call = {"jsonrpc": "2.0", "id": text, "method": "tools/call", "params": params}
    print(json.dumps(call), file=process.stdin, flush=True)


@pytest.mark.full
async def test_a_client_is_asked_and_cancels_over_stdio(cli, revision):
    server = StdioServerParameters(command=COMMAND, args=["mcp"], cwd=cli.folder, env=ENV)
    async with client_of(server, revision, Person(APPROVE)) as client:
        approved = await called(client, "teller", input="refund 1")
        ids = asyncio.Queue()

        async def note(_, __, line):
            ids.put_nowait(line)

        calling = client.call_tool("teller", {"input": "hold, pay 2"}, progress_callback=note)
        call = asyncio.create_task(calling)
        id = (await ids.get()).split()[1]
        call.cancel()
        cancelled = await called(client, "get_task", id=id)

        assert client.protocol_version == revision
    assert (approved["output"], cancelled["status"]) == ("paid 1", "cancelled")
    assert paid(cli.folder) == ["1"]


async def test_stdout_has_only_the_protocol_and_closing_stdin_cancels_nothing(cli):
    with cli.spawn("mcp", stdin=subprocess.PIPE) as process:
        print("not JSON", file=process.stdin)
        send(process, "noise")
        first = json.loads(process.stdout.readline())
        send(process, "hold, pay 1")
        await held(cli.folder)
        process.stdin.close()
        last = json.loads(process.stdout.readline())
        release(cli.folder)
        process.stdin = None
        ran = finish(process)

    assert (task_in(first)["output"], task_in(last)["status"]) == ("read ''", "running")
    assert (ran.code, ran.out) == (0, "") and "Traceback" not in ran.err
    assert all(word in ran.err for word in ("imported", "printed", "spawned"))
    await asyncio.to_thread(cli, "resume")
    assert paid(cli.folder) == ["1"]


@pytest.mark.full
async def test_it_can_leave_the_work_to_other_actors_and_stops_on_a_signal(tmp_path):
    async with bank(tmp_path, actors=False) as gateway:
        env = ENV | {"CALLBOARD_IDENTITY": "alice"}
        with Cli(tmp_path).spawn("mcp", "--no-actors", stdin=subprocess.PIPE, env=env) as process:
            send(process, "pay 1")
            while not await gateway.client.tasks():
                await asyncio.sleep(0.02)
            process.send_signal(signal.SIGTERM)
            assert process.wait(90) == 0
        assert (await (await only_task(gateway)).status()).status == "running" and not paid(
            tmp_path
        )
        [listed] = (await gateway.http("alice").get("/v1/tasks")).json()

        async with gateway.team.start() as client:
            assert (await client.task(listed["id"]).result()).output == "paid 1"


@pytest.mark.full
def test_a_missing_extra_and_a_team_with_nothing_exposed_are_explained(cli, monkeypatch):
    write_team(cli.folder, TEAM | {"expose": {}}, "http://127.0.0.1:1/v1")
    bare = cli.process("mcp")
    monkeypatch.setattr("callboard._cli.mcp.find_spec", lambda _: None)

    assert (bare.code, bare.out) == (2, "") and "under `expose`" in bare.err
    assert "callboard[mcp]" in cli("mcp").err


@asynccontextmanager
async def serving(cli, token):
    with cli.spawn("serve", "--port", 0) as process:
        url = re.search(r"http://[\d.:]+\d", next(x for x in process.stderr if "Serving" in x))[0]
        headers = {"Authorization": f"Bearer {token}"}
        options = {"headers": headers, "timeout": 90, "trust_env": False}
        async with httpx2.AsyncClient(base_url=url, **options) as http:
            yield process, Wire(http, CURRENT, forms=True)


@pytest.mark.full
async def test_calls_and_forms_outlive_a_killed_gateway_and_each_pays_once(cli):
    token = (await asyncio.to_thread(cli, "keys", "token", "operator")).out.strip()
    paying, refunding = {"input": "pay 1, hold, pay 2"}, {"input": "refund 3"}
    async with serving(cli, token) as (process, wire):
        state = (await wire.call("teller", refunding))["result"]["requestState"]
        async with wire.calling("teller", paying) as messages:
            await anext(messages)
            await held(cli.folder)
            process.kill()
            with pytest.raises(httpx2.TransportError):
                [each async for each in messages]
    release(cli.folder)

    async with serving(cli, token) as (_, wire):
        reply = {"requestState": state, "inputResponses": {"teller": APPROVE}}
        again = [await wire.call("teller", refunding, **reply), await wire.call("teller", paying)]

    assert [task_in(each)["output"] for each in again] == ["paid 3", "paid 1, held, paid 2"]
    assert paid(cli.folder) == ["1", "2", "3"]
