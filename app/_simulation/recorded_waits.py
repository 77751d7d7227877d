"""A recorded task's waits and signals, and when a replay sends each signal again.

A replay is quicker than the task was, since people answer at once and no actor is ever down. So a
signal is not timed from the task's start. One that a wait was open for is timed from that wait's
start, and so meets its timeout as it did. Any other follows the end of the last wait of its name,
or the task's start if there was none.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from math import inf

from callboard._simulation.sending import PlannedSignal
from callboard.contracts.events import task as t
from callboard.contracts.status import Question


@dataclass
class RecordedWait:
    asked: t.QuestionAsked
    at_start: list[PlannedSignal] = field(default_factory=list)
    at_end: list[PlannedSignal] = field(default_factory=list)
    is_closed: bool = False


class RecordedWaits:
    def __init__(self) -> None:
        self.early: list[PlannedSignal] = []
        self._unasked: dict[tuple[str | None, ...], deque[RecordedWait]] = defaultdict(deque)
        self._open: dict[str, RecordedWait] = {}
        self._last_closed: dict[str | None, RecordedWait] = {}

    def asked(self, event: t.QuestionAsked) -> None:
        self._open[event.question.id] = wait = RecordedWait(event)
        self._unasked[_key(event)].append(wait)

    def closed(self, question: str) -> None:
        if wait := self._open.pop(question, None):
            wait.is_closed, self._last_closed[wait.asked.question.signal] = True, wait

    def received(self, event: t.SignalReceived, value: object) -> None:
        name = event.signal.name
        signal = PlannedSignal(name, value, event.signal.key, 0)
        named = [wait for wait in self._open.values() if wait.asked.question.signal == name]
        if wait := next((w for w in named if _is_in_time(event, w.asked.question)), None):
            seconds = max(event.sent_at - wait.asked.question.asked_at, 0)
            wait.at_start.append(signal._replace(after_seconds=seconds))
        elif wait := named[-1] if named else self._last_closed.get(name):
            wait.at_end.append(signal)
        else:
            self.early.append(signal)

    def take(self, asked: t.QuestionAsked) -> RecordedWait | None:
        """Return the recorded wait that today's stands for."""
        waits = self._unasked[_key(asked)]
        return waits.popleft() if waits else None

    def first_unasked(self) -> t.QuestionAsked | None:
        return next((waits[0].asked for waits in self._unasked.values() if waits), None)


def _key(asked: t.QuestionAsked) -> tuple[str | None, ...]:
    return asked.step, asked.assignment, asked.question.signal


def _is_in_time(signal: t.SignalReceived, wait: Question) -> bool:
    return signal.sent_at <= (wait.expires_at or inf)
