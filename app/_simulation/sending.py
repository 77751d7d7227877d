"""Signals that a simulation sends to its task, each at its own virtual time."""

import asyncio
import bisect
from collections.abc import Callable
from typing import NamedTuple

from callboard._tasks.handle import TaskHandle
from callboard.bus.concurrency import wait_until_set


class PlannedSignal(NamedTuple):
    name: str
    value: object
    key: str | None
    after_seconds: float


class SignalSender:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self.sent = 0
        self._due: list[tuple[float, PlannedSignal]] = []
        self._added = asyncio.Event()

    @property
    def next_at(self) -> float | None:
        """When the next is due. One that is being sent still counts."""
        return self._due[0][0] if self._due else None

    def add(self, signal: PlannedSignal) -> None:
        """Its delay counts from now."""
        bisect.insort(
            self._due, (self._now() + signal.after_seconds, signal), key=lambda due: due[0]
        )
        self._added.set()

    async def keep_sending(self, task: TaskHandle) -> None:
        while True:
            self._added.clear()
            if (due := self.next_at) is None or due > self._now():
                await wait_until_set(self._added, due and due - self._now())
            else:
                signal = self._due[0][1]
                await task.signal(signal.name, signal.value, signal.key)
                del self._due[0]
                self.sent += 1
