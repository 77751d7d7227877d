"""Request and reply. A step makes seven requests, and nats-py's own way of making one, with a
random token and `wait_for`, cost as much CPU as signing."""

import asyncio
from itertools import count

from nats.aio.client import Client
from nats.aio.msg import Msg


class Requests:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._serials = count()
        self._waiting: dict[str, asyncio.Future[bytes]] = {}

    async def open(self) -> None:
        self._inbox = self._client.new_inbox()
        await self._client.subscribe(f"{self._inbox}.*", cb=self._hear)

    async def send(
        self, subject: str, data: bytes, headers: dict[str, str] | None, timeout_seconds: float
    ) -> bytes:
        """The reply, which is empty if none came in time or nobody was listening."""
        loop, inbox = asyncio.get_running_loop(), f"{self._inbox}.{next(self._serials)}"
        reply: asyncio.Future[bytes] = loop.create_future()
        self._waiting[inbox] = reply
        timer = loop.call_later(timeout_seconds, self._answer, inbox, b"")
        try:
            await self._client.publish(subject, data, inbox, headers)
            return await reply
        finally:
            timer.cancel()
            del self._waiting[inbox]

    async def _hear(self, message: Msg) -> None:
        self._answer(message.subject, message.data)

    def _answer(self, inbox: str, data: bytes) -> None:
        reply = self._waiting.get(inbox)
        if reply and not reply.done():
            reply.set_result(data)
