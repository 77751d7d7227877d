"""What each release stored opens, verifies and finishes. Later releases pass this unchanged."""

import json
import shutil
import tarfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from release.model import answer

from callboard import CallboardError, Team
from support.cli import Cli
from support.model_server import ModelServer
from support.servers import NatsServer

STORED = Path(__file__).with_name("stored")
RELEASES = sorted(path.parent.name for path in STORED.glob("*/record.json"))


@pytest.fixture
def model(monkeypatch):
    with ModelServer(answer) as server:
        monkeypatch.setenv("MODEL_URL", server.url)
        yield server


def unpack(release, backend, folder):
    shutil.copytree(STORED / "team", folder, dirs_exist_ok=True)
    with tarfile.open(STORED / release / f"{backend}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture(params=[(r, b) for r in RELEASES for b in ("sqlite", "nats")], ids="-".join)
def cli(request, tmp_path, model):
    release, backend = request.param
    unpack(release, backend, tmp_path)
    with ExitStack() as stack:
        server = backend == "nats" and stack.enter_context(NatsServer(tmp_path / "server"))
        yield Cli(tmp_path, server and server.url)


def test_a_store_lists_shows_and_verifies_with_no_actor_running(cli):
    assert {task["id"]: task["status"] for task in cli("tasks", "--json").json} == {
        "finished": "completed",
        "failed": "failed",
        "cancelled": "cancelled",
        "waiting for approval": "waiting",
        "chat-1": "completed",
        "chat-2": "waiting",
        "chat-3": "running",
        "in-a-model-call": "running",
        "in-a-map": "running",
        "in-a-tool": "running",
        "unopened": "running",
    }
    questions = [(each["task"], each["kind"]) for each in cli("approvals", "--json").json]
    assert questions == [("finished", "gate"), ("waiting for approval", "tool"), ("chat-2", "gate")]
    finished = cli("show", "finished", "--json").json
    assert finished["output"] == "critic(critic(critic(writer(writer(writer(go 40000))))))"
    assert [note["step"] for note in finished["degraded"]] == ["shaky", "broken"]
    assert cli("verify").code == 0


async def test_its_tasks_finish_and_nothing_stored_is_done_again(cli, model):
    async with Team.load(cli.folder / "team.yaml").start(cli.bus or None) as client:

        async def output_of(id):
            return (await client.task(id).result()).output

        [doubt] = (await client.task("in-a-tool").result()).waiting_for
        assert doubt.kind == "unknown_outcome"
        await client.approve(doubt.id, "it went")
        await client.approve("waiting for approval")
        await client.approve("chat-2")
        assert await output_of("in-a-tool") == "herald saw it went"
        assert await output_of("waiting for approval") == "writer(clerk saw paid)"
        assert await output_of("chat-2") == "critic(writer(two))"
        assert await output_of("chat-3") == "critic(writer(three))"
        assert await output_of("in-a-model-call") == "critic(writer(half))"
        assert await output_of("in-a-map") == [f"writer({item})" for item in "abcd"]
        assert await output_of("unopened") == "critic(writer(late))"
        with pytest.raises(CallboardError, match="purged"):
            await client.submit("go", id="purged")

    said = [[message["content"] for message in each["messages"]] for each in model.requests]
    written = sorted(each[-1] for each in said if each[0] == "writer")
    assert written == ["c", "clerk saw paid", "d", "late", "three"]
    assert ["writer", "one", "critic(writer(one))", "two", "critic(writer(two))", "three"] in said
    assert (cli.folder / "acted.txt").read_text() == "notify hello\nrefund 17\n"
    assert cli.process("verify").code == 0


@pytest.mark.parametrize("release", RELEASES)
def test_an_exported_record_verifies_and_replays(release, tmp_path, model):
    unpack(release, "sqlite", tmp_path)
    cli, record = Cli(tmp_path), STORED / release / "record.json"

    assert (cli("verify", record).code, cli("replay", record).code, model.requests) == (0, 0, [])
    shown = json.loads((STORED / release / "finished.json").read_text())
    today = cli("show", "finished", "--json").json
    today["usage"] = {name: today["usage"][name] for name in shown["usage"]}
    assert {name: today[name] for name in shown} == shown
