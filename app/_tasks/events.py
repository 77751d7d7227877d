"""A task's public events: the router's journal translated, with streamed text in between."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from callboard._hosting.connection import Connection
from callboard.actors.router.children import last_steps
from callboard.contracts.entries import Event as Stored
from callboard.contracts.events import task as e
from callboard.contracts.messages import ROUTER, TASK
from callboard.contracts.plan import Plan
from callboard.contracts.routing import journal_subject
from callboard.contracts.signals import Signal, Text
from callboard.contracts.team import AgentSpec, TeamSpec
from callboard.contracts.usage import Amount
from callboard.contracts.values import key_of

MAX_WAITING_TEXT = 10_000

_PUBLIC_EVENTS: dict[type, tuple[str, tuple[str, ...]]] = {
    e.TaskOpened: ("task.opened", ("submitter", "trace_id")),
    e.TaskQueued: ("task.queued", ("behind",)),
    e.StepStarted: ("step.started", ("parent", "kind", "input")),
    e.Dispatched: ("step.dispatched", ("agent", "attempt")),
    e.StepEnded: ("step.ended", ("status", "output", "error")),
    e.Degraded: ("step.degraded", ("note",)),
    e.ActionGranted: ("action.started", ("call",)),
    e.ActionSettled: ("action.ended", ("call", "outcome")),
    e.QuestionAsked: ("question.asked", ("question",)),
    e.QuestionClosed: ("question.closed", ("question_id", "decision", "by", "reason")),
    e.BudgetWarned: ("budget.warning", ("budget", "spent", "limit")),
    e.TaskEnded: ("task.ended", ("status",)),
}
_STORED_AS = {"error": "failure", "question_id": "question", "budget": "pool"}


@dataclass(frozen=True)
class Event:
    """Something that happened in a task.

    `text` and `text.reset` are not stored, and repeat the `seq` of the event before them.
    """

    seq: int
    type: str
    step: str | None
    data: dict[str, Any]


@dataclass
class _Draft:
    """How much of one step's text the listener has. Pieces can repeat, overlap or be lost."""

    shown: bool = False
    length: int = 0
    call: tuple[str, str] | None = None
    since: float = 0
    calls: set[tuple[str, str]] = field(default_factory=set)

    def add(self, piece: Text, time: float) -> Iterator[tuple[str, dict[str, str]]]:
        if (call := (piece.step, piece.effect)) != self.call:
            if call in self.calls or time < self.since:
                return
            self.calls.add(call)
            self.call, self.since = call, time
            yield from self.clear()
        if piece.offset <= self.length and (new := piece.text[self.length - piece.offset :]):
            self.shown, self.length = True, self.length + len(new)
            yield "text", {"text": new}

    def clear(self) -> Iterator[tuple[str, dict[str, str]]]:
        if self.shown:
            yield "text.reset", {}
        self.shown, self.length = False, 0


class _Translator:
    def __init__(self, after: int) -> None:
        self.seq, self._after = 0, after
        self._names: dict[str, str] = {}
        self._assignments: dict[str, e.Dispatched] = {}
        self._tools: dict[tuple[str, str], e.ActionRequested] = {}
        self._drafts: dict[str, _Draft] = {}
        self._closed: set[str] = set()
        self.pending_text: list[Signal] = []

    def translate(self, event: Stored, time: float) -> Event | None:
        self._learn(event)
        if type(event) not in _PUBLIC_EVENTS:
            return None
        kind, fields = _PUBLIC_EVENTS[type(event)]
        data = {"time": time, **{name: _public_field(event, name) for name in fields}}
        dispatched = self._assignments.get(getattr(event, "assignment", None) or "")
        step = getattr(event, "step", None) or (dispatched.step if dispatched else None)
        if isinstance(event, e.ActionGranted | e.ActionSettled):
            request = self._tools[event.assignment, event.call]
            data |= {"tool": request.tool, "arguments": request.arguments}
        self.seq += 1
        return Event(
            self.seq, kind, self._names.get(step or ""), data | ({"id": step} if step else {})
        )

    def _learn(self, event: Stored) -> None:
        match event:
            case e.StepStarted():
                self._names[event.step] = event.name
            case e.Dispatched():
                self._assignments[event.assignment] = event
                # A resuming listener may already have some text, so it gets a reset and then all of
                # it.
                self._drafts.setdefault(event.step, _Draft(shown=self.seq < self._after))
            case e.ActionRequested():
                self._tools[event.assignment, event.call] = event
            case e.AssignmentClosed() | e.Recalled():
                self._closed.add(event.assignment)

    def text(self) -> Iterator[Event]:
        """Yield the text received so far.

        Text whose dispatch has not been read yet is held back.
        """
        if self.seq < self._after:
            return
        signals, self.pending_text = self.pending_text, []
        for signal in sorted(signals, key=lambda signal: signal.time):
            piece = signal.notice
            assert isinstance(piece, Text)
            dispatched = self._assignments.get(piece.step)
            if dispatched is None:
                self.pending_text.append(signal)
            elif dispatched.agent == signal.sender and piece.step not in self._closed:
                step = dispatched.step
                for kind, data in self._drafts[step].add(piece, signal.time):
                    yield Event(self.seq, kind, self._names[step], {"id": step, **data})

    def reset(self, event: Stored) -> Iterator[Event]:
        """Clear a step's text when its fallback starts, even if the fallback does not stream."""
        if isinstance(event, e.Dispatched) and event.attempt and self.seq > self._after:
            for kind, _ in self._drafts[event.step].clear():
                yield Event(self.seq, kind, self._names[event.step], {"id": event.step})


def _public_field(event: Stored, name: str) -> Any:
    value = getattr(event, _STORED_AS.get(name, name))
    return value.shown() if isinstance(value, Amount) else msgspec.to_builtins(value)


async def follow_events(connection: Connection, task: str, after: int) -> AsyncIterator[Event]:
    subject, translator, position = journal_subject(ROUTER, task, TASK), _Translator(after), 0

    def on_signal(sealed: bytes) -> None:
        signal = connection.signed.open_signal(sealed)
        if (
            signal
            and isinstance(signal.notice, Text)
            and len(translator.pending_text) < MAX_WAITING_TEXT
        ):
            translator.pending_text.append(signal)
            changed.set()

    async with (
        connection.following(subject) as changed,
        connection.bus.listen(f"text.{key_of(task)}", on_signal),
    ):
        while True:
            changed.clear()
            connection.check(task)
            records = await connection.bus.read(subject, position)
            for _, sealed in records:
                entry = await connection.signed.open_entry(sealed, ROUTER)
                for stored in entry.events:
                    for text in translator.text():
                        yield text
                    event = translator.translate(stored, entry.time)
                    if event and event.seq > after:
                        yield event
                    for reset in translator.reset(stored):
                        yield reset
                    if isinstance(stored, e.TaskEnded):
                        return
            position = records[-1].position if records else position
            for text in translator.text():
                yield text
            await changed.wait()


def answering_steps(plan: Plan, team: TeamSpec) -> set[str]:
    """Return the steps whose first draft is the task's output, if the task completes at all."""
    return {
        id
        for id, step in last_steps(plan)
        if not step.summary_tokens and _first_draft_is_final(team.agents.get(step.agent))
    }


def _first_draft_is_final(agent: AgentSpec | None) -> bool:
    """With any of these settings, a draft may precede a call, or be corrected or replaced."""
    return agent is not None and not (
        agent.tools or agent.delegates or agent.output or agent.retries or agent.fallback
    )
