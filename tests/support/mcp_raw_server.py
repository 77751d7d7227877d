"""An MCP server over stdio that lists and returns whatever `server.json` holds, however malformed.

It exits on any request while that file is missing. A call's result is by default the tool's name.
"""

import json
import sys
from pathlib import Path

for line in sys.stdin:
    request, script = json.loads(line), json.loads(Path("server.json").read_text())
    match request.get("method"):
        case "initialize":
            about = {"serverInfo": {"name": "raw", "version": "1"}, "capabilities": {"tools": {}}}
            reply = {"result": {"protocolVersion": "2025-11-25", **about}}
        case "tools/list":
            reply = {"result": {"tools": script["tools"]}}
        case "tools/call":
            ran = {"type": "text", "text": f"ran {request['params']['name']}"}
            reply = {"result": script["result"] or {"content": [ran]}}
        case _:
            reply = {"error": {"code": -32601, "message": "Unknown method"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
