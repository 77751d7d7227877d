"""The connection to one MCP server, made afresh when it has been lost."""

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
from mcp.types import Tool

from callboard.actors.secrets import Secrets, server_credentials
from callboard.contracts.team import ToolSpec
from callboard.contracts.values import MAX_VALUE_BYTES

START_SECONDS = 60.0
"""Long enough for a command such as `uvx` to download the server first."""
CONNECT_SECONDS = 10.0
MAX_PAGES = 100
_KEPT_BYTES = 16_384

# Unhandled, the SDK's tracebacks would go to stderr, and they quote what servers send.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Server:
    def __init__(self, name: str, spec: ToolSpec, folder: Path) -> None:
        self.name, self.spec, self.folder = name, spec, folder
        self.secrets = Secrets(server_credentials(spec))
        self._session: _Session | None = None
        self._lock = asyncio.Lock()

    async def connect(self) -> tuple[Client, list[Tool]]:
        """A client that has just been answered, and the server's tools. Raises ConnectionError.

        Asking first is what tells a server that died earlier, when nothing is in doubt, from one
        that dies during a call.
        """
        tried = self._session
        starting = tried is not None and tried.starting
        if tried and (client := tried.client) and await self._is_there(client):
            return client, tried.tools
        async with self._lock:
            if self._session is tried and not starting:
                await self.close()
                self._session = _Session(self)
            session = self._session
        assert session
        return await session.opened(), session.tools

    async def _is_there(self, client: Client) -> bool:
        try:
            await client.list_tools()
        except (ConnectionClosedError, SessionNotFoundError):
            return False
        except MCPError as error:
            # Some servers answer a session that they have forgotten with a 400, in their own words.
            if "session" in error.message.lower():
                return False
            # It may be working on other calls, so it is left running.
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
    """Lives in a task of its own, since anyio's scopes must be left by the task that entered."""

    def __init__(self, server: Server) -> None:
        self.client: Client | None = None
        self.tools: list[Tool] = []
        self._server = server
        self._fault = f"no answer in {START_SECONDS:g} s"
        self._stderr = b""
        self._status: int | None = None
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + START_SECONDS)
        self._task = asyncio.create_task(self._live())

    @property
    def starting(self) -> bool:
        return not self._settled.is_set()

    async def opened(self) -> Client:
        await self._settled.wait()
        if self.client is None:
            raise ConnectionError(self._why_not())
        return self.client

    async def close(self) -> None:
        self._scope.cancel()
        await asyncio.wait([self._task])

    def _why_not(self) -> str:
        server = self._server
        if isinstance(server.spec.mcp, str):
            why = f"HTTP {self._status}" if self._status else self._fault
            return (
                f"The MCP server '{server.name}' cannot be reached ({why}). "
                "Check that it is running, and its URL and `headers`."
            )
        said = " ".join(server.secrets.hide(self._stderr.decode(errors="replace")).split())
        return (
            f"The MCP server '{server.name}' did not start ({self._fault}). Check its command "
            f"and `env`.{f' Its last words: {said[-500:]}' if said else ''}"
        )

    async def _live(self) -> None:
        try:
            with self._scope:
                async with self._connected() as client:
                    self.tools = await _every_tool(client)
                    self.client, self._scope.deadline = client, float("inf")
                    self._settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._fault = self._server.explain(error)
        finally:
            self.client = None
            self._settled.set()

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
            # A result that misses its own schema is still the result of something that was done.
            client = Client(transport, cache=None, validate_tool_results=False)
            yield await stack.enter_async_context(client)

    async def _note_status(self, response: httpx2.Response) -> None:
        self._status = response.status_code if response.is_error else None

    @contextmanager
    def _stderr_pipe(self) -> Iterator[TextIO]:
        """Only the end is kept, to explain a failed start. Servers log arguments and keys."""
        loop, (ours, theirs) = asyncio.get_running_loop(), os.pipe()
        os.set_blocking(ours, False)

        def read() -> None:
            with suppress(BlockingIOError):
                self._stderr = (self._stderr + os.read(ours, 65_536))[-_KEPT_BYTES:]

        with open(theirs, "w") as pipe:
            loop.add_reader(ours, read)
            try:
                yield pipe
            finally:
                read()
                loop.remove_reader(ours)
                os.close(ours)


async def _every_tool(client: Client) -> list[Tool]:
    tools: list[Tool] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise MCPError(0, f"its list of tools has more than {MAX_PAGES} pages")
