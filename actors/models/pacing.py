"""Finds the rate of calls that a server allows, from the calls that it refuses with a 429.

Until the first refusal there is no limit. A refusal pauses every caller, and then calls resume,
evenly spaced, at the rate that recently got through. That rate rises slowly at first, since the
limit is near, and then ever faster, since the limit may have gone.

A lone refusal of a paced call only means that the rate has crept past the limit, so the pause is
short. Otherwise it lasts as long as the server asks, or grows while the server goes on refusing.
"""

from collections import deque
from contextlib import suppress
from math import inf

SHORTEST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 15.0
PAUSE_SHARE = 0.3
"""With no Retry-After, a pause is this share of the time that the server has been refusing."""
REMEMBERED_CALLS = 2000
DOUBLING_SECONDS = 10.0
DOUBLING_CALLS = 20
"""The rate has doubled after that many seconds' worth of calls, or this many if that is more."""
TRUST = 5
"""A rate measured on few calls is a poor guess, so it doubles after this many times as many."""
FORGOTTEN_AT = 50.0
"""A limit that has been passed this many times over is dropped."""


class Pace:
    def __init__(self) -> None:
        self.next_at = -inf
        """The earliest time for the next call."""
        self._passed: deque[float] = deque(maxlen=REMEMBERED_CALLS)
        """When each recent call began, unless it was refused."""
        self._rate: float | None = None
        self._calls = 0
        """How many have begun since the last pause."""
        self._doubling_calls = 0.0
        self._paused_at = self._refusing_since = -inf
        self._resuming = False

    def begin(self, now: float) -> None:
        if self._resuming:
            self._resume(now)
        self._passed.append(now)
        if self._rate:
            self._calls += 1
            growth = 1 + (self._calls / self._doubling_calls) ** 3
            gap = 1 / (self._rate * growth)
            # Timers fire late, so the next gap makes up for that.
            self.next_at = max(self.next_at, now - gap / 2) + gap
            self._rate = self._rate if growth < FORGOTTEN_AT else None

    def refused(self, began: float, now: float, retry_after: float | None) -> None:
        with suppress(ValueError):
            self._passed.remove(began)
        if began < self._paused_at:
            return  # It was sent before the last pause, which has dealt with it.
        if self._paused_at == -inf or any(self._paused_at < t < began for t in self._passed):
            self._refusing_since = now
            retry_after = None if self._rate else retry_after
        pause = max(SHORTEST_PAUSE_SECONDS, PAUSE_SHARE * (now - self._refusing_since))
        self.next_at = now + (retry_after or min(pause, LONGEST_PAUSE_SECONDS))
        self._paused_at, self._resuming = now, True

    def _resume(self, now: float) -> None:
        """Take the highest rate that any stretch up to now has had, its pauses included."""
        stretches = enumerate(reversed(self._passed), 1)
        rate, calls = max(
            ((n / max(now - began, SHORTEST_PAUSE_SECONDS), n) for n, began in stretches),
            default=(0, 0),
        )
        self._rate = rate
        self._doubling_calls = min(max(DOUBLING_CALLS, DOUBLING_SECONDS * rate), TRUST * calls)
        self._resuming, self._calls = False, 0
