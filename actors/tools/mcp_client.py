"""Connects to an MCP server, reconnects when it is lost, and binds its tools for agents."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from callboard.actors.context import Context
from callboard.actors.secrets import Secrets, server_credentials
from callboard.actors.tools.base import BoundTool, ToolSetup, offered_name
from callboard.actors.tools.mcp_results import output_of
from callboard.actors.tools.shapes import JsonShape
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.plan import ToolEffect
from callboard.contracts.team import ToolSpec
from callboard.contracts.values import MAX_VALUE_BYTES, as_text, suggestion

START_SECONDS = 60.0
"""Long enough for a command such as `uvx` to download the server first."""
CONNECT_SECONDS = 10.0
MAX_PAGES = 100
_STDERR_TAIL_BYTES = 16_384
IDEMPOTENCY_KEY = "callboard/idempotency_key"
_OUTCOME_UNKNOWN = (
    types.CONNECTION_CLOSED,
    types.REQUEST_TIMEOUT,
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
    types.INTERNAL_ERROR,
)
"""The tool may have run: the SDK also uses these codes for a lost reply or a proxy's 502 or 504."""


# With no handler, the SDK's tracebacks would go to stderr, and they quote what servers send.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Server:
    def __init__(self, name: str, spec: ToolSpec, folder: Path) -> None:
        self.name, self.spec, self.folder = name, spec, folder
        self.secrets = Secrets(server_credentials(spec))
        self._session: _Session | None = None
        self._lock = asyncio.Lock()

    async def connect(self) -> tuple[Client, list[types.Tool]]:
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
        self.tools: list[types.Tool] = []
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
                    self.tools = await _list_all_tools(client)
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
            client = Client(transport, cache=None, validate_tool_results=False)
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


async def _list_all_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise MCPError(0, f"its list of tools has more than {MAX_PAGES} pages")


async def open_server(setup: ToolSetup) -> list[BoundTool]:
    server = Server(setup.name, setup.spec, setup.team.base)
    async with AsyncExitStack() as on_failure:
        on_failure.push_async_callback(server.close)
        try:
            _, listed = await server.connect()
            tools = [_bind(server, tool, setup.effect) for tool in _allowed(server, listed)]
        except ConnectionError as error:
            unavailable = CallboardError("mcp_unavailable", str(error))
            raise setup.team.blame(unavailable, "tools", setup.name) from None
        except CallboardError as error:
            raise setup.team.blame(error, "tools", setup.name) from None
        setup.resources.push_async_exit(on_failure.pop_all())
    return tools


def _allowed(server: Server, listed: list[types.Tool]) -> list[types.Tool]:
    by_name = {tool.name: tool for tool in listed}
    wanted = by_name if server.spec.allow is None else dict.fromkeys(server.spec.allow)
    offered: dict[str, str] = {}
    for name in wanted:
        if name not in by_name:
            raise CallboardError(
                "unknown_tool",
                f"The MCP server '{server.name}' has no tool '{name}'. {suggestion(name, by_name)}",
            )
        if (other := offered.setdefault(offered_name(name), name)) != name:
            raise CallboardError(
                "name_clash",
                f"The tools '{other}' and '{name}' of '{server.name}' would both be offered as "
                f"'{offered_name(name)}'. Leave one out with `allow`.",
            )
    return [by_name[name] for name in wanted]


class _Arguments(JsonShape):
    def check(self, value: Json) -> Json:
        """Fill in defaults only if they are valid. Some servers list null for a string."""
        filled = super().check(value)
        return filled if self._validator.is_valid(filled) else value


def _bind(server: Server, tool: types.Tool, effect: ToolEffect) -> BoundTool:
    try:
        shape = _Arguments(server.secrets.hide(tool.input_schema))
    except CallboardError as error:
        raise CallboardError(
            error.code,
            f"The tool '{tool.name}' of '{server.name}' cannot be offered. Leave it out with "
            f"`allow`, or have its schema mended. {error}",
        ) from None

    async def run(arguments: dict[str, Json], context: Context) -> object:
        client, _ = await server.connect()
        meta: Any = {IDEMPOTENCY_KEY: context.idempotency_key}
        try:
            result = await client.call_tool(tool.name, arguments, meta=meta)
        except Exception as error:
            raise _failure(server, error, effect) from None
        output = output_of(result, server.secrets)
        if result.is_error:
            # Not a ToolError: servers report any exception this way, even after a side effect.
            why = as_text(output) or f"{tool.name} failed, and did not say why."
            raise CallboardError("tool_error", why)
        return output

    about = " ".join(filter(None, [server.spec.description, tool.description]))
    return BoundTool(offered_name(tool.name), server.secrets.hide(about), shape, run, True)


def _failure(server: Server, error: Exception, effect: ToolEffect) -> Exception:
    why = server.explain(error)
    if isinstance(error, MCPError) and error.code not in _OUTCOME_UNKNOWN:
        return ToolError(why)
    message = f"The call was sent to the MCP server '{server.name}', but no result came ({why})."
    # The agent treats a TimeoutError as an action with an unknown outcome.
    return ConnectionError(message) if effect == "read" else TimeoutError(message)
