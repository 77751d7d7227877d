"""One lane of an inbox: a durable consumer, pulled in batches."""

import asyncio
import random
import time
from contextlib import suppress
from math import inf

from nats.aio.msg import Msg

from callboard.bus.base import Delivery
from callboard.bus.concurrency import wait_until_set
from callboard.bus.nats.layout import Layout
from callboard.bus.nats.link import Link
from callboard.bus.nats.replies import Reply, error_code, refusal

LEASE_SECONDS = 6.0
PULL_SECONDS = 2.0


class Lane:
    def __init__(self, link: Link, layout: Layout, actor: str, lane: str, held: set[Delivery]):
        self._link = link
        self._actor = actor
        self._lane = lane
        self._held = held
        self._filter = layout.subject(f"inbox.{actor}.{lane}.*")
        self._stream = layout.stream(f"inbox.{actor}")
        self._consumer = f"{self._stream['name']}.{lane}"
        self._replies = ""
        self._arrived: list[Delivery] = []
        self._replied = asyncio.Event()
        self._outstanding = 0
        """How many more messages the open pull may bring."""
        self._expires = 0.0
        self._healthy = False
        self._limits: Reply = {}
        """The consumer's settings, to which a managed server adds its own limits on a pull."""

    async def receive(self, limit: int) -> list[Delivery]:
        while not self._arrived:
            if self._outstanding <= 0:
                await self._pull(limit)
            self._replied.clear()
            if self._arrived or self._outstanding <= 0:
                continue
            if not await wait_until_set(self._replied, self._expires - time.monotonic()):
                # A consumer or server that has gone away sends no reply at all.
                self._outstanding = 0
                self._doubt()
        taken, self._arrived = self._arrived[:limit], self._arrived[limit:]
        return taken

    async def info(self) -> Reply:
        info = await self._link.api(f"CONSUMER.INFO.{self._consumer}", {}, self._stream)
        for _ in range(20):
            if not error_code(info):
                return info
            config = {
                "durable_name": self._lane,
                "filter_subject": self._filter,
                "ack_policy": "explicit",
                "ack_wait": int(LEASE_SECONDS * 10**9),
                "max_ack_pending": -1,
                "max_waiting": 4096,
            }
            request = {"stream_name": self._stream["name"], "config": config}
            info = await self._link.api(f"CONSUMER.CREATE.{self._consumer}", request, self._stream)
            await asyncio.sleep(0.1 if error_code(info) else 0)
        raise refusal(info)

    async def stop(self) -> None:
        """Withdraw the open pull, so that nothing more is leased to this process."""
        if self._replies:
            with suppress(Exception):
                await self._subscription.unsubscribe()

    async def _pull(self, limit: int) -> None:
        subject = f"{self._link.api_prefix}.CONSUMER.MSG.NEXT.{self._consumer}"
        if not self._healthy or self._stream["name"] not in self._link.catalog.checked:
            self._link.check_allowed(subject)
            self._limits, self._healthy = (await self.info())["config"], True
        if not self._replies:
            self._replies = self._link.client.new_inbox()
            self._subscription = await self._link.client.subscribe(self._replies, cb=self._on_reply)
        limit = min(limit, self._limits.get("max_batch") or limit)
        # NATS serves the oldest open pull. If all lasted equally long, a replica that must postpone
        # a message, being too old to read it, could be first in line each time that it came back.
        seconds = PULL_SECONDS * random.uniform(0.6, 1.4)
        nanoseconds = min(seconds * 10**9, self._limits.get("max_expires") or inf)
        self._outstanding, self._expires = limit, time.monotonic() + seconds + 0.5
        request = b'{"batch":%d,"expires":%d}' % (limit, nanoseconds)
        await self._link.publish(subject, request, self._replies)

    def _doubt(self) -> None:
        """Whatever removed the consumer may have removed or restored any of the streams."""
        self._healthy = False
        self._link.catalog.checked.clear()

    async def _on_reply(self, message: Msg) -> None:
        if message.reply:
            tokens = message.reply.split(".")
            count, sequence = tokens[4:6] if len(tokens) == 9 else tokens[6:8]
            delivery = Delivery(
                self._actor, self._lane, int(sequence), int(count), message.data, message.reply
            )
            self._link.catalog.saw(self._stream["name"], delivery.sequence)
            self._held.add(delivery)
            self._arrived.append(delivery)
            self._outstanding -= 1
        else:
            # 408 means that the pull expired. Any other status may mean that the consumer is gone.
            if (message.headers or {}).get("Status") != "408":
                self._doubt()
                await asyncio.sleep(0.1)
            self._outstanding = 0
        self._replied.set()
