"""An MCP server's tools, as tools of a team."""

from contextlib import AsyncExitStack
from typing import Any

from mcp import MCPError, types

from callboard.actors.context import Context
from callboard.actors.tools.base import BoundTool, offered_name
from callboard.actors.tools.kind import ToolSetup
from callboard.actors.tools.mcp_server import Server
from callboard.actors.tools.shapes import JsonShape
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.plan import ToolEffect
from callboard.contracts.values import as_text, suggestion

IDEMPOTENCY_KEY = "callboard/idempotency_key"
_OUTCOME_UNKNOWN = (
    types.CONNECTION_CLOSED,
    types.REQUEST_TIMEOUT,
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
    types.INTERNAL_ERROR,
)
"""The tool may have run: the SDK also uses these codes for a lost reply or a proxy's 502 or 504."""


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
        output = server.secrets.hide(_output_of(result))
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


def _output_of(result: types.CallToolResult) -> Json:
    data = result.structured_content
    if data is None or (result.is_error and result.content):
        return "\n".join(map(_text_of, result.content))
    # Servers built on the SDK wrap any value that is not an object as {"result": value}.
    return data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data


def _text_of(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"[A link to {block.uri}]"
    return f"[Left out: {block.type} content, which is not text.]"
