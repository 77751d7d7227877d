"""A task's public events: the router's journal, with its agents' calls, text and notes in between.

Only the router's events are numbered. Each agent's entry comes after the router's entry whose
message it handles, and before the one that hears from it or ends its assignment. Within those
bounds, time decides. A signal comes between the entries that open and close its effect.

So two listeners can differ only about work that ran side by side. One that resumes is spared just
what had to come before its `after`: it may get a call's event twice, and never loses one.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import inf
from sys import intern
from typing import Any

import msgspec

from callboard._hosting.connection import Connection
from callboard._tasks.activity import Activity, Change
from callboard._tasks.drafts import Draft
from callboard._tasks.event import Batch as Batch
from callboard._tasks.event import Event as Event
from callboard._tasks.event import JournalReader
from callboard.bus.concurrency import first_of
from callboard.contracts.entries import Entry
from callboard.contracts.entries import Event as Stored
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.large import is_large
from callboard.contracts.messages import ROUTER, TASK
from callboard.contracts.routing import parent_of
from callboard.contracts.signals import Note, Signal, Text
from callboard.contracts.usage import Amount
from callboard.contracts.values import key_of

MAX_WAITING_TEXT_BYTES = 256 * 1024
"""A listener that is further behind loses notes, and text, which the step's output then brings."""
MAX_FOLLOWED = 32
"""Other journals are polled, as all are where NATS permissions let nobody follow an agent's."""
POLL_SECONDS = 0.1
POLLS_PER_SECOND = 100
_CUT_SHORT = Failure(
    "cancelled", "Its agent was stopped first. An action may still take effect: see `action.ended`."
)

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


_VALUES = frozenset(
    (
        "request",
        "history",
        "input",
        "output",
        "partial",
        "items",
        "verdict",
        "arguments",
        "question",
        "signal",
    )
)
"""The fields of the router's events that may be large."""
_Part = tuple[Event, int | None]
"""An event without its stored fields, and where in the router's entry those are."""


class _Reader:
    """Merges the journals and signals of one task. It keeps none of users' large values."""

    def __init__(self, connection: Connection, task: str, after: int) -> None:
        self.journal = JournalReader(connection, ROUTER, task, TASK)
        self.ended = False
        self.activities: dict[str, Activity] = {}
        self.room = MAX_WAITING_TEXT_BYTES
        self._connection, self._task, self._after = connection, task, after
        self._seq = self._position = self._entries = 0
        self._names: dict[str, str] = {}
        self._closed: set[str] = set()
        self._drafts: dict[str, Draft] = {}
        self._early: dict[str, list[tuple[Signal, int]]] = {}
        """The signals of assignments whose dispatch has not been read."""
        self._requests: dict[tuple[str, str], int] = {}
        """For each action, the position before the entry that has its tool and arguments."""

    @property
    def is_skipping(self) -> bool:
        return self._seq < self._after

    def add_signal(self, assignment: str, signal: Signal, size: int) -> None:
        if activity := self.activities.get(assignment):
            activity.signals.append((signal, size))
        elif assignment not in self._closed:
            self._early.setdefault(assignment, []).append((signal, size))
        else:
            return
        self.room -= size

    async def next_entry(self) -> list[Batch] | None:
        """Return the events of the router's next entry, after those of agents that precede it."""
        before = self._position
        if not (found := await self.journal.next_after(before)):
            return None
        self._position, entry = found
        large = {index for index, stored in enumerate(entry.events) if _is_large(stored)}
        heard, told = entry.heard, [said.step for said in entry.said]
        # Agents' journals are read next, and many listeners must not each hold a large value then.
        if is_outline := self.journal.had_blobs:
            entry, found = _without_values(entry), None
        if heard and heard.head and (sender := self.activities.get(heard.step)):
            sender.cited, sender.may_have_more = max(sender.cited, heard.head.seq), True
            sender.known = sender.cited if self.is_skipping else sender.known
        items: list[Batch | _Part] = [*await self.agents_events(entry.time)]
        for index, stored in enumerate(entry.events):
            if isinstance(stored, e.AssignmentClosed | e.Recalled):
                items += await self._close(stored, entry.time)
            items += self._translate(stored, index, before, entry.time)
        for step in told:
            if receiver := self.activities.get(step):
                receiver.awaits = entry.seq
        self._entries = entry.seq
        return self._batches(items, [] if is_outline else [entry], large, before)

    async def agents_events(self, until: float = inf) -> list[Batch]:
        """Return what the agents did before this time, or before the router last heard of them."""
        found: list[tuple[float, Batch]] = []
        for activity in () if self.is_skipping else self.activities.values():
            if activity.may_have_news:
                found += [each async for each in self._advance(activity, until)]
        return [batch for _, batch in sorted(found, key=lambda each: each[0])]

    async def _advance(
        self, activity: Activity, until: float
    ) -> AsyncIterator[tuple[float, Batch]]:
        """Yield batches in order, with times that never decrease."""
        time = 0.0
        while True:
            if events := list(self._signalled(activity)):
                yield time, partial(_ready, events)
            if activity.signals:
                activity.may_have_more = True  # An effect starts only once its entry is stored.
            entry = await activity.peek()
            if events := list(self._signalled(activity)):
                yield time, partial(_ready, events)
            if entry is None or entry.follows > self._entries:
                return
            if entry.time >= until and entry.seq > activity.cited:
                return
            time = max(time, entry.time)
            if entry.makes_calls:
                self._drafts[activity.step].preambles |= {
                    (activity.id, each) for each in entry.closes
                }
            for change in activity.take():
                yield time, self._tool_event(activity, change)

    def _signalled(self, activity: Activity) -> Iterator[Event]:
        waiting, activity.signals = activity.signals, []
        name, step = self._names[activity.step], {"id": activity.step}
        for signal, size in sorted(waiting, key=lambda each: each[0].time):
            notice = signal.notice
            assert isinstance(notice, Text | Note)
            effect = notice.effect.removesuffix("-failed")
            is_open = effect in activity.effects or not activity.is_readable
            if not is_open and effect not in activity.closed_effects:
                activity.signals.append((signal, size))
                continue
            self.room += size
            if signal.sender != activity.agent:
                continue
            if isinstance(notice, Text):
                for kind, data in self._drafts[activity.step].add(notice, signal.time):
                    yield Event(self._seq, kind, name, step | data)
            elif is_open and activity.is_new(notice):
                call = {"call": activity.call_id(notice.call)} if notice.call else {}
                data = {"time": signal.time, **step, "text": notice.text, **call}
                yield Event(self._seq, "progress", name, data)

    async def _close(self, stored: e.AssignmentClosed | e.Recalled, time: float) -> list[Batch]:
        """Return the rest of an assignment's events, with an end for each call that has none."""
        if (activity := self.activities.get(stored.assignment)) is None:
            return []
        batches: list[Batch] = []
        if not self.is_skipping:
            activity.may_have_more = True
            batches += [batch async for _, batch in self._advance(activity, inf)]
            failure = getattr(stored, "failure", None) or _CUT_SHORT
            batches += [self._tool_event(activity, c) for c in activity.cut_short(time, failure)]
        del self.activities[activity.id]
        self._closed.add(intern(activity.id))
        self.room += sum(size for _, size in activity.signals)
        return batches

    def _tool_event(self, activity: Activity, change: Change) -> Batch:
        kind = "tool.ended" if change.ended else "tool.started"
        seq, name = self._seq, self._names[activity.step]

        async def load() -> list[Event]:
            return [Event(seq, kind, name, await activity.data_of(change))]

        return load

    def _translate(self, stored: Stored, index: int, before: int, time: float) -> Iterator[_Part]:
        self._learn(stored, before)
        step = getattr(stored, "step", None) or parent_of(getattr(stored, "assignment", "") or TASK)
        name, id = self._names.get(step or ""), {"id": step} if step else {}
        if type(stored) in _PUBLIC_EVENTS:
            self._seq += 1
            if self._seq > self._after:
                yield Event(self._seq, _PUBLIC_EVENTS[type(stored)][0], name, id), index
        if self.is_skipping:
            return
        if isinstance(stored, e.HandedOff):
            handoff = stored.handoff
            data = {"time": time, **id, "from": handoff.by, "to": handoff.to, "note": handoff.note}
            yield Event(self._seq, "handoff", name, data), None
        # Clear a step's text when another agent takes it, even if that one does not stream.
        if isinstance(stored, e.HandedOff) or (isinstance(stored, e.Dispatched) and stored.attempt):
            for kind, data in self._drafts[stored.step].clear():
                yield Event(self._seq, kind, name, id | data), None

    def _learn(self, event: Stored, before: int) -> None:
        match event:
            case e.StepStarted():
                self._names[intern(event.step)] = intern(event.name)
            case e.Dispatched(assignment=id, agent=agent):
                journal = JournalReader(self._connection, agent, self._task, id)
                self.activities[id] = Activity(journal, id, event.step, agent)
                self.activities[id].signals = self._early.pop(id, [])
                # A resuming listener may have some text, so it gets a reset and then all of it.
                self._drafts.setdefault(event.step, Draft(shown=self.is_skipping))
            case e.StepEnded():
                self._drafts.pop(event.step, None)
            case e.ActionRequested():
                self._requests[event.assignment, event.call] = before
            case e.TaskEnded():
                self.ended = True

    def _batches(
        self, items: list[Batch | _Part], unused: list[Entry], large: set[int], before: int
    ) -> list[Batch]:
        """Group the entry's own events. Each with a large value is a batch of its own."""

        async def load(parts: list[_Part]) -> list[Event]:
            entry = unused.pop() if unused else await self.journal.again(before)
            return [
                event if index is None else await self._filled(event, entry, index)
                for event, index in parts
            ]

        def group_of(item: Batch | _Part) -> object:
            return item if callable(item) else item[1] if item[1] in large else None

        batches: list[Batch] = []
        for key, group in groupby(items, group_of):
            parts = [item for item in group if not callable(item)]
            batches.append(key if callable(key) else partial(load, parts))
        return batches

    async def _filled(self, event: Event, entry: Entry, index: int) -> Event:
        stored = entry.events[index]
        data = {name: _public_field(stored, name) for name in _PUBLIC_EVENTS[type(stored)][1]}
        if isinstance(stored, e.QuestionClosed):
            data["decision"] = stored.shown_decision(entry.events)
        if isinstance(stored, e.ActionGranted | e.ActionSettled):
            action = stored.assignment, stored.call
            for each in (await self.journal.again(self._requests[action])).events:
                if isinstance(each, e.ActionRequested) and (each.assignment, each.call) == action:
                    data |= {"tool": each.tool, "arguments": each.arguments}
        return replace(event, data={"time": entry.time, **data, **event.data})


def _without_values(entry: Entry) -> Entry:
    def emptied(event: Stored) -> Stored:
        values = dict.fromkeys(_VALUES.intersection(event.__struct_fields__))
        return msgspec.structs.replace(event, **values)

    return msgspec.structs.replace(entry, events=tuple(map(emptied, entry.events)), said=())


def _is_large(event: Stored) -> bool:
    return any(is_large(getattr(event, name, None)) for name in ("input", "output"))


def _public_field(event: Stored, name: str) -> Any:
    value = getattr(event, _STORED_AS.get(name, name))
    if name in ("input", "output"):
        return value  # Plain JSON already, and perhaps too large to copy.
    return value.shown() if isinstance(value, Amount) else msgspec.to_builtins(value)


class _Waiter:
    """Waits until one of a task's journals may have grown."""

    def __init__(self, connection: Connection, reader: _Reader) -> None:
        self._bus, self._reader = connection.bus, reader
        self._most = 0 if self._bus.has_exported_permissions else MAX_FOLLOWED
        self._followed: dict[str, AsyncExitStack] = {}
        self._polled_at = self._bus.monotonic()

    async def wait(self, changed: asyncio.Event) -> None:
        activities = self._reader.activities
        for id in self._followed.keys() - activities.keys():
            await self._followed.pop(id).aclose()
        if self._reader.is_skipping:
            await changed.wait()
            return
        others = [each for each in activities.values() if not each.changed and each.is_readable]
        if new := others[: self._most - len(self._followed)]:
            for each in new:
                stack = self._followed[each.id] = AsyncExitStack()
                each.changed = await stack.enter_async_context(
                    self._bus.follow(each.journal.subject)
                )
                each.changed.set()  # It may have grown since it was read.
            return
        polled = [each for each in others if each.is_working]
        due = self._polled_at + max(POLL_SECONDS, len(polled) / POLLS_PER_SECOND)
        waits = [changed, *(each.changed for each in activities.values() if each.changed)]
        with suppress(TimeoutError):
            async with asyncio.timeout(due - self._bus.monotonic() if polled else None):
                await first_of(*(each.wait() for each in waits))
        if self._bus.monotonic() >= due - 0.001:
            self._polled_at = self._bus.monotonic()
            for each in polled:
                each.may_have_more = True

    async def aclose(self) -> None:
        for stack in self._followed.values():
            await stack.aclose()


async def follow_events(
    connection: Connection, task: str, after: int, until: asyncio.Future[Any] | None = None
) -> AsyncGenerator[Batch]:
    """Yield events in batches, until the task ends, or `until` is done and all so far are read."""
    reader = _Reader(connection, task, after)

    def on_signal(sealed: bytes) -> None:
        signal = len(sealed) <= reader.room and connection.signed.open_signal(sealed)
        if signal and isinstance(signal.notice, Text | Note):
            reader.add_signal(signal.notice.step, signal, len(sealed))
            changed.set()

    async with (
        connection.following(reader.journal.subject) as changed,
        connection.bus.listen(f"text.{key_of(task)}", on_signal),
        aclosing(_Waiter(connection, reader)) as waiter,
    ):
        if until:
            until.add_done_callback(lambda _: changed.set())
        while not reader.ended:
            changed.clear()
            is_last = until is not None and until.done()
            connection.check(task)
            if (batches := await reader.next_entry()) is not None:
                for batch in batches:
                    yield batch
                await asyncio.sleep(0)  # SQLite's reads never wait, and a journal may be long.
                continue
            for batch in await reader.agents_events():
                yield batch
            if is_last:
                return
            await waiter.wait(changed)


async def _ready(events: list[Event]) -> list[Event]:
    return events
