"""A task's public events: the router's journal translated, with streamed text in between."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from sys import intern
from typing import Any

import msgspec

from callboard._hosting.connection import Connection
from callboard.actors.router.children import last_steps
from callboard.contracts.entries import Entry
from callboard.contracts.entries import Event as Stored
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import task as e
from callboard.contracts.large import is_large
from callboard.contracts.messages import ROUTER, TASK
from callboard.contracts.plan import Plan
from callboard.contracts.routing import journal_subject, parent_of
from callboard.contracts.signals import Signal, Text
from callboard.contracts.team import AgentSpec, TeamSpec
from callboard.contracts.usage import Amount
from callboard.contracts.values import key_of

MAX_WAITING_TEXT_BYTES = 256 * 1024
"""A listener that is further behind loses text, which the step's output then brings whole."""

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


Batch = Callable[[], Awaitable[list[Event]]]
"""Returns some events, and then keeps none of their values: another call reads them again."""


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
    """Numbers the stored events and follows the drafts. It keeps none of users' values."""

    def __init__(self, after: int) -> None:
        self.seq, self._after = 0, after
        self._names: dict[str, str] = {}
        self._agents: dict[str, str] = {}
        """The agent of each open assignment."""
        self._closed: set[str] = set()
        self._drafts: dict[str, _Draft] = {}
        self._waiting_text: list[tuple[Signal, int]] = []
        self.text_room = MAX_WAITING_TEXT_BYTES

    def outline(self, entry: Entry) -> Iterator[tuple[Event, int | None]]:
        """Yield the entry's events without their stored fields, and where in it those are."""
        for index, stored in enumerate(entry.events):
            self._learn(stored)
            if type(stored) not in _PUBLIC_EVENTS:
                continue
            self.seq += 1
            if self.seq <= self._after:
                continue
            step = getattr(stored, "step", None) or parent_of(
                getattr(stored, "assignment", "") or TASK
            )
            kind, name = _PUBLIC_EVENTS[type(stored)][0], self._names.get(step or "")
            yield Event(self.seq, kind, name, {"id": step} if step else {}), index
            # Clear a step's text when its fallback starts, even if the fallback does not stream.
            if isinstance(stored, e.Dispatched) and stored.attempt:
                for kind, _ in self._drafts[stored.step].clear():
                    yield Event(self.seq, kind, name, {"id": step}), None

    def _learn(self, event: Stored) -> None:
        match event:
            case e.StepStarted():
                self._names[intern(event.step)] = intern(event.name)
            case e.Dispatched():
                self._agents[event.assignment] = event.agent
                # A resuming listener may already have some text, so it gets a reset and then all of
                # it.
                self._drafts.setdefault(event.step, _Draft(shown=self.seq < self._after))
            case e.AssignmentClosed() | e.Recalled():
                self._agents.pop(event.assignment, None)
                self._closed.add(intern(event.assignment))
            case e.StepEnded():
                self._drafts.pop(event.step, None)

    def add_text(self, signal: Signal, size: int) -> None:
        self._waiting_text.append((signal, size))
        self.text_room -= size

    def text(self) -> Iterator[Event]:
        """Yield the text received so far, but hold back any whose dispatch has not been read."""
        if self.seq < self._after:
            return
        waiting, self._waiting_text, self.text_room = self._waiting_text, [], MAX_WAITING_TEXT_BYTES
        for signal, size in sorted(waiting, key=lambda each: each[0].time):
            piece = signal.notice
            assert isinstance(piece, Text)
            agent, step = self._agents.get(piece.step), parent_of(piece.step)
            if agent is None and piece.step not in self._closed:
                self.add_text(signal, size)
            elif agent == signal.sender and step in self._drafts:
                for kind, data in self._drafts[step].add(piece, signal.time):
                    yield Event(self.seq, kind, self._names[step], {"id": step, **data})


class _Reader:
    """Reads a task's journal one entry at a time."""

    def __init__(self, connection: Connection, task: str, after: int) -> None:
        self.subject, self.translator = journal_subject(ROUTER, task, TASK), _Translator(after)
        self.ended = False
        self._connection, self._task, self._position = connection, task, 0
        self._requests: dict[tuple[str, str], int] = {}
        """For each action, the position before the entry that has its tool and arguments."""

    async def next(self) -> list[Batch] | None:
        """Return the next entry's events. Each with a large value is a batch of its own."""
        before = self._position
        if not (records := await self._connection.bus.read(self.subject, before, 1)):
            return None
        self._position = records[0].position
        unused = [await self._open(records[0].data)]
        for stored in unused[0].events:
            self.ended |= isinstance(stored, e.TaskEnded)
            if isinstance(stored, e.ActionRequested):
                self._requests[stored.assignment, stored.call] = before
        # Text goes first, since this entry may end its step.
        outline: list[tuple[Event, int | None]] = [(text, None) for text in self.translator.text()]
        outline += self.translator.outline(unused[0])

        async def load(part: list[tuple[Event, int | None]]) -> list[Event]:
            entry = unused.pop() if unused else await self._entry_after(before)
            return [
                event if index is None else await self._filled(event, entry, index)
                for event, index in part
            ]

        large = {index for index, stored in enumerate(unused[0].events) if _is_large(stored)}
        parts = groupby(outline, lambda each: each[1] if each[1] in large else None)
        return [partial(load, list(part)) for _, part in parts]

    async def _filled(self, event: Event, entry: Entry, index: int) -> Event:
        stored = entry.events[index]
        data = {name: _public_field(stored, name) for name in _PUBLIC_EVENTS[type(stored)][1]}
        if isinstance(stored, e.ActionGranted | e.ActionSettled):
            action = stored.assignment, stored.call
            for each in (await self._entry_after(self._requests[action])).events:
                if isinstance(each, e.ActionRequested) and (each.assignment, each.call) == action:
                    data |= {"tool": each.tool, "arguments": each.arguments}
        return replace(event, data={"time": entry.time, **data, **event.data})

    async def _entry_after(self, position: int) -> Entry:
        for _, sealed in await self._connection.bus.read(self.subject, position, 1):
            return await self._open(sealed)
        raise CallboardError("purged", f"Task {self._task!r} was purged while it was being read.")

    async def _open(self, sealed: bytes) -> Entry:
        async with self._connection.reading_blobs if b'"blobs":' in sealed else nullcontext():
            return await self._connection.signed.open_entry(sealed, ROUTER)


def _is_large(event: Stored) -> bool:
    return any(is_large(getattr(event, name, None)) for name in ("input", "output"))


def _public_field(event: Stored, name: str) -> Any:
    value = getattr(event, _STORED_AS.get(name, name))
    if name in ("input", "output"):
        return value  # Plain JSON already, and perhaps too large to copy.
    return value.shown() if isinstance(value, Amount) else msgspec.to_builtins(value)


async def follow_events(connection: Connection, task: str, after: int) -> AsyncGenerator[Batch]:
    """Yield batches for each entry, and for the text that arrives between entries."""
    reader = _Reader(connection, task, after)
    translator = reader.translator

    def on_signal(sealed: bytes) -> None:
        signal = len(sealed) <= translator.text_room and connection.signed.open_signal(sealed)
        if signal and isinstance(signal.notice, Text):
            translator.add_text(signal, len(sealed))
            changed.set()

    async with (
        connection.following(reader.subject) as changed,
        connection.bus.listen(f"text.{key_of(task)}", on_signal),
    ):
        while not reader.ended:
            changed.clear()
            connection.check(task)
            if (batches := await reader.next()) is not None:
                for batch in batches:
                    yield batch
                await asyncio.sleep(0)  # SQLite's reads never wait, and a journal may be long.
                continue
            if text := list(translator.text()):
                yield partial(_ready, text)
            await changed.wait()


async def _ready(events: list[Event]) -> list[Event]:
    return events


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
        agent.tools
        or agent.helpers
        or agent.guard
        or agent.output
        or agent.retries
        or agent.fallback
    )
