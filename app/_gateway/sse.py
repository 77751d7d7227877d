"""Server-sent events. Each listener reads the store at its own pace, so none can slow a task."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from callboard._gateway.errors import RefusalError, refusal_of
from callboard.contracts.errors import CallboardError

KEEP_ALIVE_SECONDS = 10.0
_FAREWELL_SECONDS = 1.0
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def frame(data: object, **fields: object) -> bytes:
    """JSON has no raw line break, so no text in it can start a field of its own."""
    head = "".join(f"{name}: {value}\n" for name, value in fields.items())
    return b"%sdata: %s\n\n" % (head.encode(), msgspec.json.encode(data))


class EventStream(Response):
    """Ends with its frames, when the listener leaves, `confirm` raises, or `stop` is set."""

    def __init__(
        self,
        frames: AsyncGenerator[bytes],
        confirm: Callable[[], None],
        stop: asyncio.Event,
        farewell: bytes = b"",
    ) -> None:
        super().__init__()
        self._frames, self._confirm, self._stop, self._farewell = frames, confirm, stop, farewell

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def relay() -> None:
            async with aclosing(self._frames) as frames:
                async for data in frames:
                    self._confirm()
                    await write(data)
            await write(b"", more=False)

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                self._confirm()
                await write(b": keep-alive\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        try:
            if await first_of(relay(), keep_alive(), departure(receive), self._stop.wait()) < 3:
                return
            last = self._farewell
        except (CallboardError, RefusalError) as error:
            last = frame(refusal_of(error).body, event="error")
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await write(last, more=False)


async def departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def first_of(*work: Awaitable[object]) -> int:
    """The place of the first to finish, or its exception. The others are cancelled."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    place = min(map(tasks.index, done))
    tasks[place].result()
    return place
