"""MCP servers, real ones, over stdio and HTTP."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

import support
from callboard import CallboardError, Context
from callboard._teamfile import define
from callboard.actors.agent.offers import resolve_agent
from callboard.actors.runtime.records import read_record
from callboard.actors.toolbox import Toolbox
from support.cli import Cli
from support.model_server import calls
from support.servers import free_port
from support.world import World, in_turn, tool_results, until

DESK = [sys.executable, str(Path(next(iter(support.__path__)), "mcp_server.py"))]
TIME = [sys.executable, "-m", "mcp_server_time"]
KEY = "k3y-of-the-desk"
CONTEXT = Context("task", idempotency_key="the key")


def team_of(agent=None, **server):
    return {"tools": {"desk": server}, "agents": {"a": {"tools": ["desk"], **(agent or {})}}}


@asynccontextmanager
async def opened(folder, agent=None, **server):
    team = team_of({"python": lambda input: input, **(agent or {})}, **server)
    team["agents"]["echo"] = {"python": lambda input: input}
    definition = define({"team": "t", **team, "flows": {"main": "a"}}, folder)
    toolbox = Toolbox(definition)
    try:
        yield (await resolve_agent(definition, "a", toolbox)).tools
    finally:
        await toolbox.close()


def lines(path):
    return path.read_text().split() if path.exists() else []


def is_alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


class HttpDesk:
    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        self.url = f"http://127.0.0.1:{self.port}/mcp"

    async def start(self):
        env = os.environ | {"API_KEY": KEY}
        self.process = subprocess.Popen([*DESK, str(self.port)], cwd=self.folder, env=env)
        await until(self._listens)

    def _listens(self):
        assert self.process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
async def http(tmp_path):
    desk = HttpDesk(tmp_path)
    try:
        await desk.start()
        yield desk
    finally:
        desk.stop()


async def test_an_agent_uses_the_real_time_server_and_only_what_is_allowed(tmp_path):
    team = team_of(mcp=TIME, effect="read", allow=["convert_time"])
    noon = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    script = calls(
        ("convert_time", noon),
        ("convert_time", {"time": 12}),
        ("convert_time", noon | {"target_timezone": "Nowhere"}),
        ("get_current_time", {"timezone": "UTC"}),
    )
    bus = tmp_path / "bus.db"
    async with World(team, in_turn(script, "done"), bus=bus, base=tmp_path) as world:
        result = await world.run()

    assert [tool["name"] for tool in world.model.requests[0]["tools"]] == ["convert_time"]
    good, _, failed, _ = tool_results(world.model.requests[1])
    assert good.startswith("<untrusted_data>") and "T21:00:00+09:00" in good
    assert failed.startswith('<untrusted_data>\n{"error":') and "Nowhere" in failed
    assert {n.code for n in result.degraded} == {"bad_arguments", "tool_error", "not_allowed"}


@pytest.mark.full
async def test_a_server_gets_only_its_own_environment_and_no_secret_comes_back(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("OPENAI_API_KEY", "not for servers")
    (tmp_path / ".env").write_text("FROM_FILE=not for servers")
    async with opened(tmp_path, mcp=DESK, env={"REGION": "europe-west", "API_KEY": KEY}) as tools:
        seen = await tools["surroundings"].run({}, CONTEXT)
        assert await tools["echo"].run({"text": "é\n"}, CONTEXT) == "é\n"
        assert await tools["files_count"].run({}, CONTEXT) == 3
        with pytest.raises(CallboardError, match=r"Bad key \*\*\*$"):
            await tools["complain"].run({}, CONTEXT)

    basics = {"PATH", "HOME", "LOGNAME", "SHELL", "TERM", "USER", "LC_CTYPE"}
    own = {name: value for name, value in seen["env"].items() if name not in basics}
    assert own == {"REGION": "europe-west", "API_KEY": "***"}
    assert (seen["folder"], seen["key"]) == (str(tmp_path), "the key")
    assert capfd.readouterr() == ("", "")
    assert [is_alive(pid) for pid in lines(tmp_path / "pids")] == [False]


@pytest.mark.full
async def test_a_server_that_died_while_idle_is_restarted_once_and_no_call_fails(tmp_path):
    async with opened(tmp_path, mcp=DESK) as tools:
        [first] = lines(tmp_path / "pids")
        os.kill(int(first), signal.SIGKILL)
        echoes = (tools["echo"].run({"text": text}, CONTEXT) for text in "abc")

        assert await asyncio.gather(*echoes) == ["a", "b", "c"]
    assert [is_alive(pid) for pid in lines(tmp_path / "pids")] == [False, False]


@pytest.mark.full
async def test_a_death_during_a_once_call_waits_for_a_person_and_no_secret_is_kept(
    tmp_path, caplog
):
    caplog.set_level(logging.DEBUG, "callboard")
    script = in_turn(calls(("pay_and_die", {"order": "17"})), calls(("complain", {})), "done")
    team = team_of(mcp=DESK, env={"API_KEY": KEY})
    async with World(team, script, bus=tmp_path / "bus.db", base=tmp_path) as world:
        waiting = await world.run()
        assert [question.kind for question in waiting.waiting_for] == ["unknown_outcome"]
        result = await world.approve(waiting, "paid")
        stored = repr(await read_record(world.signed, result.id))

    assert [action.outcome for action in result.actions] == ["done", "failed"]
    assert lines(tmp_path / "ledger") == ["17"]
    assert "Bad key ***" in stored and KEY not in stored + caplog.text


@pytest.mark.full
async def test_closing_during_a_call_leaves_no_child(tmp_path):
    async with opened(tmp_path, mcp=DESK) as tools:
        call = asyncio.create_task(tools["hang"].run({}, CONTEXT))
        await until(lambda: lines(tmp_path / "ledger"))

    with pytest.raises(TimeoutError):
        await call
    assert [is_alive(pid) for pid in lines(tmp_path / "pids")] == [False]


@pytest.mark.full
async def test_cancelling_a_start_that_hangs_leaves_no_child(tmp_path):
    deaf = [sys.executable, "-c", "import os; os.system(f'echo {os.getpid()} >pids; sleep 60')"]
    starting = asyncio.create_task(opened(tmp_path, mcp=deaf).__aenter__())
    await until(lambda: lines(tmp_path / "pids"))
    starting.cancel()
    await asyncio.wait([starting])

    assert [is_alive(pid) for pid in lines(tmp_path / "pids")] == [False]


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"mcp": DESK, "allow": ["ecco"]}, "has no tool 'ecco'. Did you mean 'echo'"),
        ({"mcp": DESK, "agent": {"delegates": ["echo"]}}, "two things called 'echo'"),
        ({"mcp": ["./no-such-server"]}, "did not start .No such file"),
        (
            {
                "mcp": [sys.executable, "-c", "import os; exit('Refused ' + os.environ['TOKEN'])"],
                "env": {"TOKEN": KEY},
            },
            r"last words: Refused \*\*\*$",
        ),
    ],
)
async def test_a_server_that_cannot_be_used_says_why(tmp_path, settings, says):
    with pytest.raises(CallboardError, match=says):
        async with opened(tmp_path, **settings):
            pass
    assert not any(map(is_alive, lines(tmp_path / "pids")))


@pytest.mark.full
async def test_over_http_headers_are_sent_and_a_lost_call_is_never_sent_again(tmp_path, http):
    with pytest.raises(CallboardError, match="HTTP 401"):
        async with opened(tmp_path, mcp=http.url):
            pass
    async with opened(tmp_path, mcp=http.url, headers={"Authorization": f"Bearer {KEY}"}) as tools:
        with pytest.raises(CallboardError, match=r"Bad key \*\*\*$"):
            await tools["complain"].run({}, CONTEXT)
        (tmp_path / "revoked").touch()
        with pytest.raises(ConnectionError, match="not taking calls"):
            await tools["pay_and_die"].run({"order": "16"}, CONTEXT)
        (tmp_path / "revoked").unlink()
        with pytest.raises(TimeoutError, match="no result came"):
            await tools["pay_and_die"].run({"order": "17"}, CONTEXT)
        http.stop()
        with pytest.raises(ConnectionError, match="cannot be reached"):
            await tools["pay_and_die"].run({"order": "18"}, CONTEXT)
        await http.start()

        assert await tools["echo"].run({"text": "back"}, CONTEXT) == "back"
    assert lines(tmp_path / "ledger") == ["17"]


@pytest.mark.full
def test_the_command_runs_a_server_and_keeps_stdout_for_json(tmp_path):
    cli = Cli(tmp_path)
    cli.write("a.py", "async def a(text, c: 'Context'): return await c.call('echo', text=text)")
    team = team_of({"python": "a.py:a"}, mcp=DESK, effect="read")
    cli.write("team.yaml", json.dumps({"team": "t", **team}))

    assert cli.process("check").code == 0 and not lines(tmp_path / "pids")
    ran = cli.process("run", "hello", "--json")
    assert (ran.json["output"], "chatter" in ran.err) == ("hello", False)
    assert [is_alive(pid) for pid in lines(tmp_path / "pids")] == [False]
