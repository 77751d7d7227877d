"""Structured concurrency: each task belongs to a block, and has ended when that block is left."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first error as it is, since callers catch errors by type."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
        return
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    raise first


@asynccontextmanager
async def background(*work: Coroutine[Any, Any, Any]) -> AsyncIterator[list[asyncio.Task[Any]]]:
    """Run the work beside the block, and cancel it afterwards. If it fails, so does the block."""
    async with task_group() as group:
        tasks = [group.create_task(each) for each in work]
        try:
            yield tasks
        finally:
            for task in tasks:
                task.cancel()


async def first_of(*work: Coroutine[Any, Any, Any]) -> tuple[int, Any]:
    """Return the index and result of the first to finish, and cancel the others."""
    async with background(*work) as tasks:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    index = min(map(tasks.index, done))
    return index, tasks[index].result()
