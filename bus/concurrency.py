"""Structured concurrency: each task belongs to a block or a Supervisor, which outlives it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")
CANCEL_AGAIN_SECONDS = 0.1
is_chore = ContextVar("is_chore", default=False)


@contextmanager
def as_chore() -> Iterator[None]:
    """Mark the timers and tasks that start in the block as periodic, and harmless if late.

    Virtual time skips over those. Any other timer that repeats makes days slow to simulate.
    """
    token = is_chore.set(True)
    try:
        yield
    finally:
        is_chore.reset(token)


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


async def all_of(*work: Coroutine[Any, Any, T]) -> list[T]:
    """Like `asyncio.gather`, except that a failure cancels the others and waits for them."""
    tasks = list(map(asyncio.create_task, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


async def wait_until_set(event: asyncio.Event, seconds: float | None) -> bool:
    """Wait for the event, and return False if the time runs out first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await event.wait()
    return False


class Supervisor:
    """Owns tasks that last as long as an object does, such as a bus or a host.

    Unlike a TaskGroup, it never cancels the task that created it. A task's exception goes to
    `on_failure`, or without one to asyncio's own log.
    """

    def __init__(self, on_failure: Callable[[BaseException], None] | None = None) -> None:
        self._on_failure = on_failure
        self._context = copy_context()
        """For the callbacks, each of which would otherwise copy the current context."""
        self._tasks: dict[asyncio.Task[Any], None] = {}
        """Ordered, so that a simulation's seed always cancels them in the same order."""

    def spawn(
        self, work: Coroutine[Any, Any, T], context: Context | None = None
    ) -> asyncio.Task[T]:
        task = asyncio.create_task(work, context=context)
        self._tasks[task] = None
        task.add_done_callback(self._forget, context=self._context)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def stop(self) -> None:
        """Cancel every task, including any that is spawned meanwhile, and wait for them to end."""
        await cancel_and_wait(self._tasks)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if self._on_failure and not task.cancelled() and (error := task.exception()):
            self._on_failure(error)


async def cancel_and_wait(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel repeatedly, because a task may catch its first cancellation."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=CANCEL_AGAIN_SECONDS)


async def in_order(
    count: int,
    concurrency: int,
    work: Callable[[int], Awaitable[T]],
    emit: Callable[[T], None],
) -> None:
    """Run `work` on each index concurrently, and emit the results in order.

    A slow item delays later output, but not later work.
    """
    indexes, ready, emitted = iter(range(count)), dict[int, T](), 0

    async def worker() -> None:
        nonlocal emitted
        for index in indexes:
            ready[index] = await work(index)
            while emitted in ready:
                emit(ready.pop(emitted))
                emitted += 1

    async with task_group() as group:
        for _ in range(min(concurrency, count)):
            group.create_task(worker())
