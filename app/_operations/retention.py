"""Removes finished tasks. A tombstone stays, so that a late duplicate cannot start one again."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from callboard._tasks.service import TaskService
from callboard.actors.index.builder import keep_usage
from callboard.actors.router.notices import BreakerLog
from callboard.actors.router.session import Session
from callboard.actors.runtime.journal import Journal, JournalError
from callboard.actors.runtime.records import read_record
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import ConflictError
from callboard.contracts import routing
from callboard.contracts.entries import SealedRecord
from callboard.contracts.messages import BREAKERS, ROUTER, SESSION
from callboard.contracts.signals import DeadLetter
from callboard.contracts.status import ENDED, PURGING, Result, Status
from callboard.contracts.values import key_of
from callboard.contracts.versions import TooNewError

AT_ONCE = 32
_LAST_VERSION = 2**53
_ERASING = b'"This journal is being purged."'


@dataclass
class Purged:
    tasks: int = 0
    bytes: int = 0
    """The size of their journals, statuses and blobs."""
    kept: int = 0
    """Old finished tasks that were kept for an unreported agent, open review or newer format."""


async def purge(tasks: TaskService, before: float, *, dry_run: bool) -> Purged:
    signed, totals, batch = tasks.connection.signed, Purged(), list[Status]()
    tasks.access.require("purge_all")

    async def remove(status: Status) -> None:
        try:
            record = await (
                read_record(signed, status.task, whole=True)
                if dry_run
                else purge_task(signed, status, before)
            )
        except TooNewError:
            totals.kept += 1
            return
        parts = [record.status or b"", *record.blobs.values()]
        parts += [entry for entries in record.journals.values() for entry in entries]
        totals.tasks, totals.bytes = totals.tasks + 1, totals.bytes + sum(map(len, parts))

    if not dry_run:
        await keep_usage(signed)
    labels = [PURGING, *ENDED, *(f"{state}+" for state in ENDED)]
    async for status in signed.statuses(labels):
        if not status.purged and status.updated_at >= before:
            continue
        if status.open_assignments or status.reviews:
            totals.kept += 1
            continue
        batch.append(status)
        if len(batch) == AT_ONCE:
            await asyncio.gather(*map(remove, batch))
            batch.clear()
    await asyncio.gather(*map(remove, batch))
    if not dry_run:
        await _purge_breakers(signed, before)
        for actor in tasks.deployment.actors:
            await _purge_dead_letters(signed, actor, before)
    return totals


async def purge_task(
    signed: SignedBus, status: Status, before: float = float("inf")
) -> SealedRecord:
    """Replace the task with a tombstone, and return the record that was removed."""
    task, result = status.task, status.result
    record = await read_record(signed, task, whole=True)
    tombstone = replace(
        status,
        result=Result(id=task, status=result.status, usage=result.usage, trace_id=result.trace_id),
        reviews=[],
        receipts={},
        spent=(),
        purged=True,
    )
    purging = signed.latest(tombstone, _LAST_VERSION - 1, {})._replace(label=PURGING)
    await signed.bus.append(routing.tombstone_subject(task), None, purging.data)
    await signed.bus.put_status(purging)
    # Erase the router's journal last, since a resumed purge finds the others through it.
    others = [routing.journal_subject(a, task, i) for a, i in record.journals if a != ROUTER]
    own = [routing.journal_subject(a, task, i) for a, i in record.journals if a == ROUTER]
    await signed.bus.erase(key_of(task), [routing.requests_subject(task), *others, *own])
    if status.session is not None:
        await _purge_session(signed, status.session, status.tenant, before)
    await signed.bus.put_status(signed.latest(replace(tombstone, session=None), _LAST_VERSION, {}))
    return record


async def _purge_session(
    signed: SignedBus, session: str, tenant: str | None, before: float
) -> None:
    """Erase a session's journal, which holds its history, if it has been idle since `before`."""
    journal = Journal(signed, Session(), ROUTER, routing.session_task(session, tenant), SESSION)
    if await _close_if_idle(signed, journal, before, lambda state: state.current or state.queue):
        subjects = [routing.session_log_subject(session, tenant), journal.subject]
        await signed.bus.erase(key_of(journal.task), subjects)


async def _purge_breakers(signed: SignedBus, before: float) -> None:
    journal = Journal(signed, BreakerLog(), ROUTER, routing.BREAKERS_TASK, BREAKERS)
    if await _close_if_idle(signed, journal, before, lambda _: False):
        await signed.bus.erase(key_of(journal.task), [journal.subject])


async def _close_if_idle(
    signed: SignedBus, journal: Journal, before: float, is_busy: Callable[[Any], object]
) -> bool:
    """Close the journal if it is idle.

    Return whether this or an interrupted purge has closed it.
    """
    last = await signed.bus.read_last(journal.subject)
    if last is None or last.data == _ERASING:
        return last is not None
    try:
        await journal.catch_up()
        if is_busy(journal.state) or journal.position != last.position:
            return False
        if (await signed.open_entry(last.data, ROUTER)).time >= before:
            return False
        # A router cannot read past this marker, so it cannot append to the journal being erased.
        await signed.bus.append(journal.subject, journal.position, _ERASING)
    except (ConflictError, JournalError, TooNewError):
        return False
    return True


async def _purge_dead_letters(signed: SignedBus, actor: str, before: float) -> None:
    subject = routing.dead_letters_subject(actor)
    last = await signed.bus.read_last(subject)
    if last and msgspec.json.decode(last.data, type=DeadLetter).time < before:
        await signed.bus.erase("_none", [subject])
