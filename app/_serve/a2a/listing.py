"""ListTasks. A page's token holds the cursor, and the count that was made for the first page."""

import re

from a2a import types as a2a
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.errors import InvalidParamsError
from a2a.utils.task import validate_history_length, validate_page_size

from callboard._serve.a2a.view import INLINE_BYTES, View, state_of
from callboard._tasks.listing import TaskFilter
from callboard._tasks.service import TaskService
from callboard.contracts.base import Json
from callboard.contracts.status import Status, TaskState

MOST_COUNTED = 1000
"""Counting reads each status, so `totalSize` looks no further past the first page than this."""
_TOKEN = re.compile(r"(-?[0-9]{1,18})\.([0-9]{1,9})")
_STORED_AS: dict[int, TaskState] = {
    a2a.TaskState.TASK_STATE_SUBMITTED: "running",
    a2a.TaskState.TASK_STATE_INPUT_REQUIRED: "waiting",
    a2a.TaskState.TASK_STATE_COMPLETED: "completed",
    a2a.TaskState.TASK_STATE_FAILED: "failed",
    a2a.TaskState.TASK_STATE_REJECTED: "failed",
    a2a.TaskState.TASK_STATE_CANCELED: "cancelled",
}


async def list_tasks(tasks: TaskService, view: View, asked: a2a.ListTasksRequest) -> Json:
    size = asked.page_size if asked.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
    validate_page_size(size)
    validate_history_length(asked)
    if not (token := _TOKEN.fullmatch(asked.page_token)) and asked.page_token:
        raise InvalidParamsError("Give the `nextPageToken` of the page before, or no `pageToken`.")
    after = asked.status_timestamp_after.ToMilliseconds() / 1000
    wanted = TaskFilter(
        _STORED_AS.get(asked.status),
        next(iter(view.skills)) if len(view.skills) == 1 else None,
        asked.context_id or None,
        asked.tenant or None,
        max(tasks.now() - after, 0) + 1 if after > 0 else None,
    )

    async def page(limit: int, before: int | None) -> tuple[list[Status], int | None]:
        """A2A's states are finer than the index's, so the page may come out short."""
        found, cursor = await tasks.listing.page(wanted, limit, before)
        recent = (each for each in found if each.flow in view.skills and each.updated_at >= after)
        return [each for each in recent if asked.status in (0, state_of(each))], cursor

    statuses, cursor = await page(size, int(token[1]) if token else None)
    for _ in range(MOST_COUNTED // DEFAULT_LIST_TASKS_PAGE_SIZE):
        if cursor is None or len(statuses) == size:
            break
        more, cursor = await page(size - len(statuses), cursor)
        statuses += more
    total = int(token[2]) if token else len(statuses)
    if not token and cursor is not None:
        total += len((await page(MOST_COUNTED, cursor))[0])
    statuses.sort(key=lambda status: -status.updated_at)
    listed = [
        {"artifacts": []} | await view.task(status, INLINE_BYTES // len(statuses))
        if asked.include_artifacts
        else view.outline(status)
        for status in statuses
    ]
    following = "" if cursor is None else f"{cursor}.{total}"
    return {"tasks": listed, "nextPageToken": following, "pageSize": size, "totalSize": total}
