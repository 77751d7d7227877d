"""Connects to an MCP server, and reconnects when it is lost."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TextIO

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from callboard.actors.secrets import Secrets, server_credentials
from callboard.actors.tools.mcp_replies import Listed, list_all_tools, tolerant
from callboard.contracts.team import ToolSpec
from callboard.contracts.values import MAX_VALUE_BYTES

START_SECONDS = 60.0
"""Long enough for a command such as `uvx` to download the server first."""
CONNECT_SECONDS = 10.0
_STDERR_TAIL_BYTES = 16_384


# With no handler, the SDK's tracebacks would go to stderr, and they quote what servers send.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Server:
    def __init__(self, name: str, spec: ToolSpec, folder: Path) -> None:
        self.name, self.spec, self.folder = name, spec, folder
        self.secrets = Secrets(server_credentials(spec))
        self._session: _Session | None = None
        self._lock = asyncio.Lock()

    async def connect(self) -> tuple[Client, list[Listed]]:
        """Return a live client and the server's tools. Raises ConnectionError.

        The server is probed before each call. So one that died earlier is simply reconnected, and
        only one that dies during the call leaves the outcome unknown.
        """
        current = self._session
        starting = current is not None and current.starting
        if current and (client := current.client) and await self._is_alive(client):
            return client, current.tools
        async with self._lock:
            if self._session is current and not starting:
                await self.close()
                self._session = _Session(self)
            session = self._session
        assert session
        return await session.opened(), session.tools

    async def _is_alive(self, client: Client) -> bool:
        try:
            await client.list_tools()
        except (ConnectionClosedError, SessionNotFoundError):
            return False
        except MCPError as error:
            # Some servers report an expired session as a 400 with a message of their own.
            if "session" in error.message.lower():
                return False
            # The server may be working on other calls, so it is left running.
            raise ConnectionError(
                f"The MCP server '{self.name}' is not taking calls ({self.explain(error)})."
            ) from None
        return True

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, MCPError):
            return str(self.secrets.hide(error.message))[:1000]
        if isinstance(error, OSError) and error.strerror:
            return str(self.secrets.hide(f"{error.strerror}: {error.filename}"))
        return type(error).__name__  # The text of an HTTP error may quote a URL or a header.


class _Session:
    """One connection, run in its own task because an anyio scope must exit in the same task."""

    def __init__(self, server: Server) -> None:
        self.client: Client | None = None
        self.tools: list[Listed] = []
        self._server = server
        self._fault = f"no answer in {START_SECONDS:g} s"
        self._stderr = b""
        self._status: int | None = None
        self._started_or_failed = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + START_SECONDS)
        # The task outlives the tool call that connects, so no block can own it. `close` ends it.
        self._task = asyncio.create_task(self._run())

    @property
    def starting(self) -> bool:
        return not self._started_or_failed.is_set()

    async def opened(self) -> Client:
        await self._started_or_failed.wait()
        if self.client is None:
            raise ConnectionError(self._failure_message())
        return self.client

    async def close(self) -> None:
        self._scope.cancel()
        await asyncio.wait([self._task])

    def _failure_message(self) -> str:
        server = self._server
        if isinstance(server.spec.mcp, str):
            why = f"HTTP {self._status}" if self._status else self._fault
            return (
                f"The MCP server '{server.name}' cannot be reached ({why}). "
                "Check that it is running, and its URL and `headers`."
            )
        stderr = " ".join(server.secrets.hide(self._stderr.decode(errors="replace")).split())
        return (
            f"The MCP server '{server.name}' did not start ({self._fault}). Check its command "
            f"and `env`.{f' Its last words: {stderr[-500:]}' if stderr else ''}"
        )

    async def _run(self) -> None:
        try:
            with self._scope:
                async with self._connected() as client:
                    self.tools = await list_all_tools(client)
                    self.client, self._scope.deadline = client, float("inf")
                    self._started_or_failed.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._fault = self._server.explain(error)
        finally:
            self.client = None
            self._started_or_failed.set()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        spec = self._server.spec
        assert spec.mcp
        async with AsyncExitStack() as stack:
            if isinstance(spec.mcp, str):
                http = httpx2.AsyncClient(
                    headers=spec.headers,
                    timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
                    event_hooks={"response": [self._note_status]},
                )
                transport = streamable_http_client(
                    spec.mcp,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=MAX_VALUE_BYTES,
                    keep_open_on_network_error=True,
                )
            else:
                command = StdioServerParameters(
                    command=spec.mcp[0], args=spec.mcp[1:], env=spec.env, cwd=self._server.folder
                )
                transport = stdio_client(command, stack.enter_context(self._stderr_pipe()))
            # A result that breaks the tool's output schema still shows that the tool ran.
            client = Client(
                transport, cache=None, validate_tool_results=False, middleware=[tolerant]
            )
            yield await stack.enter_async_context(client)

    async def _note_status(self, response: httpx2.Response) -> None:
        self._status = response.status_code if response.is_error else None

    @contextmanager
    def _stderr_pipe(self) -> Iterator[TextIO]:
        """Keep the end of stderr, only to explain a failed start: servers log secrets there."""
        loop, (read_end, write_end) = asyncio.get_running_loop(), os.pipe()
        os.set_blocking(read_end, False)

        def read() -> None:
            with suppress(BlockingIOError):
                self._stderr = (self._stderr + os.read(read_end, 65_536))[-_STDERR_TAIL_BYTES:]

        with open(write_end, "w") as pipe:
            loop.add_reader(read_end, read)
            try:
                yield pipe
            finally:
                read()
                loop.remove_reader(read_end)
                os.close(read_end)
