"""Reads everything that is stored about a task, still sealed."""

import re

from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import BusError
from callboard.bus.concurrency import all_of
from callboard.contracts.entries import SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, TASK, WATCHDOG
from callboard.contracts.routing import journal_subject
from callboard.contracts.values import key_of
from callboard.contracts.versions import TooNewError

# Blob names are matched in the raw bytes, so that a damaged entry does not hide its blobs.
_BLOB = re.compile(rb'"blob\\?":\\?"([0-9a-f]{32})')


def blobs_named_in(data: bytes) -> set[str]:
    return {name.decode() for name in _BLOB.findall(data)}


async def read_record(signed: SignedBus, task: str, *, whole: bool = False) -> SealedRecord:
    """Return the task's record, including any damaged parts, for `verify` to report.

    An entry of a later release may name journals that this one cannot find. With `whole`, that
    raises TooNewError.
    """
    record = SealedRecord(signed.keys.team, task, await signed.bus.get_status(key_of(task)))
    blobs = blobs_named_in(record.status or b"")

    async def read(actor: str, instance: str) -> set[tuple[str, str]]:
        stored = [data for _, data in await signed.bus.read(journal_subject(actor, task, instance))]
        record.journals[actor, instance] = stored
        addressed = set()
        for sealed in stored:
            blobs.update(blobs_named_in(sealed))
            try:
                entry = await signed.open_entry(sealed, actor)
            except BusError:
                raise
            except CallboardError as error:
                if whole and isinstance(error, TooNewError):
                    raise
                continue
            blobs.update(entry.refs)
            if entry.heard and entry.heard.proof:
                blobs.update(blobs_named_in(entry.heard.proof.encode()))
            addressed |= {(said.receiver, said.step) for said in entry.said}
        return addressed

    others = sorted(key for key in await read(ROUTER, TASK) if key[0] not in (ROUTER, WATCHDOG))
    for start in range(0, len(others), 32):
        await all_of(*(read(*key) for key in others[start : start + 32]))
    for name in sorted(blobs):
        if (data := await signed.bus.get_blob(key_of(task), name)) is not None:
            record.blobs[name] = data
    return record
