"""Binds an MCP server's tools for agents, and follows an `optional` server through its outages.

Agents never wait to learn whether an optional server is up: a task of its own asks, and writes the
answer in the entry's ToolStatus. An assignment reads that once, and records what it was offered.
"""

import asyncio
import logging
import re
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from mcp import Client, MCPError, types

from callboard.actors.context import Context
from callboard.actors.schemas.standard import standard, types_of
from callboard.actors.tools.base import LEFT_OUT, UNAVAILABLE, BoundTool, ToolSetup, note_on
from callboard.actors.tools.mcp_client import CONNECT_SECONDS, Server
from callboard.actors.tools.mcp_names import offered_names, usual_name
from callboard.actors.tools.mcp_replies import Listed
from callboard.actors.tools.mcp_results import error_of, output_of
from callboard.actors.tools.shapes import ServerShape
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, Failure, ToolError, shortened
from callboard.contracts.values import one_line, suggestion

IDEMPOTENCY_KEY = "callboard/idempotency_key"
PROBE_SECONDS = 5.0
"""How often an optional server is asked whether it is still there."""
_OUTCOME_UNKNOWN = (
    types.CONNECTION_CLOSED,
    types.REQUEST_TIMEOUT,
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
    types.INTERNAL_ERROR,
)
"""The tool may have run: the SDK also uses these codes for a lost reply or a proxy's 502 or 504."""
log = logging.getLogger("callboard.tools")


async def open_server(setup: ToolSetup) -> list[BoundTool]:
    entry = _Entry(setup)
    async with AsyncExitStack() as on_failure:
        on_failure.push_async_callback(entry.close)
        try:
            await entry.open()
        except ConnectionError as error:
            unavailable = CallboardError(UNAVAILABLE, str(error))
            raise setup.team.blame(unavailable, "tools", setup.name) from None
        except CallboardError as error:
            raise setup.team.blame(error, "tools", setup.name) from None
        setup.resources.push_async_exit(on_failure.pop_all())
    return entry.tools


class _Entry:
    """One entry of a team's `tools`."""

    def __init__(self, setup: ToolSetup) -> None:
        self.tools: list[BoundTool] = []
        self._setup, self._spec = setup, setup.spec
        self._server = Server(setup.name, setup.spec, setup.team.base)
        self._listed: list[Listed] | None = None
        self._left_out: list[Failure] = []
        self._is_down = asyncio.Event()
        self._calls = 0
        self._watcher: asyncio.Task[None] | None = None

    async def open(self) -> None:
        if not self._spec.optional:
            self._take((await self._server.connect())[1])
            return
        try:
            self._take(await self._probe())
        except ConnectionError as error:
            self._went_down(str(error))
        self._setup.status.reconnect = self._connect
        # The task outlives the call that opens the tools. `close` ends it.
        self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        await self._server.close()

    async def _probe(self) -> list[Listed]:
        """A start that takes longer goes on, and a later probe finds it done."""
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return (await self._server.connect())[1]
        except TimeoutError:
            raise ConnectionError(
                f"The MCP server '{self._setup.name}' gave no answer in {CONNECT_SECONDS:g} s."
            ) from None

    async def _watch(self) -> None:
        backoff = self._setup.team.spec.backoff
        seconds = backoff.first
        while True:
            if self._is_down.is_set():
                await asyncio.sleep(seconds)
                seconds = min(seconds * 2, max(backoff.first, backoff.longest))
            else:
                seconds = backoff.first
                with suppress(TimeoutError):
                    async with asyncio.timeout(PROBE_SECONDS):
                        await self._is_down.wait()
                        continue
                if self._calls:  # A server that does one thing at a time would not answer.
                    continue
            try:
                self._take(await self._probe())
            except Exception as error:
                self._went_down(self._cause(error))

    def _cause(self, error: Exception) -> str:
        is_ours = isinstance(error, ConnectionError | CallboardError)
        return str(error) if is_ours else f"It failed ({self._server.explain(error)})."

    async def _connect(self) -> Client:
        if not self._spec.optional:
            return (await self._server.connect())[0]
        try:
            client, listed = await self._server.connect()
            self._take(listed)
        except (ConnectionError, CallboardError) as error:
            self._went_down(str(error))
            # Nothing was sent. As an outage, this would make the agent wait for the server.
            raise ToolError(str(error), code=UNAVAILABLE) from None
        return client

    def _went_down(self, why: str) -> None:
        note = note_on(self._setup.name, UNAVAILABLE, f"Its tools are not offered. {why}")
        self._setup.status.notes = [note]
        if not self._is_down.is_set():
            log.warning("%s", one_line(note.message))
        self._is_down.set()

    def _take(self, listed: list[Listed]) -> None:
        """Offer the tools of a server that has just answered. Raises if `allow` cannot be met."""
        if listed != self._listed:
            self.tools, self._left_out = self._bind_all(listed)
            self._listed = listed
            self._setup.status.on_listing(self.tools)
            for note in self._left_out:
                log.warning("%s", one_line(note.message))
        self._setup.status.notes = self._left_out
        if self._is_down.is_set():
            log.info("The MCP server '%s' is back.", self._setup.name)
        self._is_down.clear()

    def _bind_all(self, listed: list[Listed]) -> tuple[list[BoundTool], list[Failure]]:
        by_name, allow, source = {t.name: t for t in listed}, self._spec.allow, self._setup.name
        tools, left_out = [], []
        for name, offered in offered_names(allow or by_name, self._spec.prefix).items():
            if name not in by_name:
                hint = suggestion(name, filter(None, by_name))
                message = f"The MCP server '{source}' has no tool '{name}'. {hint}"
                raise CallboardError("unknown_tool", message)
            try:
                self._require_approval_knows(name, offered)
                tools.append(self._bind(by_name[name], offered))
            except CallboardError as error:
                shown = shortened(self._server.secrets.hide(name), 128)
                if allow:
                    message = (
                        f"The tool '{shown}' of '{source}' cannot be offered, and `allow` names it."
                    )
                    raise CallboardError(error.code, f"{message} {error}") from None
                left_out.append(note_on(source, LEFT_OUT, f"'{shown}' is left out. {error}"))
        return tools, left_out

    def _require_approval_knows(self, name: str, offered: str) -> None:
        """A `when` that was written for a tool's usual name would let its calls through unasked."""
        when = (self._spec.approval.when if self._spec.approval else None) or ""
        is_renamed = offered != usual_name(name, self._spec.prefix)
        if is_renamed and re.search(r"\btool\b", when) and offered not in when:
            raise CallboardError(
                "name_clash",
                f"It would be offered as '{offered}', to tell it from another tool. Name that in "
                "the approval's `when`, or leave one of them out with `allow`.",
            )

    def _bind(self, tool: Listed, offered: str) -> BoundTool:
        hide = self._server.secrets.hide
        if tool.fault or not isinstance(tool.schema, dict):
            raise CallboardError("bad_schema", tool.fault or "Its schema is not an object.")
        shape = ServerShape(hide(tool.schema))
        if "object" not in (types_of(standard(shape.schema)) or ["object"]):
            raise CallboardError("bad_schema", "Its arguments are not an object.")
        about = " ".join(filter(None, [self._spec.description, tool.description]))
        return BoundTool(offered, hide(about), shape, partial(self._call, tool.name), True)

    async def _call(self, name: str, arguments: dict[str, Json], context: Context) -> object:
        client = await self._connect()
        meta: Any = {IDEMPOTENCY_KEY: context.idempotency_key}
        self._calls += 1
        try:
            result = await client.call_tool(name, arguments, meta=meta)
        except Exception as error:
            raise self._failure(error) from None
        finally:
            self._calls -= 1
        if result.is_error:
            # Not a ToolError: servers report any exception this way, even after a side effect.
            why = error_of(result, self._server.secrets) or f"{name} failed, and did not say why."
            raise CallboardError("tool_error", why)
        return output_of(result, self._server.secrets)

    def _failure(self, error: Exception) -> Exception:
        why, source = self._server.explain(error), self._setup.name
        if isinstance(error, MCPError) and error.code not in _OUTCOME_UNKNOWN:
            return ToolError(why)
        message = f"The call was sent to the MCP server '{source}', but no result came ({why})."
        # The agent treats a TimeoutError as an action with an unknown outcome.
        return ConnectionError(message) if self._setup.effect == "read" else TimeoutError(message)
