"""Receives an actor's messages within its concurrency limit, and rejects the invalid ones."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeAlias

from callboard.actors.runtime.callers import Caller
from callboard.actors.runtime.late_writes import is_late_copy
from callboard.actors.runtime.presence import Presence
from callboard.actors.runtime.priority import LOW_WORK_SECONDS, Rotation
from callboard.actors.runtime.signed_bus import Address, BadMessageError, SignedBus
from callboard.bus.base import Delivery
from callboard.contracts.errors import Failure
from callboard.contracts.messages import SYSTEM_ACTORS, AgentMessage, Assign
from callboard.contracts.routing import LANES, lane_of
from callboard.contracts.versions import TooNewError

CONTROL_BATCH = 64
MOST_CONTROL = 256
"""How many control messages a system actor handles at once. Timers can ring in any number."""
TOO_NEW_RETRY_SECONDS = 5.0
FULL_RETRY_SECONDS = 0.1
LONGEST_FULL_RETRY_SECONDS = 5.0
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
    """Each message takes a slot, except a control message. `priority.py` gives their order."""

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
        self._waiting = Rotation[Delivery]({lane: deque() for lane in LANES})
        """The lanes are pulled for the same free slots, so one may bring more than fits."""
        self._mixed_until = 0.0
        """Until then, work of several priorities may be competing for the slots."""
        self._has_room = asyncio.Event()
        self._control_room = asyncio.Semaphore(MOST_CONTROL)
        self._open = True

    async def pull(self, lane: str) -> None:
        bus, actor = self._signed.bus, self._handler.name
        while lane == "control":
            for delivery in await bus.receive(actor, lane, CONTROL_BATCH):
                if actor in SYSTEM_ACTORS:
                    await self._control_room.acquire()
                    self._spawn(self._deliver_in_control_room(delivery))
                else:
                    self._spawn(self._deliver(delivery, has_slot=False))
        while True:
            while (room := self._room_for(lane)) <= 0:
                self._has_room.clear()
                await self._has_room.wait()
            self._waiting.queues[lane] += await bus.receive(actor, lane, room)
            self._fill_slots()

    def _room_for(self, lane: str) -> int:
        """While priorities compete, keep one of each lane at hand, to have the choice."""
        if self.busy < self._slots:
            return self._slots - self.busy
        return int(self._is_mixed() and not self._waiting.queues[lane])

    def _is_mixed(self) -> bool:
        return self._signed.bus.monotonic() < self._mixed_until

    def load(self) -> int:
        return self.busy

    def close(self) -> None:
        """Start no more messages. The bus returns the waiting ones to the inbox when it closes."""
        self._open = False

    def _fill_slots(self) -> None:
        while self._open and self.busy < self._slots and self._waiting:
            self.busy += 1
            self._spawn(self._deliver_in_slot(self._waiting.pop()))
        if self.busy < self._slots or self._is_mixed():
            self._has_room.set()

    async def _deliver_in_slot(self, delivery: Delivery) -> None:
        await self._deliver(delivery, has_slot=True)
        self.busy -= 1
        self._fill_slots()

    async def _deliver_in_control_room(self, delivery: Delivery) -> None:
        await self._deliver(delivery, has_slot=False)
        self._control_room.release()

    async def _queue_for_slot(self, delivery: Delivery) -> None:
        """Hold urgent work that came on the control lane, which must stay free for cancels."""
        self._mixed_until = self._signed.bus.monotonic() + LOW_WORK_SECONDS
        if len(waiting := self._waiting.queues["control"]) < self._slots:
            waiting.append(delivery)
            self._fill_slots()
        else:
            seconds = min(FULL_RETRY_SECONDS * delivery.count, LONGEST_FULL_RETRY_SECONDS)
            jitter = 0.5 + delivery.sequence * 0.618 % 1  # Or they would all come back at once.
            await self._signed.bus.postpone(delivery, seconds * jitter)

    async def _deliver(self, delivery: Delivery, *, has_slot: bool) -> None:
        try:
            message = await self._signed.open_message(delivery.data, self._handler.name)
        except TooNewError as error:
            self._presence.note_too_new(self._handler.name, None, error)
            await self._signed.bus.postpone(delivery, TOO_NEW_RETRY_SECONDS)
        except BadMessageError as error:
            if error.code == "bad_blob" and await is_late_copy(self._signed, delivery.data):
                # Its blobs were erased, and a dead letter would keep the rest of its text.
                await self._signed.bus.ack(delivery)
                return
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
            if isinstance(message.body, Assign) and message.body.priority == "low":
                self._presence.note_low_work(self._handler.name)
                self._mixed_until = self._signed.bus.monotonic() + LOW_WORK_SECONDS
            if not (
                has_slot or self._handler.name in SYSTEM_ACTORS or lane_of(message) == "control"
            ):
                await self._queue_for_slot(delivery)
            elif isinstance(verdict := await self._admission(delivery, message), Caller):
                await self._handler.handle(delivery, message, verdict)
            else:
                await self._signed.bus.postpone(delivery, verdict)
