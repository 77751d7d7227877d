"""The team file's `limits`: rate, body size and queue depth."""

from math import ceil

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from callboard._gateway.errors import RefusalError

QUEUE_RETRY_SECONDS = 5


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


def queue_full(limit: int) -> RefusalError:
    return RefusalError(
        429,
        "queue_full",
        f"The team's queues are at their limit of {limit} (limits.queue_depth), so the task was "
        "not accepted. Try again shortly.",
        {"Retry-After": str(QUEUE_RETRY_SECONDS)},
    )


class BodyLimit:
    """Refuses by the declared length before reading, and by the real one while reading."""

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
            f"The body is over {self._limit:,} bytes (limits.body_bytes). "
            "Keep the data in a file or database and pass its name.",
        )
