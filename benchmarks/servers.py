"""The loopback servers: the model, NATS and Temporal. Each ends with its `with` block."""

import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

ROOT = Path(__file__).parents[1]
START_SECONDS = 60


@dataclass(frozen=True)
class Server:
    address: str = ""
    pids: list[int] = field(default_factory=list)
    monitors: list[str] = field(default_factory=list)


@contextmanager
def running(command: Sequence[str | Path], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Run the command during the block, and end it with SIGKILL."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition: Callable[[], object], seconds: float = START_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def get_json(url: str, path: str) -> dict[str, Any]:
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request("GET", path)
        return dict(json.load(connection.getresponse()))


def model_stats(url: str) -> dict[str, int]:
    return get_json(url, "/stats")


@contextmanager
def model(**settings: float) -> Iterator[str]:
    """Start a model_stub.Model, and give its base URL."""
    command = [sys.executable, "-m", "benchmarks.model_stub", json.dumps(settings)]
    with running(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield process.stdout.readline().strip()


@contextmanager
def nats(folder: Path, *, nodes: int = 1, sync_always: bool = False) -> Iterator[Server]:
    free = _free_addresses(3 * nodes)
    clients, monitors, routes = free[0::3], free[1::3], free[2::3]
    with ExitStack() as stack:
        pids = []
        for index in range(nodes):
            jetstream = {"store_dir": str(folder / f"node{index}")}
            config: dict[str, Any] = {
                "server_name": f"node{index}",
                "listen": clients[index],
                "http": monitors[index],
                "jetstream": jetstream | ({"sync_interval": "always"} if sync_always else {}),
            }
            if nodes > 1:
                urls = [f"nats://{route}" for route in routes]
                config["cluster"] = {"name": "benchmark", "listen": routes[index], "routes": urls}
            path = folder / f"node{index}.conf"
            path.write_text(json.dumps(config, indent=1))
            command = [_program("nats-server"), "--config", str(path)]
            pids.append(stack.enter_context(running(command, stderr=subprocess.DEVNULL)).pid)
        address = ",".join(f"nats://{client}" for client in clients)
        server = Server(address, pids, [f"http://{monitor}" for monitor in monitors])
        if not wait_for(lambda: _nats_is_ready(server.monitors)):
            raise RuntimeError("nats-server did not start.")
        yield server


@contextmanager
def temporal(database: Path) -> Iterator[Server]:
    """The dev server, tuned: WAL, and activities that are handed straight to their worker."""
    [address] = _free_addresses(1)
    port = int(address.partition(":")[2])
    command = [_program("benchmark", "--temporal-path"), "server", "start-dev", "--headless"]
    command += ["--ip=127.0.0.1", f"--port={port}", f"--db-filename={database}"]
    command += ["--disable-config-file", "--disable-config-env", "--log-level=never"]
    command += ["--sqlite-pragma=journal_mode=WAL"]
    command += ["--dynamic-config-value=frontend.enableServerVersionCheck=false"]
    command += ["--dynamic-config-value=system.enableActivityEagerExecution=true"]
    env = {"HOME": str(database.parent), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with running(command, env=env, stdout=subprocess.DEVNULL) as process:
        if not wait_for(lambda: _is_listening(port)):
            raise RuntimeError("Temporal's dev server did not start.")
        yield Server(address, [process.pid])


def nats_streams(monitor: str) -> list[dict[str, Any]]:
    """Return the streams on disk, with their `config` and `state`."""
    [account] = get_json(monitor, "/jsz?streams=true&config=true")["account_details"]
    return [each for each in account["stream_detail"] if each["config"]["storage"] == "file"]


def nats_version() -> str:
    return subprocess.check_output([_program("nats-server"), "--version"], text=True).split()[-1]


@cache
def _program(script: str, *arguments: str) -> str:
    """Install a program with one of scripts/, and return the path that it prints."""
    return subprocess.check_output([ROOT / "scripts" / script, *arguments], text=True).strip()


def _free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _nats_is_ready(monitors: list[str]) -> bool:
    with suppress(OSError):
        if any(get_json(url, "/healthz")["status"] != "ok" for url in monitors):
            return False
        views = [get_json(url, "/jsz").get("meta_cluster", {}) for url in monitors]
        followers = [peer for view in views for peer in view.get("replicas") or []]
        return sum(peer["current"] for peer in followers) >= len(monitors) - 1
    return False
