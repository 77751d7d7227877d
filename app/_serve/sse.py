"""Server-sent events. Each listener reads the store at its own pace, so none can slow a task.

Nor can listeners that stop reading fill the gateway's memory. Large frames are written in parts,
from a buffer that all streams share. One that is pushed out of it is made again from the store,
once its listener is ready for the next part.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from callboard._serve.errors import RefusalError, refusal_of
from callboard.bus.concurrency import first_of
from callboard.contracts.errors import CallboardError

Render = Callable[[], Awaitable[bytes]]
"""Makes whole frames: the same bytes each time."""
Write = Callable[[bytes | Render], Awaitable[None]]
PART_BYTES = 64 * 1024
BUFFER_BYTES = 8 * 2**20
RENDERED_BYTES_PER_SECOND = 16 * 2**20
"""Frames that are made again may push out others only this fast, which bounds the CPU spent."""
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


class _Buffered(NamedTuple):
    data: bytes
    safe_until: float


class FrameBuffer:
    """The large frames that are being written: at most BUFFER_BYTES of them, and the newest."""

    def __init__(self) -> None:
        self._frames: dict[Render, _Buffered] = {}
        self._rendering = asyncio.Lock()

    @property
    def size(self) -> int:
        return sum(len(each.data) for each in self._frames.values())

    def add(self, render: Render, data: bytes) -> None:
        excess = self.size - BUFFER_BYTES
        while excess > 0:
            excess -= len(self._frames.pop(next(iter(self._frames))).data)
        seconds = max(len(data), BUFFER_BYTES) / RENDERED_BYTES_PER_SECOND
        self._frames[render] = _Buffered(data, time.monotonic() + seconds)

    def discard(self, render: Render) -> None:
        self._frames.pop(render, None)

    async def part(self, render: Render, offset: int) -> bytes:
        if render not in self._frames:
            async with self._rendering:
                while self._is_full_of_new_frames():
                    await asyncio.sleep(0.02)
                self.add(render, await render())
        return self._frames[render].data[offset : offset + PART_BYTES]

    def _is_full_of_new_frames(self) -> bool:
        now = time.monotonic()
        return sum(len(f.data) for f in self._frames.values() if f.safe_until > now) > BUFFER_BYTES


class _Writer:
    def __init__(self, send: Send, confirm: Callable[[], None], buffer: FrameBuffer) -> None:
        self._send, self._confirm, self._buffer = send, confirm, buffer
        self._writing = asyncio.Lock()
        self._is_mid_frame = False

    async def write(self, frames: bytes | Render) -> None:
        if not isinstance(frames, bytes):
            render, frames = frames, await frames()
            if (size := len(frames)) > PART_BYTES:
                self._buffer.add(render, frames)
                del frames
                return await self._write_parts(render, size)
        if frames:
            async with self._writing:
                await self._write(frames)
        return None

    async def end(self, last: bytes = b"") -> None:
        """A client drops a frame that is cut short, but would accept it if `last` ended it."""
        body = b"" if self._is_mid_frame else last
        await self._send({"type": "http.response.body", "body": body, "more_body": False})

    async def _write_parts(self, render: Render, size: int) -> None:
        try:
            async with self._writing:
                self._is_mid_frame = True
                for offset in range(0, size, PART_BYTES):
                    await self._write(await self._buffer.part(render, offset))
                self._is_mid_frame = False
        finally:
            self._buffer.discard(render)

    async def _write(self, data: bytes) -> None:
        self._confirm()
        await self._send({"type": "http.response.body", "body": data, "more_body": True})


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

    def error_frame(self, refusal: RefusalError) -> bytes:
        return frame(refusal.body, event="error")

    async def listener_left(self) -> None:
        """Called if the listener disconnects before the end."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = _Writer(send, self._confirm, scope["app"].state.frames)

        async def relay() -> None:
            await self._produce(writer.write)
            await writer.end()

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await writer.write(b": keep-alive\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        try:
            first, _ = await first_of(
                relay(), keep_alive(), disconnected(receive), self._stop.wait()
            )
            if first == 2:
                await self.listener_left()
            if first < 3:
                return
            last = self._closing_frame
        except (CallboardError, RefusalError) as error:
            last = self.error_frame(refusal_of(error))
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITE_SECONDS):
                await writer.end(last)


async def disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
