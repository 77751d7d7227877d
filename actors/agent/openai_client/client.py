"""An `AsyncOpenAI` whose HTTP requests become requests of a function agent."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Self

import httpx2
import msgspec
from openai import AsyncOpenAI

from callboard.actors.agent.openai_client import replies, requests
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError

Ask = Callable[[dict[str, Json]], Awaitable[Json]]
_APIS = {
    "/v1/chat/completions": (requests.from_chat, replies.completion, replies.completion_stream),
    "/v1/responses": (requests.from_responses, replies.response, replies.response_stream),
}
_OPENAI_CODES = {"context_overflow": "context_length_exceeded", "content_refused": "content_filter"}
"""Frameworks know these faults by OpenAI's names."""


class GuestClient(AsyncOpenAI):
    @classmethod
    def asking(cls, ask: Ask) -> Self:
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(partial(_handle, ask)))
        url = "http://callboard.invalid/v1"
        client = cls(api_key="unused", base_url=url, http_client=http, max_retries=0)
        # Else the SDK looks it up in a thread, and the calls of one `gather` would come apart.
        client._platform = "Unknown"
        return client


async def _handle(ask: Ask, request: httpx2.Request) -> httpx2.Response:
    try:
        if request.method != "POST" or request.url.path not in _APIS:
            what = f"{request.method} {request.url.path}"
            raise requests.unmappable(what, "It serves only chat completions and Responses.")
        read, whole, stream = _APIS[request.url.path]
        body = requests.body_of(await request.aread())
        answer = replies.answer_to(asked := read(body), await ask(asked))
    except CallboardError as error:
        code = _OPENAI_CODES.get(error.code, error.code)
        said = {"type": "invalid_request_error", "code": code, "message": error.message}
        return httpx2.Response(400, json={"error": said})  # No SDK retries this status.
    if not body.get("stream"):
        return httpx2.Response(200, json=whole(answer, body))
    events = b"".join(b"data: %b\n\n" % msgspec.json.encode(e) for e in stream(answer, body))
    headers = {"content-type": "text/event-stream"}
    return httpx2.Response(200, content=events + b"data: [DONE]\n\n", headers=headers)
