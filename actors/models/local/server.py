"""POST /v1/chat/completions, for one model that writes one reply at a time."""

import asyncio
import hmac
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol

import msgspec
from aiohttp import web

from callboard.actors.models.local.chat import Prompt, Request, to_prompt, to_reply
from callboard.contracts.errors import CallboardError

MAX_REQUEST_BYTES = 64 * 2**20  # Several photographs, in base64.
_STATUSES = {"invalid_api_key": 401, "server_error": 500}


class Piece(NamedTuple):
    """Part of a reply. The last has the finish reason and the usage."""

    text: str
    finish: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0


class TextGenerator(Protocol):
    def generate(self, prompt: Prompt) -> Generator[Piece]: ...


def make_runner(generator: TextGenerator, key: str) -> web.AppRunner:
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.router.add_post("/v1/chat/completions", _Completions(generator, key).handle)
    # A client that disconnects cancels its handler, which frees the model for the next request.
    return web.AppRunner(app, handler_cancellation=True, access_log=None)


class _Completions:
    def __init__(self, generator: TextGenerator, key: str) -> None:
        self._generator = generator
        self._authorization = f"Bearer {key}".encode()
        self._busy = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1)

    async def handle(self, http: web.Request) -> web.StreamResponse:
        try:
            request = await self._read(http)
            prompt = to_prompt(request)
            async with aclosing(self._generate(prompt)) as pieces:
                if request.stream:
                    return await _stream(http, request, prompt, pieces)
                return _whole(request, prompt, [piece async for piece in pieces])
        except CallboardError as error:
            return web.json_response(_error(error), status=_STATUSES.get(error.code, 400))

    async def _read(self, http: web.Request) -> Request:
        given = http.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self._authorization):
            raise CallboardError("invalid_api_key", "This is not the local model's key.")
        try:
            return msgspec.json.decode(await http.read(), type=Request)
        except web.HTTPRequestEntityTooLarge as error:
            raise CallboardError(
                "context_length_exceeded",
                f"A request to a local model is at most {MAX_REQUEST_BYTES:,} bytes. Shorten it.",
            ) from error
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise CallboardError("invalid_request", f"Cannot read the request: {error}") from error

    async def _generate(self, prompt: Prompt) -> AsyncGenerator[Piece]:
        loop = asyncio.get_running_loop()
        async with self._busy:
            pieces = self._generator.generate(prompt)
            try:
                while piece := await loop.run_in_executor(self._thread, lambda: next(pieces, None)):
                    yield piece
                    if piece.finish:
                        return
                raise CallboardError("server_error", "The local model stopped in mid-reply.")
            finally:
                self._thread.submit(pieces.close)  # Runs after any piece in progress.


def _error(error: CallboardError) -> dict[str, Any]:
    kind = "server_error" if error.code == "server_error" else "invalid_request_error"
    return {"error": {"type": kind, "code": error.code, "message": error.message}}


def _envelope(request: Request, kind: str) -> dict[str, Any]:
    reply_id = f"chatcmpl-{secrets.token_hex(12)}"
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": request.model}


def _usage(last: Piece) -> dict[str, int]:
    return {
        "prompt_tokens": last.input_tokens,
        "completion_tokens": last.output_tokens,
        "total_tokens": last.input_tokens + last.output_tokens,
    }


def _reply(prompt: Prompt, pieces: list[Piece]) -> tuple[dict[str, Any], str]:
    text = "".join(piece.text for piece in pieces)
    return to_reply(prompt, text, pieces[-1].finish or "stop", f"call_{secrets.token_hex(12)}")


def _whole(request: Request, prompt: Prompt, pieces: list[Piece]) -> web.Response:
    message, finish = _reply(prompt, pieces)
    choice = {"index": 0, "message": message, "finish_reason": finish}
    body = {"choices": [choice], "usage": _usage(pieces[-1])}
    return web.json_response(_envelope(request, "chat.completion") | body)


async def _stream(
    http: web.Request, request: Request, prompt: Prompt, pieces: AsyncIterator[Piece]
) -> web.StreamResponse:
    envelope = _envelope(request, "chat.completion.chunk")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

    async def send(event: dict[str, Any]) -> None:
        await response.write(b"data: " + msgspec.json.encode(event) + b"\n\n")

    async def send_delta(delta: dict[str, Any], finish: str | None = None) -> None:
        await send(envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    seen: list[Piece] = []
    try:
        async for piece in pieces:
            if not seen:  # Headers wait for the first piece, so an early error keeps its status.
                await response.prepare(http)
                await send_delta({"role": "assistant"})
            seen.append(piece)
            if piece.text and not prompt.may_call:
                await send_delta({"content": piece.text})
    except CallboardError as error:
        if not seen:
            raise
        await send(_error(error))
        return response
    message, finish = _reply(prompt, seen)
    if calls := message.get("tool_calls"):
        await send_delta({"tool_calls": [{"index": 0} | calls[0]]})
    elif prompt.may_call:
        await send_delta({"content": message["content"]})
    await send_delta({}, finish)
    await send(envelope | {"choices": [], "usage": _usage(seen[-1])})
    await response.write(b"data: [DONE]\n\n")
    return response
