"""Tombstones: what stands for a purged task, so that a late duplicate cannot start it again."""

from collections.abc import Awaitable, Callable, Sequence

import msgspec
from msgspec.structs import replace

from callboard.actors.runtime import kept_results
from callboard.actors.runtime.records import blobs_named_in, read_record
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import BusError, Removal
from callboard.contracts import routing
from callboard.contracts.entries import SealedRecord
from callboard.contracts.messages import ROUTER
from callboard.contracts.signing import read_envelope
from callboard.contracts.status import ENDED, Result, Status
from callboard.contracts.values import key_of

PURGING_VERSION, PURGED_VERSION, ERASING_VERSION, ERASED_VERSION = range(2**53 - 1, 2**53 + 3)
"""Above any live status's. The first two are those of `purge --older-than`."""


class _Mark(msgspec.Struct):
    purged: bool = False


def tombstone_of(status: Status) -> Status:
    result = status.result
    return replace(
        status,
        result=Result(
            id=status.task, status=result.status, usage=result.usage, trace_id=result.trace_id
        ),
        request_digest="",  # A short input could be found from its digest by guessing.
        guarded_digest=None,
        reviews=[],
        receipts={},
        purged=True,
    )


def is_tombstone(sealed: bytes) -> bool:
    return msgspec.json.decode(read_envelope(sealed).payload, type=_Mark).purged


def can_go(status: Status) -> bool:
    """An agent that has not reported can still stand in the way: see agents.py."""
    is_over = status.result.status in ENDED and not (status.reviews or status.is_undoing)
    return status.purged or is_over


def size_of(record: SealedRecord) -> int:
    entries = [entry for entries in record.journals.values() for entry in entries]
    return sum(map(len, [record.status or b"", *record.blobs.values(), *entries]))


def logs_of(record: SealedRecord) -> list[str]:
    """The router's journal comes last, since a resumed purge finds the others through it."""
    task, journals = record.task, sorted(record.journals, key=lambda key: key[0] == ROUTER)
    return [
        routing.requests_subject(task),
        *(routing.journal_subject(actor, task, instance) for actor, instance in journals),
    ]


async def making_room(
    signed: SignedBus, tasks: Sequence[str], write: Callable[[], Awaitable[object]]
) -> None:
    """Write the tasks' tombstones. In a full store, delete enough of their records first.

    The status and the router's journal stay if they can: listings read the one, and the other
    refuses duplicates.
    """
    for spare in (True, False):
        try:
            await write()
            return
        except BusError as error:
            if error.code != "store_full":
                raise
        for task in tasks:
            record, topic = await read_record(signed, task), key_of(task)
            needed = blobs_named_in(record.status or b"")
            blobs = [(topic, name) for name in record.blobs.keys() - needed]
            await kept_results.forget(signed, task, kept_results.agents_in(record))
            # The logs go first, since the router's journal cannot name them without its blobs.
            await signed.bus.shred(Removal(logs=logs_of(record)[: -1 if spare else None]))
            await signed.bus.shred(Removal(blobs=blobs) if spare else Removal(topics=[topic]))
    await write()
