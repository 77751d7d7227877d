"""Priority, on the three lanes that every inbox has and every release may use.

An agent takes `control` before `resume`, and `resume` before `work`. New assignments are put:

- if low, on `work`;
- if normal, on `work` too, unless the agent has low work, and then on `resume`;
- if high, on `control`, with all that follows them. Unlike a cancel, they wait there for a slot.

Normal work stays off `resume` when it can, so that what has begun is finished first. A wrong guess
about low work changes only the order of work.
"""

from collections import deque
from collections.abc import Callable
from math import inf
from typing import Generic, TypeVar

from callboard.actors.runtime.breakers import BreakerClient
from callboard.contracts.messages import SYSTEM_ACTORS, AgentMessage, Assign, Priority, Wake
from callboard.contracts.routing import Lane

T = TypeVar("T")
MOST_OVERTAKES = 4
LOW_WORK_SECONDS = 600.0


class Rotation(Generic[T]):
    """Queues in order of priority. None starves: each is passed over only a few times in a row."""

    def __init__(self, queues: dict[str, deque[T]]) -> None:
        self.queues = queues
        self._overtaken = dict.fromkeys(queues, 0)

    def __bool__(self) -> bool:
        return any(self.queues.values())

    def pop(self) -> T:
        waiting = [name for name, queue in self.queues.items() if queue]
        chosen = next((n for n in waiting if self._overtaken[n] >= MOST_OVERTAKES), waiting[0])
        for name in waiting:
            self._overtaken[name] = 0 if name == chosen else self._overtaken[name] + 1
        return self.queues[chosen].popleft()


class LaneChooser:
    """Knows of low work from what this process has sent, and from the watchdog's signal."""

    def __init__(self, breakers: BreakerClient, now: Callable[[], float]) -> None:
        self._breakers, self._now = breakers, now
        self._sent_low_at: dict[str, float] = {}

    def lane_for(self, message: AgentMessage, priority: Priority) -> Lane | None:
        """Return the lane for a message of a task with this priority, if it is not the usual."""
        agent, is_new = message.receiver, isinstance(message.body, Assign | Wake)
        if agent in SYSTEM_ACTORS:
            return None
        if priority == "high":
            return "control"
        if priority == "low" and is_new:
            self._sent_low_at[agent] = self._now()
            return "work"
        return "resume" if is_new and self._has_low_work(agent) else None

    def _has_low_work(self, agent: str) -> bool:
        sent_lately = self._now() < self._sent_low_at.get(agent, -inf) + LOW_WORK_SECONDS
        return sent_lately or agent in self._breakers.view.with_low_work
