"""Runs the gateway on uvicorn, inside an event loop that it shares with the actors."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from fastapi import FastAPI

from callboard.bus.concurrency import background
from callboard.contracts.errors import CallboardError

UNSENT_BYTES = 128 * 1024
GRACE_SECONDS = 20
"""How long responses in progress get to finish. Event streams end at once, and can be resumed."""


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command handles signals, since it must drain the actors too.


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise CallboardError(
            "cannot_listen", f"Cannot listen on {host}:{port}: {error}. Change --host or --port."
        ) from None
    # Connections inherit this. Without it, the kernel takes megabytes for each that is not read.
    with suppress(AttributeError, OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving(
    app: FastAPI, listener: socket.socket, grace_seconds: float = GRACE_SECONDS
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_keep_alive=75,  # Longer than load balancers keep an idle connection.
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    async with (
        background(app.state.watched.sweep()),
        background(server.serve([listener])) as running,
    ):
        try:
            yield
            app.state.closing.set()
            server.should_exit = True
            config.timeout_graceful_shutdown = int(grace_seconds) + 2
            await asyncio.wait(running, timeout=grace_seconds)
        finally:
            app.state.closing.set()
            app.state.closed.set()
            server.should_exit = True
            await asyncio.wait(running, timeout=3)
