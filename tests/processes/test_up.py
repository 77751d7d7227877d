"""`callboard up`: what it starts, restarts and leaves behind."""

import json
import os
import signal

import pytest

from callboard._cli.supervisor import next_pause
from callboard._cli.up import loopback_endpoint
from support.model_server import HANG, echo
from support.processes import SYSTEM, is_alive, until
from support.servers import free_port, nats_binary

READY = "All actors are ready"


def children(up):
    """The latest process id of each."""
    return {line["process"]: line["pid"] for line in up.logged() if {"process", "pid"} <= {*line}}


def kill_and_see_restarted(up, name):
    os.kill(children(up)[name], signal.SIGKILL)
    up.wait_for(f"{name} is ready", count=2)


@pytest.fixture
def programs(site):
    """The only folder on the processes' PATH."""
    folder = site.folder / "bin"
    folder.mkdir()
    site.env["PATH"] = str(folder)
    return folder


@pytest.fixture
def own_nats(programs):
    (programs / "nats-server").symlink_to(nats_binary())
    return f"nats://127.0.0.1:{free_port()}"


def refusal(site):
    up = site.start("up")
    assert up.wait() == 2
    assert "Traceback" not in up.stderr and f"\n{up.stderr}".count("\nError: ") == 1
    assert not any(map(is_alive, children(up).values()))
    return up


@pytest.mark.full
def test_up_restarts_a_killed_actor_and_leaves_nothing_after_ctrl_c(site, model):
    site.write(["clerk"])
    model.script = lambda request: HANG if len(model.requests) == 1 else echo(request)
    up = site.start("up")
    up.wait_for(READY)
    client = site.start("submit", "go", "--wait", "--json")
    model.wait_for(1, timeout=90)

    kill_and_see_restarted(up, "clerk")
    assert client.result()["output"] == "clerk(go)"
    up.press_ctrl_c()

    assert up.wait() == 0
    assert "callboard submit" in up.stdout
    assert children(up).keys() == {*SYSTEM, "clerk"}
    assert len(set(children(up).values())) == len(up.logged("Stopped")) == 4
    assert not any(map(is_alive, children(up).values()))
    assert all(json.loads(line) for line in up.stderr.splitlines())


def test_up_runs_its_own_nats_server_restarts_it_and_stops_it_last(site, own_nats):
    site.write(["clerk"])
    up = site.start("up", "--bus", own_nats, "--json")
    up.wait_for(READY)
    submit = ("submit", "go", "--wait", "--json", "--bus", own_nats, "--id")
    before = site.start(*submit, "before").result()

    kill_and_see_restarted(up, "nats-server")
    assert site.start(*submit, "after").result()["output"] == "clerk(go)"
    assert site.start("show", "before", "--json", "--bus", own_nats).result() == before
    warnings = up.logged(level="warning")
    up.send(signal.SIGTERM)

    assert up.result()["status"] == "ready"
    assert up.logged(level="warning") == warnings
    assert not any(map(is_alive, children(up).values()))
    folder = site.folder / ".callboard/nats"
    assert (
        json.loads((folder / "server.conf").read_text())["jetstream"]["sync_interval"] == "always"
    )
    assert list(folder.glob("jetstream/*/streams/*-journal-clerk"))


def test_no_child_outlives_an_up_that_is_killed(site, own_nats):
    site.write(["clerk"], bus=own_nats)
    up = site.start("up")
    up.wait_for(READY)
    pids = children(up).values()
    assert len(pids) == 5 and all(map(is_alive, pids))

    up.kill()

    until(lambda: not any(map(is_alive, pids)), "the children to end")


@pytest.mark.full
def test_a_missing_nats_server_is_explained(site, programs):
    site.write(["clerk"], bus=f"nats://127.0.0.1:{free_port()}")

    assert "no nats-server on PATH" in refusal(site).stderr


@pytest.mark.full
def test_a_nats_server_that_cannot_start_is_not_tried_again(site, programs):
    site.write(["clerk"], bus=f"nats://127.0.0.1:{free_port()}")
    (programs / "nats-server").write_text("#!/bin/sh\necho unknown field >&2\nexit 1\n")
    (programs / "nats-server").chmod(0o755)

    stderr = refusal(site).stderr

    assert "nats-server exited with status 1" in stderr and stderr.count("unknown field") == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("mistake", "told"),
    [("team file", "team.yaml:"), ("model key", "NO_SUCH_KEY"), ("signing key", "clerk.key")],
)
def test_a_mistake_is_reported_once_before_anything_starts(site, own_nats, mistake, told):
    if mistake == "model key":
        site.model["api_key_env"] = "NO_SUCH_KEY"
    site.write({"clerk": {"tols": []} if mistake == "team file" else {}}, bus=own_nats)
    if mistake == "signing key":
        site.team()._deployment.keys().key_file("clerk").unlink()

    assert told in refusal(site).stderr
    assert not (site.folder / ".callboard/nats").exists()


@pytest.mark.full
def test_a_mistake_that_only_the_children_meet_is_reported_once(site):
    (site.folder / "rules.py").write_text(
        "import sys\nassert 'actor' not in sys.argv, 'out of licences'\ndef rule(text): ...\n"
    )
    site.write({"clerk": {"python": "rules.py:rule"}})

    assert refusal(site).stderr.count("out of licences") == 1


def test_restarts_slow_down_in_a_crash_loop_and_recover_after_a_steady_run():
    pauses = [0.0]
    for _ in range(9):
        pauses.append(next_pause(pauses[-1], ready_seconds=1))

    assert pauses[1:] == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert next_pause(30, ready_seconds=60) == 0.25


@pytest.mark.parametrize(
    ("address", "place"),
    [
        ("nats://localhost", "127.0.0.1:4222"),
        ("nats://ann:secret@127.0.0.1:5000", "127.0.0.1:5000"),
        ("nats://[::1]:5000", "[::1]:5000"),
        ("nats://0.0.0.0:4222", "None"),
        ("nats://bus.example:4222", "None"),
        ("nats://127.0.0.1:port", "None"),
        ("nats://127.0.0.1:1,nats://127.0.0.1:2", "None"),
        ("tls://127.0.0.1:4222", "None"),
        ("store.db", "None"),
    ],
)
def test_only_one_plain_loopback_address_gets_a_server(address, place):
    assert str(loopback_endpoint(address)) == place
