"""Lists the team's schedules, with their next and last runs."""

import msgspec

from callboard._tasks.service import TaskService
from callboard.actors.runtime.timetables import first_unhandled, stored_timetable
from callboard.contracts.schedules import Missed, scheduled_id
from callboard.contracts.status import TaskState


class LastRun(msgspec.Struct):
    id: str
    due_at: float
    status: TaskState | None
    """None if the task is not open yet, or `retention` has left nothing of it."""


class Skipped(msgspec.Struct):
    """The first and last of a stretch of due times that started no task."""

    first_at: float
    last_at: float


class Schedule(msgspec.Struct):
    name: str
    cron: str
    timezone: str
    flow: str
    missed: Missed
    next_at: float | None
    last: LastRun | None
    skipped: Skipped | None
    overdue_since: float | None
    """The first due time that has passed, and that no router has dealt with."""


async def schedules_of(tasks: TaskService) -> list[Schedule]:
    tasks.access.require_if_remote("monitor")
    return [await _schedule(tasks, name) for name in tasks.deployment.definition.spec.schedules]


async def _schedule(tasks: TaskService, name: str) -> Schedule:
    signed, spec = tasks.connection.signed, tasks.deployment.definition.spec.schedules[name]
    table, now, last = await stored_timetable(signed, name), tasks.now(), None
    if table.last_run is not None:
        status = await signed.status(id := scheduled_id(name, table.last_run))
        last = LastRun(id, table.last_run, status.result.status if status else None)
    return Schedule(
        name,
        spec.cron,
        spec.timezone,
        spec.flow,
        spec.missed,
        next_at=spec.timing.next_after(max(table.through, now)),
        last=last,
        skipped=Skipped(*table.skipped) if table.skipped else None,
        overdue_since=first_unhandled(table, spec.timing, now - 1),
    )
