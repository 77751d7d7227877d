"""MCP over a pair of pipes, for the one client that started this process."""

import asyncio
import hmac
import threading
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, TextIO, cast

import anyio
from mcp.server.context import CallNext, HandlerResult
from mcp.server.stdio import stdio_server

from callboard._serve.exposed import exposed_flows
from callboard._serve.mcp.peer import Peer
from callboard._serve.mcp.server import Context, server_for
from callboard._tasks.service import TaskService
from callboard.bus.concurrency import first_of
from callboard.contracts.errors import CallboardError, Failure

_POLL_SECONDS = 0.02


async def serve_pipes(
    service: TaskService, incoming: TextIO, outgoing: TextIO, closing: asyncio.Event
) -> None:
    """Answer the calls under way and return, once `closing` is set. Closing a pipe sets it."""
    # As a caller, the identity sees only what its roles allow, though this process holds the bus.
    tasks = service.for_caller(service.access.identity)

    def unguessable(call: bytes) -> bytes:
        is_guarded = tasks.deployment.input_guard is not None
        return hmac.digest(tasks.secret_for("mcp call"), call, "sha256") if is_guarded else call

    flows = exposed_flows(tasks.deployment)
    peer = Peer(tasks, flows, tasks.submit, unguessable, lambda: None, _explain, closing, False)
    server, under_way = server_for(peer), 0

    async def counting(ctx: Context, call_next: CallNext) -> HandlerResult:
        nonlocal under_way
        under_way += 1
        try:
            return await call_next(ctx)
        finally:
            under_way -= 1

    async def reading_on() -> AsyncIterator[str]:
        async for line in _lines(incoming, closing):
            yield line
        # At the end of its input the SDK drops what is under way, and a task's id would be lost.
        await asyncio.sleep(_POLL_SECONDS)
        while under_way:
            await asyncio.sleep(_POLL_SECONDS)

    server.middleware.insert(0, counting)
    lines, wire = cast("Any", reading_on()), cast("Any", _Wire(outgoing, closing))
    async with stdio_server(lines, wire) as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())


def _explain(error: Exception) -> Failure | None:
    return Failure(error.code, error.message) if isinstance(error, CallboardError) else None


async def _lines(incoming: TextIO, closing: asyncio.Event) -> AsyncIterator[str]:
    """Read in a daemon thread. The SDK's own reader would keep a stopped process alive."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue[str](1)

    def read() -> None:
        with suppress(RuntimeError, CancelledError):  # The loop has ended.
            with suppress(OSError):
                for line in incoming:
                    asyncio.run_coroutine_threadsafe(queue.put(line), loop).result()
            asyncio.run_coroutine_threadsafe(queue.put(""), loop)

    threading.Thread(target=read, name="mcp-input", daemon=True).start()
    while isinstance(line := (await first_of(queue.get(), closing.wait()))[1], str) and line:
        yield line
    closing.set()


class _Wire:
    """The output. A client that no longer reads it has left, which cancels no task."""

    def __init__(self, outgoing: TextIO, closing: asyncio.Event) -> None:
        self._outgoing, self._closing, self._text = outgoing, closing, ""

    async def write(self, text: str) -> None:
        self._text += text

    async def flush(self) -> None:
        text, self._text = self._text, ""
        try:
            await anyio.to_thread.run_sync(self._write, text, abandon_on_cancel=True)
        except OSError:
            self._closing.set()

    def _write(self, text: str) -> None:
        self._outgoing.write(text)
        self._outgoing.flush()
