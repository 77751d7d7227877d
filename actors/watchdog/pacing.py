"""When the watchdog looks at an alarm again, and how fast it lets many ring."""

import asyncio
from contextlib import suppress

from callboard.bus.base import Bus, BusError
from callboard.contracts.messages import ROUTER

FIRST_LOOK_SECONDS = 3600.0
LOOK_GROWTH = 8
LONGEST_POSTPONEMENT_SECONDS = 365 * 86_400.0
"""NATS delivers at once a message whose delay overflows its clock, as centuries do."""
BURST = 256
LONGEST_PAUSE_SECONDS = 5.0
POLL_SECONDS = 0.05


def postponement(set_at: float, due: float, now: float) -> float:
    """Return the seconds until an alarm is next looked at.

    An alarm cannot be withdrawn when its task ends. So a long one comes back a few times on the
    way, ever more seldom, and is dropped if the task has ended.
    """
    next_look = max(FIRST_LOOK_SECONDS, LOOK_GROWTH * (now - set_at))
    return min(due - now, next_look, LONGEST_POSTPONEMENT_SECONDS)


class Pacer:
    """Keeps a flood of due alarms out of the router's control lane, where cancels also queue."""

    def __init__(self, bus: Bus) -> None:
        self._bus, self._rung, self._turn = bus, 0, asyncio.Lock()

    async def wait_for_room(self) -> None:
        """After each burst, let the router catch up. One that is down only slows the alarms."""
        if self._bus.focus:
            return  # The router of a `run` may leave other tasks' messages where they are.
        async with self._turn:
            self._rung += 1
            if self._rung % BURST:
                return
            with suppress(TimeoutError, BusError):
                async with asyncio.timeout(LONGEST_PAUSE_SECONDS):
                    while (await self._bus.depth(ROUTER, "control")).ready > BURST:
                        await asyncio.sleep(POLL_SECONDS)
