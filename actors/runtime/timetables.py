"""Reads how far a schedule has got. Only the router writes that, and others watch it."""

from callboard.actors.runtime.signed_bus import SignedBus
from callboard.contracts.events.schedule import ScheduleAdvanced, Timetable
from callboard.contracts.messages import ROUTER
from callboard.contracts.routing import journal_subject
from callboard.contracts.schedules import SCHEDULE, SCHEDULE_PREFIX, Timing


async def stored_timetable(signed: SignedBus, name: str) -> Timetable:
    last = await signed.bus.read_last(journal_subject(ROUTER, SCHEDULE_PREFIX + name, SCHEDULE))
    events = (await signed.open_entry(last.data, ROUTER)).events if last else ()
    return next((e.timetable for e in events if isinstance(e, ScheduleAdvanced)), Timetable())


def first_unhandled(table: Timetable, timing: Timing, before: float) -> int | None:
    """Return the first due time before this one that no router has started or skipped.

    A timing has no due times until a router has kept it.
    """
    due = timing.next_after(max(table.through, table.since)) if table.timing == timing else None
    return due if due and due < before else None
