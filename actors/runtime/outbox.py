"""Seals a turn's entry, with the messages and the status that follow from it."""

from typing import Any

from msgspec import Struct, structs

from callboard.actors.runtime.journal import Journal
from callboard.actors.runtime.late_writes import take_back, was_purged_meanwhile
from callboard.actors.runtime.priority import LaneChooser
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.runtime.turn import Turn
from callboard.bus.base import Latest, Outgoing
from callboard.contracts.entries import Entry, message_id, span_id
from callboard.contracts.messages import AgentMessage, Head
from callboard.contracts.routing import parent_of
from callboard.contracts.values import key_of, sha256


class Outbox(Struct):
    """The blobs, messages and status to write for one or more entries."""

    signed: SignedBus
    lanes: LaneChooser
    journal: Journal
    blobs: dict[str, dict[str, bytes]] = {}
    """By task, since a message to or from a session stores its blobs with its receiver."""
    messages: list[Outgoing] = []
    copies: list[tuple[str, str]] = []
    status_changed: bool = False
    status: Latest | None = None

    def add_turn(self, turn: Turn[Any], entry: Entry, trace_id: str) -> tuple[bytes, Head]:
        """Add all that follows from the turn but its status, and return its sealed entry."""
        blobs = self.blobs_of(entry.task)
        blobs |= turn.blobs
        self.copies += turn.copies
        self.status_changed |= turn.status_changed
        sealed = self.signed.seal(entry.actor, "entry", entry, blobs)
        head = Head(entry.seq, sha256(sealed))
        if entry.said:
            self.add_messages(entry, head, trace_id)
        return sealed, head

    def add_messages(self, entry: Entry, head: Head, incoming_trace_id: str) -> None:
        rules, state = self.journal.behaviour, self.journal.state
        trace_id = rules.trace_id(state) or incoming_trace_id
        for index, said in enumerate(entry.said):
            task, parent = said.task or entry.task, parent_of(said.step)
            message = AgentMessage(
                id=message_id(entry, index),
                task=task,
                step=said.step,
                sender=entry.actor,
                receiver=said.receiver,
                body=said.body,
                trace_id=trace_id,
                span_id=span_id(task, said.step),
                parent_id=parent and span_id(task, parent),
                cause=entry.owner.message,
                hops=said.hops,
                time=entry.time,
                head=None if said.task else head,
            )
            outgoing = self.signed.outgoing(rules.finish_message(message), self.blobs_of(task))
            if lane := self.lanes.lane_for(message, rules.priority(state)):
                outgoing = outgoing._replace(lane=lane)
            self.messages.append(outgoing)

    def add_status(self, head: Head, now: float) -> None:
        journal = self.journal
        if status := journal.behaviour.status(journal.state, journal.task, now):
            status = structs.replace(status, head=head)
            version = journal.behaviour.status_version(journal.state, head.seq)
            self.status = self.signed.latest(status, version, self.blobs_of(journal.task))

    @property
    def has_blobs(self) -> bool:
        return any(self.blobs.values())

    def blobs_of(self, task: str) -> dict[str, bytes]:
        return self.blobs.setdefault(task, {})

    async def copy_blobs(self) -> None:
        """A blob that is missing is skipped. It fails only a step that comes to need it."""
        for name, task in self.copies:
            if data := await self.signed.bus.get_blob(key_of(self.journal.task), name):
                self.blobs_of(task)[name] = data

    async def put_blobs_unless_purged(self) -> bool:
        """A stale owner learns of a purge when its append conflicts, which is after its blobs."""
        own, is_purged = self.journal.task, self.signed.is_purged
        for task, blobs in self.blobs.items():
            checked_at = self.signed.bus.now()
            if blobs and await is_purged(own):
                return False
            if blobs and (task == own or not await is_purged(task)):
                await self.signed.put_blobs(task, blobs)
                if await was_purged_meanwhile(self.signed, task, checked_at):
                    await take_back(self.signed, self.journal, task)
        return True

    async def put_blobs(self) -> None:
        for task, blobs in self.blobs.items():
            if blobs:
                await self.signed.put_blobs(task, blobs)
