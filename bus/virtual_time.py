"""An event loop whose clock jumps to the next timer, so that an hour passes at once."""

import asyncio
import selectors
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            return super().select(None)
        # The clock always advances, so that consecutive events never have the same time.
        self.now += max(timeout, 1e-6)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Only for code that does no real I/O."""

    virtual = True

    def __init__(self, start_seconds: float = 0) -> None:
        self._clock = _Selector()
        self._clock.now = start_seconds
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now

    def skip(self, seconds: float) -> None:
        """Move the clock on at once, as when a machine sleeps. Timers that fall due fire late."""
        self._clock.now += seconds


def run_in_virtual_time(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)
