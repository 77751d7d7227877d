"""Removes the router's journals that belong to no one task, once they are old."""

from collections.abc import Callable
from typing import Any

from callboard.actors.router.notices import BreakerLog
from callboard.actors.router.quota import QuotaLedger, QuotaState
from callboard.actors.runtime.journal import CLOSED, Journal, JournalError
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import BusError, ConflictError, Removal
from callboard.contracts import routing
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import BREAKERS, QUOTA, ROUTER
from callboard.contracts.status import LATEST_COPY_SECONDS
from callboard.contracts.values import key_of
from callboard.contracts.versions import TooNewError


async def purge_breakers(signed: SignedBus, before: float) -> None:
    journal = Journal(signed, BreakerLog(), ROUTER, routing.BREAKERS_TASK, BREAKERS)
    if await close_if_idle(signed, journal, before, lambda _: False):
        await signed.bus.shred(Removal(topics=[key_of(journal.task)], logs=[journal.subject]))


async def purge_quotas(signed: SignedBus, before: float) -> None:
    """Remove the journals of periods that ended before then. Any other would be a refund."""
    prefix, suffix = f"journal.{ROUTER}", QUOTA
    for topic in await signed.bus.topics_with_log(prefix, suffix):
        subject = f"{prefix}.{topic}.{suffix}"
        if await _close_quota(signed, subject, before):
            await signed.bus.shred(Removal(topics=[topic], logs=[subject]))


async def _close_quota(signed: SignedBus, subject: str, before: float) -> bool:
    def may_be_drawn_on(state: QuotaState) -> bool:
        over_by = min(before, signed.bus.now() - LATEST_COPY_SECONDS)  # Clocks may disagree.
        return state.account is None or state.account.ends >= over_by

    last = await signed.bus.read_last(subject)
    if last is None or last.data == CLOSED:
        return last is not None
    try:
        entry = await signed.open_entry(last.data, ROUTER)
    except BusError:
        raise
    except CallboardError:
        return False  # It is damaged, or of a later release.
    journal = Journal(signed, QuotaLedger(), ROUTER, entry.task, QUOTA)
    return entry.time < before and await close_if_idle(signed, journal, before, may_be_drawn_on)


async def close_if_idle(
    signed: SignedBus, journal: Journal, before: float, is_busy: Callable[[Any], object]
) -> bool:
    """Close the journal if it is idle. Return whether this or an interrupted purge closed it."""
    last = await signed.bus.read_last(journal.subject)
    if last is None or last.data == CLOSED:
        return last is not None
    try:
        await journal.catch_up()
        if is_busy(journal.state) or journal.position != last.position:
            return False
        if (await signed.open_entry(last.data, ROUTER)).time >= before:
            return False
        await signed.bus.append(journal.subject, journal.position, CLOSED)
    except (ConflictError, JournalError, TooNewError):
        return False
    return True
