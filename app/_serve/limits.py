"""The team file's `limits`: rate, body size and queue depth."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from math import ceil, inf

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from callboard._serve.errors import RefusalError

QUEUE_RETRY_SECONDS = 5
MEASURE_SECONDS = 1.0


class RateLimit:
    """A token bucket for each identity, which holds one minute's requests."""

    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._buckets: dict[str, tuple[float, float]] = {}

    def spend(self, identity: str, now: float) -> None:
        full, per_second = self._per_minute, self._per_minute / 60
        left, since = self._buckets.get(identity, (full, now))
        left = min(full, left + (now - since) * per_second)
        if left < 1:
            seconds = ceil((1 - left) / per_second)
            raise RefusalError(
                429,
                "rate_limited",
                f"{identity!r} may make {full} requests a minute (limits.requests_per_minute). "
                f"Try again in {seconds} s.",
                {"Retry-After": str(seconds)},
            )
        self._buckets[identity] = (left - 1, now)


class QueueLimit:
    """Limits the work that no actor has taken. Under the limit, a recent count is reused."""

    def __init__(self, depth: Callable[[], Awaitable[int]], limit: int) -> None:
        self._depth, self.limit = depth, limit
        self._measured, self._measured_at = 0, -inf
        self._entered = self._left = self._left_when_measured = 0
        self._measuring = asyncio.Lock()

    @asynccontextmanager
    async def reserve(self) -> AsyncIterator[bool]:
        """Yield whether there is room, and hold the slot so that a burst cannot share it."""
        asked_at = time.monotonic()
        async with self._measuring:
            oldest = asked_at if self._is_full else asked_at - MEASURE_SECONDS
            if self._measured_at < oldest:
                await self._measure()
            has_room = not self._is_full
        self._entered += has_room
        try:
            yield has_room
        finally:
            self._left += has_room

    @property
    def _is_full(self) -> bool:
        return self._measured + self._entered - self._left_when_measured >= self.limit

    async def _measure(self) -> None:
        now, left = time.monotonic(), self._left
        self._measured = await self._depth()
        self._measured_at, self._left_when_measured = now, left


def queue_full(limit: int) -> RefusalError:
    return RefusalError(
        429,
        "queue_full",
        f"The team's queues are at their limit of {limit} (limits.queue_depth), so the task was "
        "not accepted. Try again shortly.",
        {"Retry-After": str(QUEUE_RETRY_SECONDS)},
    )


class BodyLimit:
    """Refuses a large body: by Content-Length before reading, and by size while reading."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app, self._limit = app, limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if int(Headers(scope=scope).get("content-length", 0)) > self._limit:
            return await self._too_large().response()(scope, receive, send)
        read = 0

        async def counting() -> Message:
            nonlocal read
            message = await receive()
            read += len(message.get("body", b""))
            if read > self._limit:
                raise self._too_large()
            return message

        return await self._app(scope, counting, send)

    def _too_large(self) -> RefusalError:
        return RefusalError(
            413,
            "too_large",
            f"The body is over {self._limit:,} bytes. Raise `limits.body_bytes` in the team "
            "file, or send less. A file takes a third more than its size, as base64.",
        )
