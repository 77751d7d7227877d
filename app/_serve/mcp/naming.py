"""Which task a call belongs to. It follows from the call alone, so every replica agrees.

With an idempotency key, the id is a digest of the key. Without one, a call that is sent again
cannot be told from one that is meant again. So identical calls have numbered ids, and a call joins
the latest task unless a new one cannot repeat an action by accident.
"""

from collections.abc import Callable

from callboard._tasks.service import TaskService
from callboard.contracts.base import Json
from callboard.contracts.status import ENDED, Result, Status
from callboard.contracts.values import digest, sha256

PREFIX = "mcp-"
REPEAT_SECONDS = 600
"""How long after a task that took an action has ended an identical call still joins it."""


def has_acted(result: Result) -> bool:
    return any(each.outcome not in ("requested", "rejected", "skipped") for each in result.actions)


def keyed_id(tasks: TaskService, tool: str, key: Json) -> str:
    return PREFIX + digest(tasks.access.identity, tool, key)[:24]


async def unkeyed_id(
    tasks: TaskService, tool: str, arguments: Json, unguessable: Callable[[bytes], bytes]
) -> str:
    call = digest(tasks.access.identity, tool, arguments).encode()
    stem = PREFIX + sha256(unguessable(call))[:24]
    # Double the number until it is free, and then bisect. `taken` is in use and `free` is not.
    latest: Status | None = None
    taken, free = 0, None
    while free != taken + 1:
        number = max(1, 2 * taken) if free is None else (taken + free) // 2
        if status := await tasks.task(f"{stem}-{number}").lookup(search=False):
            taken, latest = number, status
        else:
            free = number
    is_own = latest is not None and latest.submitter == tasks.access.identity
    return f"{stem}-{taken if latest and is_own and _is_joined(latest, tasks.now()) else free}"


def _is_joined(status: Status, now: float) -> bool:
    is_recent = now - status.updated_at < REPEAT_SECONDS
    may_have_acted = status.purged or has_acted(status.result)
    return status.result.status not in ENDED or (is_recent and may_have_acted)
