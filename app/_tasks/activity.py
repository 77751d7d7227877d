"""What one assignment is doing, read from its agent's journal. The router never sees a read."""

import asyncio
import logging
from typing import Any, NamedTuple

from callboard._tasks.event import JournalReader
from callboard.bus.base import BusError
from callboard.contracts.entries import Entry
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.remote import tool_name
from callboard.contracts.signals import Note, Signal

log = logging.getLogger("callboard.team")


class Place(NamedTuple):
    """Where an event is stored, so that its values need not be held."""

    after: int
    at: int


class Change(NamedTuple):
    """A call's start or, if it has `ended`, its end."""

    call: str
    time: float
    made: Place
    ended: Place | Failure | None = None


class Outline(NamedTuple):
    """An entry, without users' values."""

    seq: int
    time: float
    follows: int
    """The router's entry whose message it handles, or 0."""
    opens: tuple[str, ...]
    closes: tuple[str, ...]
    made: list[tuple[str, Place]]
    ended: list[tuple[str, Place]]
    makes_calls: bool


class Activity:
    def __init__(self, journal: JournalReader, id: str, step: str, agent: str) -> None:
        self.journal, self.id, self.step, self.agent = journal, id, step, agent
        self.next: Outline | None = None
        """The entry that has been read, and waits for its place among the router's."""
        self.may_have_more = True
        self.changed: asyncio.Event | None = None
        """Set when the journal grows, if it is being followed."""
        self.is_readable = True
        self.cited = 0
        """The last entry that the router is known to have heard from."""
        self.known = 0
        """The last entry whose events a resuming listener is sure to have."""
        self.effects: set[str] = set()
        self.closed_effects: set[str] = set()
        self.signals: list[tuple[Signal, int]] = []
        """Text and notes that wait for the entry which opens their effect, with their sizes."""
        self.awaits = 0
        """The router's last entry with a message for it."""
        self._position = self._heard = 0
        self._notes: dict[str, int] = {}
        self._unshown: set[str] = set()
        """The names of calls that give no events: handoffs, and a remote agent's many checks."""
        self._open: dict[str, Place] = {}

    @property
    def is_working(self) -> bool:
        """Whether the journal can grow before the router's does."""
        return bool(self.effects) or self._heard < self.awaits

    @property
    def may_have_news(self) -> bool:
        has_grown = self.changed is not None and self.changed.is_set()
        return bool(self.next or self.signals or self.may_have_more or has_grown)

    def is_new(self, note: Note) -> bool:
        """A signal can arrive twice."""
        is_new = note.serial >= self._notes.get(note.effect, 0)
        if is_new:
            self._notes[note.effect] = note.serial + 1
        return is_new

    async def peek(self) -> Outline | None:
        if self.changed and self.changed.is_set():
            self.changed.clear()
            self.may_have_more = True
        if self.next is None and self.may_have_more and self.is_readable:
            self.may_have_more = False
            try:
                found = await self.journal.next_after(self._position)
            except CallboardError as error:
                if isinstance(error, BusError) and error.code != "bus_forbidden":
                    raise
                # The task's other events do not depend on this journal.
                log.warning("The tool calls of %s are left out of events. %s", self.agent, error)
                self.is_readable, found = False, None
            if found:
                self.next, self._position = self._outline(found[1]), found[0]
                self.may_have_more = True
        return self.next

    def take(self) -> list[Change]:
        """Move past the entry that `peek` returned."""
        entry, self.next = self.next, None
        assert entry
        self.effects = (self.effects | {*entry.opens}) - {*entry.closes}
        self.closed_effects.update(entry.closes)
        self._heard = max(self._heard, entry.follows)
        self._open.update(entry.made)
        made = dict(entry.made)
        changes = [Change(call, entry.time, place) for call, place in entry.made]
        ends = [
            Change(call, entry.time, self._open.pop(call), place)
            for call, place in entry.ended
            if call in self._open
        ]
        changes = [c for c in ends if c.call not in made] + changes
        changes += [c for c in ends if c.call in made]
        return changes if entry.seq > self.known else []

    def cut_short(self, time: float, failure: Failure) -> list[Change]:
        return [Change(call, time, made, failure) for call, made in self._open.items()]

    def call_id(self, call: str) -> str:
        return f"{self.id}/{call}"

    async def data_of(self, change: Change) -> dict[str, Any]:
        made = (await self.journal.again(change.made.after)).events[change.made.at]
        assert isinstance(made, e.CallMade)
        data = {"time": change.time, "id": self.step, "call": self.call_id(change.call)}
        data |= {"agent": self.agent, "tool": made.name, "arguments": made.arguments}
        data |= {"kind": made.kind} if made.kind else {}
        if isinstance(change.ended, Place):
            ended = (await self.journal.again(change.ended.after)).events[change.ended.at]
            assert isinstance(ended, e.CallEnded)
            if ended.failure:
                return data | _error(ended.failure)
            whole = {"characters": ended.characters} if ended.ref else {}
            return data | {"result": ended.output} | whole
        return data | _error(change.ended) if change.ended else data

    def _outline(self, entry: Entry) -> Outline:
        made, ended, makes_calls = [], [], False
        for index, event in enumerate(entry.events):
            match event:
                case e.Assigned(brief=brief):
                    self._unshown = {o.tool.name for o in brief.offers if o.kind == "handoff"}
                    if brief.is_remote:
                        self._unshown.add(tool_name(self.agent, "check"))
                case e.CallMade():
                    makes_calls = True
                    if event.delegate or event.name not in self._unshown:
                        made.append((event.call, Place(self._position, index)))
                case e.CallEnded():
                    ended.append((event.call, Place(self._position, index)))
                case e.ModelAnswered(reply=reply) if reply.paused:
                    makes_calls = True  # Of the provider's own tools.
        follows = entry.heard.head.seq if entry.heard and entry.heard.head else 0
        return Outline(
            entry.seq, entry.time, follows, entry.opens, entry.closes, made, ended, makes_calls
        )


def _error(failure: Failure) -> dict[str, Any]:
    return {"error": {"code": failure.code, "message": failure.message}}
