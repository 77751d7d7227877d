"""The HTTP client under the SDK's: it passes the trace on, and limits and preserves answers."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

import httpx2
import msgspec
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from callboard.actors.tools.a2a.parts import with_long_numbers_as_text
from callboard.contracts.values import MAX_VALUE_BYTES

CONNECT_SECONDS = 10.0
KEEP_ALIVE_SECONDS = 2.0
"""Shorter than servers keep a connection. A send on one that has just closed is in doubt."""
_LONG_NUMBER = re.compile(rb"\d{16}")
new_client = httpx2.AsyncClient


class TooLargeError(Exception):
    pass


def http_client(headers: Mapping[str, str]) -> httpx2.AsyncClient:
    """It follows no redirect. Time is limited by the caller."""
    return new_client(
        headers={**headers, "Accept-Encoding": "identity"},
        timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
        limits=httpx2.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS),
        event_hooks={"request": [_add_trace], "response": [_wrap_body]},
    )


async def _add_trace(request: httpx2.Request) -> None:
    TraceContextTextMapPropagator().inject(request.headers)


async def _wrap_body(response: httpx2.Response) -> None:
    response.headers.pop("Content-Encoding", None)  # None was accepted, and it could hide any size.
    is_stream = response.headers.get("Content-Type", "").startswith("text/event-stream")
    response.stream = (_LimitedBody if is_stream else _WholeBody)(response.stream)


class _LimitedBody(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_VALUE_BYTES:
                raise TooLargeError("it is over the limit of 64 MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


class _WholeBody(_LimitedBody):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        body = b"".join([chunk async for chunk in super().__aiter__()])
        if _LONG_NUMBER.search(body):
            with suppress(msgspec.DecodeError):
                body = msgspec.json.encode(with_long_numbers_as_text(msgspec.json.decode(body)))
        yield body
