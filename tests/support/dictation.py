"""A model whose streamed answer a test dictates, piece by piece."""

import json
from contextlib import asynccontextmanager

from aiohttp import web


@asynccontextmanager
async def dictated_model(pieces):
    """Streams what is put on the queue: text, None to end the answer, or False to break off."""

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(delta, finish=None):
            chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        while piece := await pieces.get():
            await send({"content": piece})
        if piece is None:
            await send({}, "stop")
            await response.write(b"data: [DONE]\n\n")
        else:
            request.transport.abort()
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    runner = web.AppRunner(app, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()
