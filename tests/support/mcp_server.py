"""A small MCP server. It speaks over stdio, or over HTTP on loopback if it is given a port."""

import os
import sys
from pathlib import Path

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("desk")


def note(file, text):
    with Path(file).open("a") as notes:
        notes.write(f"{text}\n")


@server.tool()
def echo(text: str) -> str:
    """Says it back."""
    print("chatter on stderr", file=sys.stderr, flush=True)
    return text


@server.tool()
def surroundings(ctx: Context) -> dict[str, object]:
    key = ctx.request_context.meta["callboard/idempotency_key"]
    return {"env": dict(os.environ), "folder": os.getcwd(), "key": key}


@server.tool()
def pay_and_die(order: str) -> str:
    note("ledger", order)
    os._exit(1)


@server.tool()
async def hang() -> str:
    note("ledger", "hanging")
    await anyio.sleep_forever()


@server.tool()
def complain(ctx: Context) -> str:
    request = ctx.request_context.request
    raise ToolError(
        f"Bad key {request.headers['authorization'] if request else os.getenv('API_KEY')}"
    )


@server.tool(name="files.count")
def count() -> int:
    return 3


def guarded(app):
    async def guard(scope, receive, send):
        expected = f"Bearer {os.environ['API_KEY']}".encode()
        given = dict(scope.get("headers", ())).get(b"authorization")
        if scope["type"] != "http" or (given == expected and not Path("revoked").exists()):
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401, "headers": []})
        return await send({"type": "http.response.body"})

    return guard


if __name__ == "__main__":
    note("pids", os.getpid())
    if len(sys.argv) > 1:
        import uvicorn

        app = guarded(server.streamable_http_app())
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
    else:
        server.run()
