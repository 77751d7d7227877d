"""The nats-server that `up` starts when the bus is on this machine and nothing listens there."""

import asyncio
import fcntl
import ipaddress
import json
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from callboard._cli.supervisor import Child, tethered
from callboard.contracts.errors import CallboardError

DEFAULT_PORT = 4222
RIVAL_SECONDS = 10.0


class Place(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def loopback_place(address: str) -> Place | None:
    """Where to listen, if the address is one plain NATS server on this machine."""
    if not address.startswith("nats://") or "," in address:
        return None
    with suppress(ValueError):
        url = urlsplit(address)
        host = "127.0.0.1" if url.hostname == "localhost" else url.hostname or ""
        if ipaddress.ip_address(host).is_loopback:
            return Place(host, url.port or DEFAULT_PORT)
    return None


@asynccontextmanager
async def server_needed(address: str, home: Path) -> AsyncIterator[Child | None]:
    """The server to run, if any. Its store is this process's alone until the block ends."""
    place = loopback_place(address)
    if place is None or await _is_listening(place):
        yield None
        return
    binary, folder = _binary(place), home / "nats"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            await _wait_for_rival(place, folder)
            yield None
        else:
            yield _server(binary, place, folder)


def _binary(place: Place) -> str:
    if found := shutil.which("nats-server"):
        return str(Path(found).absolute())
    raise CallboardError(
        "no_nats_server",
        f"Nothing listens at {place}, and there is no nats-server on PATH to start. Install "
        "2.10.27 or newer (`brew install nats-server`, or a release from "
        "https://github.com/nats-io/nats-server/releases), or use the SQLite bus, which needs "
        "no server: --bus .callboard/store.db",
    )


def _server(binary: str, place: Place, folder: Path) -> Child:
    settings = {
        "listen": str(place),
        "log_file": "server.log",
        "logfile_size_limit": 10 * 2**20,
        # By default it syncs every two minutes, and a power cut loses acknowledged writes.
        "jetstream": {"store_dir": ".", "sync_interval": "always"},
    }
    (folder / "server.conf").write_text(json.dumps(settings, indent=2) + "\n")
    return Child(
        "nats-server",
        tethered(binary, "--config", "server.conf"),
        folder=folder,
        probe=partial(_until_listening, place),
        advice=f"It must be 2.10.27 or newer. See its output above, and {folder / 'server.log'}.",
    )


async def _wait_for_rival(place: Place, folder: Path) -> None:
    try:
        await asyncio.wait_for(_until_listening(place), RIVAL_SECONDS)
    except TimeoutError:
        raise CallboardError(
            "store_in_use",
            f"Another `callboard up` runs a nats-server on {folder}, but not at {place}. "
            "Give both the same bus, or stop the other.",
        ) from None


async def _until_listening(place: Place) -> None:
    while not await _is_listening(place):
        await asyncio.sleep(0.02)


async def _is_listening(place: Place) -> bool:
    try:
        _, writer = await asyncio.open_connection(*place)
    except OSError:
        return False
    writer.close()
    return True
