"""Our own CPU for one model call, in each protocol: `python -m benchmarks.model_calls [API...]`.

The server is in another process, so it is not counted. Each figure is the best of several rounds.
"""

import json
import multiprocessing
import socket
import sys
import time
from pathlib import Path
from typing import Any

import uvloop
from aiohttp import web

from callboard.actors.models.endpoint import Endpoint
from callboard.contracts.models import ModelReply, ModelRequest, ToolOffer
from callboard.contracts.team import ModelSpec

CALLS, ROUNDS = 300, 7
TEXT = "word " * 40
USAGE = {"input_tokens": 400, "output_tokens": 50}
REPLIES: dict[str, Any] = {
    "completions": {"choices": [{"message": {"content": TEXT}}], "usage": USAGE},
    "responses": {
        "output": [{"type": "message", "content": [{"type": "output_text", "text": TEXT}]}],
        "usage": USAGE,
    },
    "messages": {"content": [{"type": "text", "text": TEXT}], "usage": USAGE},
}
REQUEST = ModelRequest(
    [{"role": "system", "content": TEXT}, {"role": "user", "content": TEXT * 8}],
    1000,
    (ToolOffer("look", "Looks it up.", {"type": "object", "properties": {}}),),
)


def serve(listener: socket.socket) -> None:
    async def answer(request: web.Request) -> web.Response:
        await request.read()
        return web.json_response(text=json.dumps(REPLIES[request.path.rpartition("/")[2]]))

    app = web.Application()
    app.router.add_post("/{path:.*}", answer)
    web.run_app(app, sock=listener, print=None, access_log=None)


async def cpu_ms(url: str, api: str) -> float:
    # A listed model, so that its bill is worked out too. The first release has no `api`.
    settings: dict[str, Any] = {} if api == "chat" else {"api": api}
    endpoint = Endpoint("m", ModelSpec(name="gpt-5", base_url=url, **settings), {}, Path())
    rounds = []
    for _ in range(ROUNDS):
        began = time.process_time()
        for _ in range(CALLS):
            assert isinstance(await endpoint.complete(REQUEST, lambda _: None), ModelReply)
        rounds.append(time.process_time() - began)
    await endpoint.close()
    return min(rounds) / CALLS * 1000


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as port:
        (server := multiprocessing.Process(target=serve, args=(port,), daemon=True)).start()
        for name in sys.argv[1:] or ("chat", "responses", "messages"):
            used = uvloop.run(cpu_ms(f"http://127.0.0.1:{port.getsockname()[1]}/v1", name))
            print(f"{name}: {used:.2f} ms")
        server.terminate()
