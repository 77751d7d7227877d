"""Deletes a journal that outlasts its tasks, while other processes may be using it.

A purge appends `CLOSED`, and then removes the journal. Whoever finds one left closed does the same.
"""

from collections.abc import Sequence

from callboard.bus.base import Bus, Removal

CLOSED = b'"This journal is being purged."'
"""No actor can read past it, so none appends."""
REMOVED_AT_ONCE = 256


async def remove_closed(
    bus: Bus, topic: str, subject: str, closed_at: int, logs: Sequence[str] = ()
) -> None:
    """Shred the journal with its blobs and status, and these other logs."""

    async def oldest() -> list[tuple[str, int]]:
        # By position, since another process may have finished, and the journal begun anew.
        page = await bus.read(subject, 0, REMOVED_AT_ONCE)
        return [(subject, at) for at, _ in page if at <= closed_at]

    if records := await oldest():
        await bus.shred(Removal(topics=[topic], logs=logs, statuses=[topic]))
    while records:
        await bus.shred(Removal(records=records))
        records = [] if (subject, closed_at) in records else await oldest()
