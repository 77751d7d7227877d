"""Programs that the deployment's tests run, and a team that runs on exported identities."""

import functools
import os
import signal
import subprocess
import urllib.request
from contextlib import suppress

from support.cli import Cli
from support.processes import Process
from support.servers import ROOT, nats_binary

DEPLOY = ROOT / "deploy"
ALERTS = DEPLOY / "prometheus/alerts.yml"
loopback = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@functools.cache
def program(script):
    """The path that scripts/test has put in the variable of this name, or else that it would."""
    given = os.environ.get(script.upper().replace("-", "_") + "_BIN")
    return given or subprocess.check_output([ROOT / "scripts" / script], text=True).strip()


def answers(url):
    with suppress(OSError), loopback.open(url, timeout=2):
        return True
    return False


def keys(site, *arguments):
    ran = Cli(site.folder)("keys", *arguments)
    assert ran.code == 0, ran.err


def start_nats(stack, folder, config, env=None):
    server = Process([nats_binary(), "--config", config], folder, env or {})
    stack.callback(server.kill)
    return server


def start_as(site, name, *arguments):
    """A process that has only the folder exported to out/NAME."""
    site.env["CALLBOARD_HOME"] = str(site.folder / "out" / name)
    return site.start(*arguments)


def start_actors(site, names):
    actors = [start_as(site, name, "actor", name) for name in names]
    for actor in actors:
        actor.wait_for("Ready")
    return actors


def stop(processes):
    for process in processes:
        process.send(signal.SIGTERM)
    for process in processes:
        assert process.wait() == 0, process.stderr
