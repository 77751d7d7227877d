"""`up`: supervises one process for each actor, and a local nats-server if the bus needs one."""

import asyncio
import fcntl
import ipaddress
import json
import logging
import os
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.services import StopSignals, start_logs
from callboard._cli.supervisor import SUPERVISED, Child, Supervisor, with_shutdown_watch
from callboard._hosting.deployment import Deployment, run_loop
from callboard.actors.models.address import address_of, bad_url, missing_key
from callboard.contracts.errors import CallboardError

log = logging.getLogger("callboard.up")
DEFAULT_PORT = 4222
OTHER_SERVER_SECONDS = 10.0


def up(*, shared: Shared = DEFAULTS) -> int:
    """Run every actor in a process of its own, and restart any that dies.

    If the bus is a NATS URL on this machine and nothing listens there, nats-server is started too,
    from PATH. Ctrl-C gives work in progress 25 s to finish, and a second one stops at once.
    """
    start_logs(shared)
    team = shared.load()
    _check_keys(team)
    return run_loop(_supervise(team, shared))


def _check_keys(team: Deployment) -> None:
    keys, definition = team.keys(), team.definition
    for name in team.actors:
        keys.signer(name)
    for model in filter(None, map(definition.needed_model_of, definition.spec.agents)):
        spec, env = definition.spec.models[model], definition.env
        if not spec.local and (
            mistake := missing_key(model, spec, env) or bad_url(model, address_of(spec, env))
        ):
            raise definition.blame(mistake, "models", model)


async def _supervise(team: Deployment, shared: Shared) -> int:
    supervisor, address = Supervisor(), team.address
    signals = StopSignals(force=supervisor.kill_all)

    # The stack unwinds backwards, so the actors drain while their bus is still there.
    async with AsyncExitStack() as stack:

        async def started(*children: Child) -> bool:
            await stack.enter_async_context(supervisor.running(children))
            return await signals.wait_for(_all_ready(children), supervisor.failure)

        server = await stack.enter_async_context(_local_server(address, team.definition.home))
        if server is None or await started(server):
            async with team.connect():
                pass  # Report an unreachable or outdated bus once, not from every child.
            if await started(*(_child(name, address, shared) for name in team.actors)):
                _announce(team, shared)
                await signals.wait(supervisor.failure)
        log.info("Stopping. Work in hand may finish; Ctrl-C again stops at once")
    log.info("Every process has stopped")
    return signals.exit_code


async def _all_ready(children: tuple[Child, ...]) -> None:
    for child in children:
        await child.ready.wait()


def _child(name: str, address: str, shared: Shared) -> Child:
    # Without -P, a file in the team's folder could shadow a module.
    command = [sys.executable, "-P", "-m", "callboard._cli", "actor", name, f"--team={shared.team}"]
    # The address may hold a password, which any user could read in a command line.
    env = {**os.environ, "CALLBOARD_BUS": address, SUPERVISED: "1"}
    return Child(name, [*command, *(["--json"] if shared.json else [])], env)


def _announce(team: Deployment, shared: Shared) -> None:
    log.info("All actors are ready", extra={"facts": {"team": team.name}})
    shared.emit(
        {"team": team.name, "status": "ready", "actors": team.actors},
        f"Team {team.name} is up: {', '.join(team.actors)}. Ctrl-C stops it.\n",
        "In another terminal: ",
        (shared.command("submit", "Your text", "--wait"), "cyan"),
    )


class HostPort(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def loopback_endpoint(address: str) -> HostPort | None:
    """Return the host and port, if the address is one plain NATS server on this machine."""
    if not address.startswith("nats://") or "," in address:
        return None
    with suppress(ValueError):
        url = urlsplit(address)
        host = "127.0.0.1" if url.hostname == "localhost" else url.hostname or ""
        if ipaddress.ip_address(host).is_loopback:
            return HostPort(host, url.port or DEFAULT_PORT)
    return None


@asynccontextmanager
async def _local_server(address: str, home: Path) -> AsyncIterator[Child | None]:
    """Yield the nats-server to start, if any, and lock its store until the block ends."""
    endpoint = loopback_endpoint(address)
    if endpoint is None or await _is_listening(endpoint):
        yield None
        return
    binary, folder = _binary(endpoint), home / "nats"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            await _wait_for_other_server(endpoint, folder)
            yield None
        else:
            yield _server(binary, endpoint, folder)


def _binary(endpoint: HostPort) -> str:
    if found := shutil.which("nats-server"):
        return str(Path(found).absolute())
    raise CallboardError(
        "no_nats_server",
        f"Nothing listens at {endpoint}, and there is no nats-server on PATH to start. Install "
        "2.10.27 or newer (`brew install nats-server`, or a release from "
        "https://github.com/nats-io/nats-server/releases), or use the SQLite bus, which needs "
        "no server: --bus .callboard/store.db",
    )


def _server(binary: str, endpoint: HostPort, folder: Path) -> Child:
    settings = {
        "listen": str(endpoint),
        "log_file": "server.log",
        "logfile_size_limit": 10 * 2**20,
        # By default it syncs every two minutes, and a power cut loses acknowledged writes.
        "jetstream": {"store_dir": ".", "sync_interval": "always"},
    }
    (folder / "server.conf").write_text(json.dumps(settings, indent=2) + "\n")
    return Child(
        "nats-server",
        with_shutdown_watch(binary, "--config", "server.conf"),
        folder=folder,
        probe=partial(_until_listening, endpoint),
        advice=f"It must be 2.10.27 or newer. See its output above, and {folder / 'server.log'}.",
    )


async def _wait_for_other_server(endpoint: HostPort, folder: Path) -> None:
    try:
        await asyncio.wait_for(_until_listening(endpoint), OTHER_SERVER_SECONDS)
    except TimeoutError:
        raise CallboardError(
            "store_in_use",
            f"Another `callboard up` runs a nats-server on {folder}, but not at {endpoint}. "
            "Give both the same bus, or stop the other.",
        ) from None


async def _until_listening(endpoint: HostPort) -> None:
    while not await _is_listening(endpoint):
        await asyncio.sleep(0.02)


async def _is_listening(endpoint: HostPort) -> bool:
    try:
        _, writer = await asyncio.open_connection(*endpoint)
    except OSError:
        return False
    writer.close()
    return True
