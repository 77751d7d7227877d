"""Removes the router's journals that belong to no one task, once they are old."""

from collections.abc import Callable
from typing import Any

from callboard.actors.router.notices import BreakerLog
from callboard.actors.router.quota import QuotaLedger, QuotaState
from callboard.actors.runtime.closed_journals import CLOSED, remove_closed
from callboard.actors.runtime.journal import Journal, JournalError
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import BusError, ConflictError, Removal
from callboard.contracts import routing
from callboard.contracts.entries import Entry
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import BREAKERS, QUOTA, ROUTER
from callboard.contracts.schedules import SCHEDULE
from callboard.contracts.status import LATEST_COPY_SECONDS
from callboard.contracts.values import key_of
from callboard.contracts.versions import TooNewError

TRIMMED_AT_ONCE = 256


async def purge_breakers(signed: SignedBus, before: float) -> None:
    journal = Journal(signed, BreakerLog(), ROUTER, routing.BREAKERS_TASK, BREAKERS)
    if closed_at := await close_if_idle(signed, journal, before, lambda _: False):
        await remove_closed(signed.bus, key_of(journal.task), journal.subject, closed_at)


async def purge_quotas(signed: SignedBus, before: float) -> None:
    """Remove the journals of periods that ended before then. Any other would be a refund."""
    prefix, suffix = f"journal.{ROUTER}", QUOTA
    for topic in await signed.bus.topics_with_log(prefix, suffix):
        subject = f"{prefix}.{topic}.{suffix}"
        if closed_at := await _close_quota(signed, subject, before):
            await remove_closed(signed.bus, topic, subject, closed_at)


async def trim_schedules(signed: SignedBus) -> None:
    """Remove the entries that no replay reads. The last ones stay, even if the schedule is gone."""
    prefix = f"journal.{ROUTER}"
    for topic in await signed.bus.topics_with_log(prefix, SCHEDULE):
        subject = f"{prefix}.{topic}.{SCHEDULE}"
        last = await signed.bus.read_last(subject)
        entry = await _open_if_sound(signed, last.data) if last else None
        while entry and entry.replay_from:
            page = await signed.bus.read(subject, 0, TRIMMED_AT_ONCE)
            old = [(subject, at) for at, _ in page if at <= entry.replay_from]
            if not old:
                break
            await signed.bus.shred(Removal(records=old))


async def _open_if_sound(signed: SignedBus, sealed: bytes) -> Entry | None:
    try:
        return await signed.open_entry(sealed, ROUTER)
    except BusError:
        raise
    except CallboardError:
        return None  # It is damaged, or of a later release.


async def _close_quota(signed: SignedBus, subject: str, before: float) -> int | None:
    def may_be_drawn_on(state: QuotaState) -> bool:
        over_by = min(before, signed.bus.now() - LATEST_COPY_SECONDS)  # Clocks may disagree.
        return state.account is None or state.account.ends >= over_by

    last = await signed.bus.read_last(subject)
    if last is None or last.data == CLOSED:
        return last.position if last else None
    if not (entry := await _open_if_sound(signed, last.data)) or entry.time >= before:
        return None
    journal = Journal(signed, QuotaLedger(), ROUTER, entry.task, QUOTA)
    return await close_if_idle(signed, journal, before, may_be_drawn_on)


async def close_if_idle(
    signed: SignedBus, journal: Journal, before: float, is_busy: Callable[[Any], object]
) -> int | None:
    """Close the journal if it is idle. Return where this or an interrupted purge closed it."""
    last = await signed.bus.read_last(journal.subject)
    if last is None or last.data == CLOSED:
        return last.position if last else None
    try:
        await journal.catch_up()
        if is_busy(journal.state) or journal.position != last.position:
            return None
        if (await signed.open_entry(last.data, ROUTER)).time >= before:
            return None
        return await signed.bus.append(journal.subject, journal.position, CLOSED)
    except (ConflictError, JournalError, TooNewError):
        return None
