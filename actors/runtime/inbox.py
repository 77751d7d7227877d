"""Receives an actor's messages within its concurrency limit, and rejects the invalid ones."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeAlias

from callboard.actors.runtime.callers import Caller
from callboard.actors.runtime.presence import Presence
from callboard.actors.runtime.signed_bus import Address, BadMessageError, SignedBus
from callboard.bus.base import Delivery
from callboard.contracts.errors import Failure
from callboard.contracts.messages import AgentMessage
from callboard.contracts.versions import TooNewError

CONTROL_BATCH = 64
TOO_NEW_RETRY_SECONDS = 5.0
log = logging.getLogger("callboard.runtime")


Admission: TypeAlias = Callable[[Delivery, AgentMessage], Awaitable[Caller | float]]
"""Returns the caller for whom to handle a message, or else the seconds to postpone it by."""


class Handler(Protocol):
    name: str

    def handle(
        self, delivery: Delivery, message: AgentMessage, caller: Caller
    ) -> Awaitable[None]: ...

    async def handle_broken(
        self, delivery: Delivery, address: Address, failure: Failure
    ) -> None: ...


class Inbox:
    """Each message takes a slot, except on the `control` lane. `resume` goes before `work`."""

    def __init__(
        self,
        handler: Handler,
        admission: Admission,
        slots: int,
        signed: SignedBus,
        presence: Presence,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._handler, self._admission = handler, admission
        self._slots = slots
        self._signed, self._presence = signed, presence
        self._spawn = spawn
        self.busy = 0
        self._waiting: dict[str, deque[Delivery]] = {"resume": deque(), "work": deque()}
        """Both lanes are pulled for the same free slots, so one may bring more than fits."""
        self._has_room = asyncio.Event()
        self._open = True

    async def pull(self, lane: str) -> None:
        bus, actor = self._signed.bus, self._handler.name
        while lane == "control":
            for delivery in await bus.receive(actor, lane, CONTROL_BATCH):
                self._spawn(self._deliver(delivery))
        while True:
            while (room := self._slots - self.busy) <= 0:
                self._has_room.clear()
                await self._has_room.wait()
            self._waiting[lane] += await bus.receive(actor, lane, room)
            self._fill_slots()

    def load(self) -> int:
        return self.busy

    def close(self) -> None:
        """Start no more messages. The bus returns the waiting ones to the inbox when it closes."""
        self._open = False

    def _fill_slots(self) -> None:
        for waiting in self._waiting.values():
            while self._open and waiting and self.busy < self._slots:
                self.busy += 1
                self._spawn(self._deliver_in_slot(waiting.popleft()))
        if self.busy < self._slots:
            self._has_room.set()

    async def _deliver_in_slot(self, delivery: Delivery) -> None:
        await self._deliver(delivery)
        self.busy -= 1
        self._fill_slots()

    async def _deliver(self, delivery: Delivery) -> None:
        try:
            message = await self._signed.open_message(delivery.data, self._handler.name)
        except TooNewError as error:
            self._presence.note_too_new(self._handler.name, None, error)
            await self._signed.bus.postpone(delivery, TOO_NEW_RETRY_SECONDS)
        except BadMessageError as error:
            log.warning("Dead letter for %s (%s): %s", delivery.actor, error.code, error)
            await self._signed.dead_letter(delivery, error.code, error.message)
            if error.address:
                why = f"A message from {error.address.sender} was unreadable: {error}"
                await self._handler.handle_broken(
                    delivery, error.address, Failure("bad_message", why)
                )
            else:
                await self._signed.bus.ack(delivery)
        else:
            if isinstance(verdict := await self._admission(delivery, message), Caller):
                await self._handler.handle(delivery, message, verdict)
            else:
                await self._signed.bus.postpone(delivery, verdict)
