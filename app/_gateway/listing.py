"""Pages of tasks: those that no router has opened yet, then the most recently changed first.

A positive cursor is a position among the statuses. A negative one counts unopened tasks to skip.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from callboard._desk import Desk
from callboard._listing import PAGE, examine
from callboard._task import implied_status
from callboard.contracts.messages import Submit
from callboard.contracts.status import Status, TaskState, labels_of
from callboard.contracts.values import key_of

MOST_UNOPENED = 1000
MOST_EXAMINED = 2000
"""A filter that matches little gives a short page and a cursor, and not a long wait."""


async def page_of(
    desk: Desk,
    state: TaskState | None,
    wanted: Callable[[Status], bool],
    limit: int,
    before: int | None,
) -> tuple[list[Status], int | None]:
    found: dict[str, Status] = {}
    cursor, examined = before, 0
    async with aclosing(_tasks(desk, state, before, min(limit + 1, PAGE))) as tasks:
        async for position, status in tasks:
            if (status and len(found) == limit) or examined == MOST_EXAMINED:
                return list(found.values()), cursor
            if status and wanted(status):
                found[status.task] = status
            cursor, examined = position, examined + 1
    return list(found.values()), None


async def _tasks(
    desk: Desk, state: TaskState | None, before: int | None, first_page: int
) -> AsyncGenerator[tuple[int, Status | None]]:
    if before is None or before < 0:
        queued = await desk.queued(MOST_UNOPENED) if state in (None, "running") else []
        submissions = [each for each in reversed(queued) if isinstance(each.body, Submit)]
        for count, submission in list(enumerate(submissions, 1))[-(before or 0) :]:
            if not await desk.bus.get_status(key_of(submission.task)):
                yield -count, implied_status(submission)
        before = None
    async for each in examine(desk.post, labels_of(state), MOST_EXAMINED + 1, before, first_page):
        yield each
