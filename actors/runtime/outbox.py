"""Turns a turn into the signed bytes to store and send."""

import msgspec

from callboard.actors.runtime.journal import Journal
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import Latest, Outgoing
from callboard.contracts.entries import Entry, message_id, span_id
from callboard.contracts.messages import AgentMessage, Head
from callboard.contracts.routing import parent_of
from callboard.contracts.values import sha256


class Outbox(msgspec.Struct):
    """What must go out for one or more entries."""

    signed: SignedBus
    journal: Journal
    blobs: dict[str, dict[str, bytes]] = {}
    """By task: a message to or from a session keeps its blobs with its receiver."""
    messages: list[Outgoing] = []
    status: Latest | None = None

    def seal_entry(self, entry: Entry) -> tuple[bytes, Head]:
        sealed = self.signed.seal(entry.actor, "entry", entry, self.blobs_of(entry.task))
        return sealed, Head(entry.seq, sha256(sealed))

    def add_messages(self, entry: Entry, head: Head, heard_trace_id: str) -> None:
        trace_id = self.journal.behaviour.trace_id(self.journal.state) or heard_trace_id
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
            self.messages.append(self.signed.outgoing(message, self.blobs_of(task)))

    def add_status(self, head: Head, now: float) -> None:
        journal = self.journal
        if status := journal.behaviour.status(journal.state, journal.task, now):
            status = msgspec.structs.replace(status, head=head)
            self.status = self.signed.latest(status, head.seq, self.blobs_of(journal.task))

    def blobs_of(self, task: str) -> dict[str, bytes]:
        return self.blobs.setdefault(task, {})

    async def put_blobs(self) -> None:
        for task, blobs in self.blobs.items():
            if blobs:
                await self.signed.put_blobs(task, blobs)
