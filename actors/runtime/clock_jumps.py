"""Notices jumps of the wall clock, so that a wait that is stored as dates can leave them out."""

from collections import deque

from callboard.bus.base import Bus

JUMP_SECONDS = 5.0
"""Longer than the time between heartbeats, which is how late a jump may be noticed."""
JUMPS_KEPT = 16


class ClockJumps:
    def __init__(self, clocks: Bus) -> None:
        self._clocks = clocks
        self._offset = clocks.now() - clocks.monotonic()
        self._forwards: deque[tuple[float, float]] = deque(maxlen=JUMPS_KEPT)
        """For each, what the clock would have shown when it was noticed, and its size."""

    def notice(self) -> None:
        now, before = self._clocks.now(), self._offset
        self._offset = now - self._clocks.monotonic()
        if (seconds := self._offset - before) > JUMP_SECONDS:
            self._forwards.append((now - seconds, seconds))

    def seconds_since(self, time: float) -> float:
        """Return how far the clock is known to have jumped since it showed `time`."""
        self.notice()
        elapsed = self._clocks.now() - time
        if elapsed < -JUMP_SECONDS:
            return elapsed
        return min(sum(seconds for at, seconds in self._forwards if time <= at), max(elapsed, 0))
