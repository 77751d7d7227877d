"""Keeps a purged task's text from coming back through a stalled process or a late message."""

import logging

import msgspec

from callboard.actors.runtime.journal import Journal
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.runtime.turn import Input
from callboard.bus.base import BusError, Removal
from callboard.contracts.entries import Entry
from callboard.contracts.messages import ROUTER, TASK
from callboard.contracts.routing import journal_subject, tombstone_subject
from callboard.contracts.signing import read_envelope
from callboard.contracts.values import key_of

STALL_SECONDS = 1.0
log = logging.getLogger("callboard.runtime")


class _About(msgspec.Struct):
    class Body(msgspec.Struct):
        task: str | None = None
        """The task that a message to a session is from."""

    task: str
    body: Body | None = None


async def is_late_copy(signed: SignedBus, sealed: bytes) -> bool:
    """Whether a message that cannot be opened is about a purged task."""
    try:
        about = msgspec.json.decode(read_envelope(sealed).payload, type=_About)
    except (msgspec.MsgspecError, RecursionError):
        return False
    return await signed.is_purged((about.body and about.body.task) or about.task)


async def was_purged_meanwhile(signed: SignedBus, task: str, since: float) -> bool:
    """Look only after a stall, which spares every other turn a read."""
    return abs(signed.bus.now() - since) > STALL_SECONDS and await signed.is_purged(task)


async def retract_if_purged(
    signed: SignedBus, journal: Journal, input: Input, entry: Entry, position: int, since: float
) -> bool:
    """Make up for a journal's first entry, if the task that it is about has been purged since."""
    rules = journal.behaviour
    task = rules.task_to_check(journal.task, input, 0) or journal.task
    if not await was_purged_meanwhile(signed, task, since):
        return False
    if task != journal.task:  # The journal is shared, and others may have built on the entry.
        if retraction := rules.retraction(input):
            await signed.send(retraction)
    elif not await _opened_the_task(signed, entry):
        await take_back(signed, journal, task, position)
    return True


async def _opened_the_task(signed: SignedBus, entry: Entry) -> bool:
    """Whether a purged task began with this entry. Its purge finds the other journals by it."""
    stored = await signed.bus.read_last(tombstone_subject(entry.task))
    if not stored or (entry.actor, entry.instance) != (ROUTER, TASK):
        return False
    return (await signed.open_status(stored.data)).opened_at == entry.time


async def take_back(
    signed: SignedBus, journal: Journal, task: str, first_entry: int | None = None
) -> None:
    """Shred the task's blobs, and the entry at this position that began the journal anew."""
    bus = signed.bus
    try:
        if first_entry is not None:
            await bus.shred(Removal(records=[(journal.subject, first_entry)]))
            # Others may have added to it. A purge that has not ended may need that, to find more.
            if (status := await signed.status_unless_damaged(task)) and status.erased_at:
                await bus.shred(Removal(logs=[journal.subject]))
        # While the router's journal stands, the purge needs the blobs, and has yet to shred them.
        if not await bus.read_last(journal_subject(ROUTER, task, TASK)):
            await bus.shred(Removal(topics=[key_of(task)]))
        await bus.scrub()
    except BusError as error:
        if error.code != "bus_forbidden":
            raise
        why = "The task was purged during a stall, and %s may not delete what it then wrote in %s."
        log.warning(why, journal.actor, f"{journal.subject} or blobs", extra={"task": task})
