"""One task for each row of a file. Running it again reprints what is finished and does the rest."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from callboard._client import Client
from callboard._rows import Row
from callboard._task import Task
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import MAX_ID_CHARACTERS, digest, suggestion

T = TypeVar("T")


def row_ids(path: Path, rows: list[Row], prefix: str, key: str | None) -> list[str]:
    """From the key or else the content, never the position, so that rows can be added or sorted."""
    if key is None:
        seen: Counter[str] = Counter()
        contents = [digest(row.value)[:16] for row in rows]
        return [f"{prefix}-{content}-{_count(seen, content)}" for content in contents]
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


def _count(seen: Counter[str], content: str) -> int:
    seen[content] += 1
    return seen[content]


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


async def latest_attempt(
    client: Client, task: Task, *, retry: bool, claim: Callable[[str], Awaitable[None]]
) -> Task:
    """Follows a failed row's forks. With `retry`, forks the last one if it failed too."""
    from callboard._forks import fork_task

    first, attempt = task.id, 0
    while (await task.status()).status == "failed":
        attempt += 1
        await claim(id := f"{first}~retry{attempt}")
        try:
            await client.task(id).status()
        except CallboardError as error:
            if error.code != "unknown_task":
                raise
            return await fork_task(client, task.id, id) if retry else task
        task = client.task(id)
    return task


async def in_order(
    count: int,
    concurrency: int,
    work: Callable[[int], Awaitable[T]],
    emit: Callable[[T], None],
) -> None:
    """A slow row holds back the output of later ones, but not the work on them."""
    indexes, ready, emitted = iter(range(count)), dict[int, T](), 0

    async def worker() -> None:
        nonlocal emitted
        for index in indexes:
            ready[index] = await work(index)
            while emitted in ready:
                emit(ready.pop(emitted))
                emitted += 1

    workers = [asyncio.create_task(worker()) for _ in range(min(concurrency, count))]
    try:
        await asyncio.gather(*workers)
    finally:
        for each in workers:
            each.cancel()
        await asyncio.wait(workers)
