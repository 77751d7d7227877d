"""Lets the sound part of a server's reply through the SDK, which refuses a reply whole."""

from typing import Any, NamedTuple

from mcp import Client, MCPError, types
from mcp.client import MCPMessage, SendNext
from pydantic import TypeAdapter, ValidationError

from callboard.contracts.base import Json
from callboard.contracts.values import as_text

MAX_PAGES = 100
_ENTRIES = "callboard/entries"
_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)


class Listed(NamedTuple):
    """An entry of a server's list of tools."""

    name: str
    description: str
    schema: Json
    fault: str = ""
    """Why it cannot be offered, apart from any fault in its schema."""


async def tolerant(message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
    """Client middleware. A listing's entries travel in `_meta`, which the SDK leaves alone."""
    reply = await send(message)
    if message.method == "tools/list":
        entries = _as_list(reply.get("tools"))
        outlines = [_outline(entry) for entry in entries if _name_of(entry)]
        return reply | {"tools": outlines, "_meta": {_ENTRIES: entries}}
    if message.method == "tools/call" and reply.get("resultType", "complete") == "complete":
        return reply | {"content": list(map(_block, _as_list(reply.get("content"))))}
    return reply


async def list_all_tools(client: Client) -> list[Listed]:
    tools: list[Listed] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        callable_names = {tool.name for tool in page.tools}
        tools += [_listed(entry, callable_names) for entry in (page.meta or {})[_ENTRIES]]
        if not (cursor := page.next_cursor):
            return tools
    raise MCPError(0, f"its list of tools has more than {MAX_PAGES} pages")


def _as_list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _name_of(entry: Json) -> str:
    name = entry.get("name") if isinstance(entry, dict) else None
    return name if isinstance(name, str) else ""


def _outline(entry: dict[str, Json]) -> dict[str, Json]:
    """What the SDK needs of a tool: its properties say which arguments are also sent as headers."""
    match entry:
        case {"inputSchema": {"properties": dict(fields)}}:
            fields = {name: part for name, part in fields.items() if isinstance(part, dict)}
        case _:
            fields = {}
    return {"name": entry["name"], "inputSchema": {"type": "object", "properties": fields}}


def _listed(entry: Json, callable_names: set[str]) -> Listed:
    if not (name := _name_of(entry)):
        return Listed("", "", None, "It has no name.")
    about = entry.get("description")
    fault = "" if name in callable_names else "Its `x-mcp-header` is not valid."
    schema = entry.get("inputSchema") or {"type": "object"}
    return Listed(name, about if isinstance(about, str) else "", schema, fault)


def _block(block: Json) -> Json:
    """A block that is malformed, or of a later protocol, is read as text. The tool has run."""
    try:
        _BLOCK.validate_python(block)
    except ValidationError:
        pass
    else:
        if "type" in block:
            return block
    match block:
        case {"text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image" | "audio"} | {"resource": {"blob": _}}:
            return {"type": "text", "text": "[Left out: a file that is malformed.]"}
    return {"type": "text", "text": as_text(block)}
