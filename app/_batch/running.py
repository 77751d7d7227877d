"""Runs one task for each row. A repeated batch reprints finished rows and runs the rest."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from pathlib import Path

from callboard._hosting.runs import Runs
from callboard._tasks.retries import latest_retry
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission
from callboard.actors.input_guard import GUARD_ERRORS
from callboard.actors.rows import Row
from callboard.bus.concurrency import in_order
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.files import Files
from callboard.contracts.status import Result
from callboard.contracts.values import MAX_ID_CHARACTERS, digest, suggestion

_ROW_ERRORS = ("id_conflict", "purged", "too_large", "bad_record", *GUARD_ERRORS)


async def guarded_rows(
    tasks: TaskService, template: Submission, rows: list[Row], at_once: int
) -> tuple[list[Row], dict[int, Failure]]:
    """Return the rows as the team's guard leaves them, and by index, why it left out the others.

    Ids derive from these, since a masked value could be found from an id by guessing.
    """
    passed: list[Row] = []
    refusals: dict[int, Failure] = {}

    async def guard(index: int) -> list[Row]:
        (line, value), files = rows[index], Files()
        try:
            request = template._replace(input=value).request(files, tasks.access.tenant)
            return [Row(line, (await tasks.guarded("", request, files))[0].input)]
        except CallboardError as error:
            if error.code not in _ROW_ERRORS:
                raise
            refusals[index] = Failure(error.code, error.message)
            return []

    await in_order(len(rows), at_once, guard, passed.extend)
    return passed, refusals


def row_ids(path: Path, rows: list[Row], prefix: str, key: str | None) -> list[str]:
    """Derive task ids from each row's key or content, so that rows can be added or reordered."""
    if key is None:
        seen = defaultdict[str, Iterator[int]](lambda: itertools.count(1))
        contents = [digest(row.value)[:16] for row in rows]
        return [f"{prefix}-{content}-{next(seen[content])}" for content in contents]
    lines: dict[str, int] = {}
    for row in rows:
        name = _key_of(row, key, f"{path}:{row.line}")
        if lines.setdefault(name, row.line) != row.line:
            raise CallboardError(
                "bad_batch",
                f"{path}:{row.line}: The {key} {name!r} is also on line {lines[name]}. "
                "Give each row its own, or leave out --key.",
            )
    return [f"{prefix}-{name}" for name in lines]


def _key_of(row: Row, key: str, where: str) -> str:
    columns = row.value if isinstance(row.value, dict) else {}
    if key not in columns:
        raise CallboardError(
            "bad_batch", f"{where}: There is no column {key!r}. {suggestion(key, columns)}"
        )
    name = str(columns[key]).strip() if isinstance(columns[key], str | int | float) else ""
    if not 0 < len(name) <= MAX_ID_CHARACTERS // 2:
        raise CallboardError(
            "bad_batch", f"{where}: The {key} must be text or a number, and not empty or very long."
        )
    return name


async def run_row(
    tasks: TaskService,
    runs: Runs,
    row: Submission,
    on_change: Callable[[Result], None],
    *,
    retry: bool,
    wait: bool,
) -> Result:
    """Submit the row, or find its existing task. With `retry`, a failed row runs again."""
    id = row.full_id(tasks.access.tenant)
    try:
        async with AsyncExitStack() as stack:

            async def claim(id: str) -> None:
                runs.hold(id)
                await stack.enter_async_context(runs.in_session(tasks.connection, id, row.session))

            await claim(id)
            task = await latest_retry(tasks, await tasks.submit(row), claim, again=retry)
            return await (task.result(on_change) if wait else task.status())
    except CallboardError as error:
        if error.code not in _ROW_ERRORS:
            raise
        return Result(id=id, status="failed", error=Failure(error.code, error.message))
