"""Moves one run's wall clock on, so that a case with real models need not sleep for days."""

import asyncio
import heapq

from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.concurrency import wait_until_set
from callboard.contracts.entries import Entry, span_id
from callboard.contracts.events.task import AlarmSet
from callboard.contracts.messages import ROUTER, TASK, WATCHDOG, AgentMessage, Overdue
from callboard.contracts.values import digest


class CaseClock:
    """The store holds the watchdog's alarms by real time. So once time is skipped, this rings them.

    The router ignores an alarm that has already rung.
    """

    def __init__(self) -> None:
        self._alarms: list[tuple[float, str, str]] = []
        self._changed = asyncio.Event()

    def observe(self, entry: Entry, trace_id: str) -> None:
        for event in entry.events:
            if isinstance(event, AlarmSet) and entry.instance == TASK:
                heapq.heappush(self._alarms, (event.due, entry.task, trace_id))
                self._changed.set()

    def skip_to(self, signed: SignedBus, time: float) -> None:
        signed.bus.skipped_seconds += max(time - signed.bus.now(), 0)
        self._changed.set()

    async def keep_ringing(self, signed: SignedBus) -> None:
        bus, alarms = signed.bus, self._alarms
        while True:
            self._changed.clear()
            left = alarms[0][0] - bus.now() if alarms and bus.skipped_seconds else None
            if left is None or left > 0:
                await wait_until_set(self._changed, left)
                continue
            due, task, trace_id = heapq.heappop(alarms)
            ring = AgentMessage(
                id=f"{WATCHDOG}/{digest(task, due)}",
                task=task,
                step=TASK,
                sender=WATCHDOG,
                receiver=ROUTER,
                body=Overdue(due, ()),
                trace_id=trace_id,
                span_id=span_id(task, TASK),
                time=bus.now(),
            )
            await signed.send(ring)
