"""Deletes a journal that outlasts its tasks, while other processes may be using it.

A purge appends `CLOSED`, and then removes the journal. Whoever finds one left closed does the same.
"""

from collections.abc import Sequence

from callboard.bus.base import Bus, Removal
from callboard.contracts.values import key_of

CLOSED = b'"This journal is being purged."'
"""No actor can read past it, so none appends."""


async def remove_closed(
    bus: Bus, task: str, subject: str, closed_at: int, logs: Sequence[str] = ()
) -> None:
    """Shred the journal with its blobs and status, and these other logs."""
    # By position, since another process may have finished, and the journal begun anew.
    if records := [at for at, _ in await bus.read(subject) if at <= closed_at]:
        topics = [key_of(task)]
        await bus.shred(Removal(topics=topics, logs=logs, statuses=topics))
        await bus.shred(Removal(records=[(subject, at) for at in records]))
