"""The queue for one model in one process: its `concurrency`, its pace, and who goes next."""

import asyncio
from collections import deque
from collections.abc import Callable
from math import inf

from callboard.actors.models.pacing import Pace
from callboard.actors.runtime.priority import Rotation
from callboard.contracts.messages import Priority
from callboard.contracts.models import ModelFault, ModelReply

THROUGH_SECONDS = 65.0
"""A model that has answered within this time is only throttling: most limits are per minute."""


class Ticket:
    """Leave to make one call."""

    __slots__ = ("began",)

    def __init__(self, began: float) -> None:
        self.began = began


class ModelQueue:
    def __init__(self, concurrency: int | None, now: Callable[[], float]) -> None:
        self._concurrency, self._now = concurrency or inf, now
        self._pace = Pace()
        self._waiting: Rotation[asyncio.Future[Ticket]] = Rotation(
            {priority: deque() for priority in ("high", "normal", "low")}
        )
        self._running: dict[Ticket, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._answered: deque[tuple[str, float]] = deque(maxlen=2)
        """The last two assignments that got an answer, and when."""

    def enter_now(self) -> Ticket | None:
        return self._start() if self._has_room() and not self._waiting else None

    async def enter(self, priority: Priority, *, again: bool) -> Ticket:
        """Wait for a ticket. A call that is being made `again` keeps its place."""
        turn: asyncio.Future[Ticket] = asyncio.get_running_loop().create_future()
        queue = self._waiting.queues[priority]
        queue.insert(0 if again else len(queue), turn)
        self._admit()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave(turn.result(), "", None)
            raise

    def leave(self, ticket: Ticket, assignment: str, outcome: object) -> bool:
        """End a call. Return True if it was only throttled, and should be made again."""
        is_throttled = False
        if isinstance(outcome, ModelReply):
            self._note_answer(assignment)
        elif isinstance(outcome, ModelFault) and outcome.cause == "throttled":
            wait = outcome.retry_after_seconds
            if not self._others_get_through(ticket, assignment):
                self._pace = Pace()  # This is an outage, which retries and breakers deal with.
            elif is_throttled := not outcome.maybe_billed and (wait or 0) <= THROUGH_SECONDS:
                self._pace.refused(ticket.began, self._now(), wait)
        del self._running[ticket]
        self._admit()
        return is_throttled

    def _note_answer(self, assignment: str) -> None:
        if self._answered and self._answered[-1][0] == assignment:
            self._answered.pop()
        self._answered.append((assignment, self._now()))

    def _others_get_through(self, ticket: Ticket, assignment: str) -> bool:
        recent = self._now() - THROUGH_SECONDS
        is_oldest = next(iter(self._running)) is ticket
        return not is_oldest or any(who != assignment and at > recent for who, at in self._answered)

    def _has_room(self) -> bool:
        return len(self._running) < self._concurrency and self._pace.next_at <= self._now()

    def _start(self) -> Ticket:
        self._running[ticket := Ticket(self._now())] = None
        self._pace.begin(ticket.began)
        return ticket

    def _admit(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        while self._waiting and self._has_room():
            if not (turn := self._waiting.pop()).cancelled():
                turn.set_result(self._start())
        if self._waiting and len(self._running) < self._concurrency:
            seconds = max(self._pace.next_at - self._now(), 0.001)
            self._timer = asyncio.get_running_loop().call_later(seconds, self._admit)
