"""Real processes that meet a blocked loop, a full store, a restore, a reload or a clock's jump."""

import asyncio
import json
import os
import shutil
import threading
import time

import pytest

from callboard import CallboardError
from callboard._operations.health import health_of
from support.gateway import Gateway, refusal
from support.model_server import calls, echo
from support.processes import SYSTEM, until
from support.servers import NatsServer

SHORT_LEASES = """
import callboard.bus.nats.bus as a, callboard.bus.nats.lanes as b
import callboard.bus.sqlite.bus as c, callboard.bus.sqlite.inboxes as d
a.LEASE_SECONDS = b.LEASE_SECONDS = c.LEASE_SECONDS = d.LEASE_SECONDS = 4
"""
BLOCKING = """
import os, time

async def stock(input: str = "") -> int:
    with open("runs", "a") as runs:
        runs.write(f"{os.getpid()}\\n")
    while not os.path.exists("release"): time.sleep(0.01)
    return 12
"""
JUMPING = """
import pathlib, time
wall, error = time.time, pathlib.Path("clock-error")
time.time = lambda: wall() + (int(error.read_text() or 0) if error.exists() else 0)
"""


def replicas(site, *groups, prelude):
    processes = [site.start("actor", *group, prelude=prelude) for group in groups]
    for process in processes:
        process.wait_for("Ready")
    return processes


def said(process, text):
    return until(lambda: [each for each in process.logged() if text in each["message"]], text)[0]


def write_blocking_team(site, model, bus, kind, **tool):
    (site.folder / "code.py").write_text(BLOCKING)
    (site.folder / "runs").touch()
    model.script = lambda r: "12" if r["messages"][-1]["role"] == "tool" else calls(("stock", {}))
    if kind == "agent":
        site.write({"clerk": {"python": "code.py:stock"}}, bus=bus)
    else:
        tools = {"stock": {"python": "code.py:stock", "effect": "read", **tool}}
        site.write({"clerk": {"tools": ["stock"]}}, bus=bus, tools=tools)
    return lambda: [int(pid) for pid in (site.folder / "runs").read_text().split()]


@pytest.mark.parametrize("kind", ["tool", pytest.param("agent", marks=pytest.mark.full)])
async def test_code_that_blocks_the_loop_runs_once_and_is_named(site, model, bus, kind):
    runs = write_blocking_team(site, model, bus, kind)
    _, *clerks = replicas(site, SYSTEM, ["clerk"], ["clerk"], prelude=SHORT_LEASES)
    async with site.team().connect() as client:
        task = await client.submit("How many?", id="job")
        [pid], began = await asyncio.to_thread(until, runs), time.time()
        blocked = next(clerk for clerk in clerks if clerk.popen.pid == pid)

        # Heartbeats are the clock: once each replica has sent one this late, a lease has passed.
        async with site.team()._deployment.connect() as connection:
            times = []
            while len(times) < 2 or min(times) < began + 6:
                await asyncio.sleep(0.1)
                beats = await connection.signed.current_signals("beat.clerk")
                times = list({beat.replica: beat.time for beat in beats}.values())
        warning = said(blocked, "is blocking the event loop")
        (site.folder / "release").touch()

        assert str((await task.result()).output) == "12"
    assert runs() == [pid]
    name = "tool stock" if kind == "tool" else "agent clerk"
    assert f"The {name} at {site.folder / 'code.py'}:7 " in warning["message"]
    assert warning["task"] == "job"


@pytest.mark.full
async def test_code_that_blocks_for_good_loses_its_work_to_another_replica(site, model, bus):
    runs = write_blocking_team(site, model, bus, "tool", timeout="2s")
    prelude = f"{SHORT_LEASES}import callboard.actors.runtime.stand_in as e; e.GRACE_SECONDS = 1"
    _, *clerks = replicas(site, SYSTEM, ["clerk"], ["clerk"], prelude=prelude)
    async with site.team().connect() as client:
        await client.submit("How many?")

    until(lambda: len(set(runs())) == 2)

    first = next(clerk for clerk in clerks if clerk.popen.pid == runs()[0])
    assert "The tool stock" in said(first, "Other replicas may take its work")["message"]


@pytest.mark.parametrize("command", ["submit", "run"])
def test_a_command_reports_a_full_store(site, tmp_path, command):
    with NatsServer(tmp_path / "nats", jetstream="max_file_store: 1MB") as server:
        site.write(["clerk"], bus=server.url)
        (site.folder / "big.txt").write_text(os.urandom(1_000_000).hex())

        process = site.start(command, "--input-file", "big.txt", "--json")

        assert process.wait() != 0
        assert json.loads(process.stdout)["error"]["code"] == "store_full"


async def test_a_run_whose_answer_does_not_fit_reports_a_full_store(site, model, tmp_path):
    model.script = lambda request: os.urandom(1_000_000).hex()
    with NatsServer(tmp_path / "nats", jetstream="max_file_store: 1MB") as server:
        site.write(["clerk"], bus=server.url)

        with pytest.raises(CallboardError) as error:
            await site.team().run("go")

    assert error.value.code == "store_full"


async def test_the_gateway_reports_a_full_store(tmp_path):
    with NatsServer(tmp_path / "nats", jetstream="max_file_store: 100KB") as server:
        team = {"agents": {"clerk": {"instructions": "clerk"}}}
        async with Gateway(tmp_path, team, bus=server.url, actors=False) as gateway:
            reply = await gateway.http().post("/v1/tasks", json={"input": os.urandom(99_000).hex()})

            assert refusal(reply) == (503, "store_full")


async def test_actors_log_a_full_store_and_go_on_with_the_same_answer(site, model, tmp_path):
    answer = os.urandom(1_000_000).hex()
    model.script = lambda request: answer
    with NatsServer(tmp_path / "nats", jetstream="max_file_store: 1MB") as server:
        site.write(["clerk"], bus=server.url)
        [actors] = site.actors([*SYSTEM, "clerk"])
        async with site.team().connect() as client:
            task = await client.submit("go")
            assert said(actors, "max_file_store")["error"] == "store_full"
            while not (found := (await health_of(client._service)).problems):
                await asyncio.sleep(0.2)
            assert [problem.kind for problem in found] == ["store_full"]

            server.stop()
            server.jetstream = ""
            server.start()

            assert (await task.result()).output == answer
    assert len(model.requests) == 1 and actors.popen.poll() is None


def test_actors_whose_user_is_removed_exit_with_the_cause(site, tmp_path):
    with NatsServer(tmp_path, config="authorization { user: ann, password: pw }") as server:
        site.write(["clerk"], bus=f"nats://ann:pw@127.0.0.1:{server.port}")
        prelude = "import callboard.bus.nats.link as link; link.REFUSED_SECONDS = 0.5"
        [actors] = replicas(site, [*SYSTEM, "clerk"], prelude=prelude)

        server.reload("authorization { user: bob, password: pw }")

        assert actors.wait() == 1
    assert "no longer accepts this user" in actors.logged(error="bus_forbidden")[0]["message"]
    assert "Traceback" not in actors.stderr


async def test_actors_that_outlive_a_restore_exit_and_new_ones_finish_the_work(site, tmp_path):
    with NatsServer(tmp_path / "nats") as server:
        site.write(["clerk"], bus=server.url)
        async with site.team().connect() as client:
            await client.submit("go", id="job")
        server.stop()
        shutil.copytree(server.directory / "store", tmp_path / "backup")
        server.start()
        prelude = "import callboard.bus.nats.catalog as c; c.RESTORED_SECONDS = 0.5"
        [actors] = replicas(site, [*SYSTEM, "clerk"], prelude=prelude)
        async with site.team().connect() as client:
            await client.task("job").result()

        server.stop()
        shutil.rmtree(server.directory / "store")
        shutil.copytree(tmp_path / "backup", server.directory / "store")
        server.start()

        assert actors.wait() == 1
        assert "restored from a backup" in actors.logged(error="store_restored")[0]["message"]
        assert (await site.team().run("go", id="job")).output == "clerk(go)"


@pytest.mark.full
@pytest.mark.parametrize("seconds", [3600, -3600], ids=["forwards", "backwards"])
def test_a_jump_of_the_clock_neither_fails_nor_repeats_a_call(site, model, bus, seconds):
    site.write(["clerk"], bus=bus)
    released = threading.Event()
    model.script = lambda request: released.wait() and echo(request)
    replicas(site, SYSTEM, ["clerk"], ["clerk"], prelude=JUMPING)
    waiting = site.start("submit", "go", "--wait", "--json", prelude=JUMPING)
    model.wait_for(1, timeout=90)

    (site.folder / "clock-error").write_text(str(seconds))
    health = site.start("health", "--json", prelude=JUMPING)
    health.wait()
    released.set()

    assert waiting.result()["output"] == "clerk(go)"
    assert len(model.requests) == 1
