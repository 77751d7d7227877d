"""Wakes a schedule's journal whenever something is due."""

import asyncio
import logging

from callboard.actors.router.own_messages import own_message
from callboard.actors.router.schedule.timetable import LATE_SECONDS, Scheduler
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.runtime.timetables import stored_timetable
from callboard.bus.base import BusError
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.schedule import Timetable
from callboard.contracts.schedules import SCHEDULE, SCHEDULE_PREFIX, Tick, in_utc

LONGEST_SLEEP_SECONDS = 20.0
"""A sleep does not notice a jump of the wall clock, or that the machine was suspended."""
FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 5.0
log = logging.getLogger("callboard.runtime")


class Timer:
    def __init__(self, signed: SignedBus, scheduler: Scheduler, name: str) -> None:
        self._signed, self._scheduler, self._name = signed, scheduler, name
        self._timing = scheduler.schedules[name].timing
        self._ticked_on: Timetable | None = None
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._warning = ""

    async def run(self) -> None:
        while True:
            try:
                seconds = await self._tick_if_due()
            except BusError:
                raise
            except CallboardError as error:  # The journal is damaged, or of a later release.
                self._warn(f"cannot read its journal. {error.message}")
                seconds = LONGEST_SLEEP_SECONDS
            await asyncio.sleep(min(seconds, LONGEST_SLEEP_SECONDS))

    async def _tick_if_due(self) -> float:
        """Return the seconds until the next look."""
        scheduler, table = self._scheduler, await stored_timetable(self._signed, self._name)
        now = self._signed.bus.now()
        scheduler.started = min(scheduler.started, now)  # The clock may have been put back.
        if table.through > now + LATE_SECONDS:
            self._warn(
                f"waits until {in_utc(table.through)}, which some router's clock has already "
                "shown. Check the clocks. To start it afresh, rename it."
            )
        due = scheduler.next_due(table, self._timing)
        if scheduler.adopted(table, self._timing) == table and (due is None or due > now):
            return LONGEST_SLEEP_SECONDS if due is None else due - now
        longer = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
        self._retry_seconds = longer if table == self._ticked_on else FIRST_RETRY_SECONDS
        self._ticked_on, tick = table, Tick(scheduler.started)
        await self._signed.send(own_message(SCHEDULE_PREFIX + self._name, SCHEDULE, tick, now))
        return self._retry_seconds

    def _warn(self, text: str) -> None:
        if text != self._warning:
            self._warning = text
            log.warning("The schedule %s %s", self._name, text)
