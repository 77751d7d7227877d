"""An event loop whose clock jumps to the next timer, so that an hour passes at once.

Days would still be slow, because heartbeats and other chores set a timer every second or so. So the
loop can also skip a stretch in which only chores are due, as if the machine had slept through it.
"""

import asyncio
import heapq
import math
import selectors
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar, TypeVarTuple

from callboard.bus.concurrency import as_chore, is_chore

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
LONGEST_YEARS = 30


class _Selector(selectors.SelectSelector):
    def __init__(self, advance: Callable[[float], None]) -> None:
        super().__init__()
        self._advance = advance

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            return super().select(None)
        self._advance(timeout)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Only for code that does no real I/O."""

    virtual = True

    def __init__(self, start_seconds: float = 0) -> None:
        self._now = self._busy_at = start_seconds
        self._work: list[asyncio.TimerHandle] = []
        """A heap of the timers that are not chores'."""
        self._margin, self._shortest_skip = math.inf, 0.0
        self.skipped_seconds = 0.0
        super().__init__(_Selector(self._advance))

    def time(self) -> float:
        return self._now

    def run_in_executor(
        self, executor: object, func: Callable[[*Arguments], T], *args: *Arguments
    ) -> asyncio.Future[T]:
        """Run it here, since the clock would race ahead of a thread."""
        future: asyncio.Future[T] = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def skip_idle_time(self, margin_seconds: float, shortest_seconds: float = 0) -> None:
        """From now on, run chores only within the margin before and after any other timer."""
        self._margin, self._shortest_skip = margin_seconds, shortest_seconds

    def call_at(
        self,
        when: float,
        callback: Callable[[*Arguments], object],
        *args: *Arguments,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        timer = super().call_at(when, callback, *args, context=context)
        if not is_chore.get():
            heapq.heappush(self._work, timer)
            self._busy_at = self._now
        return timer

    def _advance(self, seconds: float) -> None:
        work = self._work
        while work and (work[0].when() < self._now or work[0].cancelled()):
            if heapq.heappop(work).when() < self._now:
                self._busy_at = self._now
        if seconds and work and self._now - self._busy_at > self._margin:
            idle = work[0].when() - self._margin - self._now
            if idle > max(seconds, self._shortest_skip):
                self.skipped_seconds += idle
                seconds = idle
        # The clock always advances, so that consecutive events never have the same time.
        self._now += max(seconds, 1e-6)


async def within_limit(work: Coroutine[Any, Any, T], seconds: float) -> T:
    """Await the work. It may take that long, besides the idle time that is skipped."""
    loop = asyncio.get_running_loop()
    assert isinstance(loop, VirtualLoop)
    end = loop.time() - loop.skipped_seconds + seconds
    timer: asyncio.Handle

    def check() -> None:
        nonlocal timer
        if (left := end + loop.skipped_seconds - loop.time()) > 0:
            with as_chore():
                timer = loop.call_later(left, check)
        elif not limit.expired():
            limit.reschedule(loop.time())

    try:
        async with asyncio.timeout(LONGEST_YEARS * 365 * 86400) as limit:
            timer = loop.call_soon(check)
            try:
                return await work
            finally:
                timer.cancel()
    except TimeoutError as error:
        if not limit.expired():
            raise
        raise TimeoutError(
            f"It had not ended after {seconds / 3600:g} hours of work in virtual time, or "
            f"{LONGEST_YEARS} years of waiting."
        ) from error


def run_in_virtual_time(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)
