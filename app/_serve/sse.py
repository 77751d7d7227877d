"""Server-sent events. Each listener reads the store at its own pace, so none can slow a task."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from callboard._serve.errors import RefusalError, refusal_of
from callboard.bus.concurrency import first_of
from callboard.contracts.errors import CallboardError

Write = Callable[[bytes], Awaitable[None]]
KEEP_ALIVE_SECONDS = 10.0
_LAST_WRITE_SECONDS = 1.0
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def frame(data: object, **fields: object) -> bytes:
    """Encode one event. JSON has no raw line breaks, so the data cannot inject a field."""
    head = "".join(f"{name}: {value}\n" for name, value in fields.items())
    return b"%sdata: %s\n\n" % (head.encode(), msgspec.json.encode(data))


class EventStream(Response):
    """Ends when `produce` returns, the listener leaves, `confirm` raises, or `stop` is set."""

    def __init__(
        self,
        produce: Callable[[Write], Coroutine[Any, Any, None]],
        confirm: Callable[[], None],
        stop: asyncio.Event,
        closing_frame: bytes = b"",
    ) -> None:
        super().__init__()
        self._produce, self._confirm, self._stop, self._closing_frame = (
            produce,
            confirm,
            stop,
            closing_frame,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def write_confirmed(data: bytes) -> None:
            self._confirm()
            await write(data)

        async def relay() -> None:
            await self._produce(write_confirmed)
            await write(b"", more=False)

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await write_confirmed(b": keep-alive\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        try:
            first, _ = await first_of(
                relay(), keep_alive(), disconnected(receive), self._stop.wait()
            )
            if first < 3:
                return
            last = self._closing_frame
        except (CallboardError, RefusalError) as error:
            last = frame(refusal_of(error).body, event="error")
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITE_SECONDS):
                await write(last, more=False)


async def disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
