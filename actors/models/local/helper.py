"""The helper process: loads one model, serves it, and ends soon after its last client has gone."""

import asyncio
import fcntl
import os
import secrets
import socket
import sys
import threading
import time

from aiohttp import web

from callboard.actors.models.local.engine import Engine
from callboard.actors.models.local.rendezvous import Rendezvous, try_lock
from callboard.actors.models.local.server import make_runner
from callboard.actors.models.local.weights import fetch_weights
from callboard.contracts.errors import CallboardError

# Long enough for the next command to find the model still loaded.
LINGER_SECONDS = float(os.environ.get("CALLBOARD_LOCAL_LINGER_SECONDS") or 60)
WATCH_SECONDS = 0.25


def exit_when_unused(rendezvous: Rendezvous) -> None:
    last_used = time.monotonic()
    try:
        while True:
            time.sleep(WATCH_SECONDS)
            exclusive = try_lock(rendezvous.clients_lock, fcntl.LOCK_EX)
            if exclusive is None:
                last_used = time.monotonic()
            elif time.monotonic() - last_used < LINGER_SECONDS:
                exclusive.close()
            else:
                # The lock stays held, so that no client can join a helper that is exiting.
                rendezvous.endpoint.unlink(missing_ok=True)
                return
    finally:
        os._exit(0)  # Exit on errors too: if the cache was deleted, no client can connect.


async def serve(engine: Engine, rendezvous: Rendezvous) -> None:
    key = secrets.token_urlsafe(32)
    runner = make_runner(engine, key)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener).start()
    with rendezvous.publish(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", key):
        await asyncio.Event().wait()


def main(source: str) -> None:
    rendezvous = Rendezvous(source)
    threading.Thread(target=exit_when_unused, args=(rendezvous,), daemon=True).start()
    try:
        folder = fetch_weights(source, rendezvous.report)
        rendezvous.report(f"Loading {source}")
        started = time.monotonic()
        engine = Engine(folder)
    except CallboardError as error:
        rendezvous.record_failure(error)
        sys.exit(1)
    rendezvous.report(f"Loaded {source} in {time.monotonic() - started:.0f} s")
    asyncio.run(serve(engine, rendezvous))


if __name__ == "__main__":
    main(sys.argv[1])
