"""`purge --older-than`: removes old tasks from the store, and leaves a tombstone for each.

It is quicker than an erasure, and less thorough: it does not overwrite the tasks that it deletes,
and leaves tools' data and the history of a session that is still in use.
"""

from contextlib import suppress
from functools import partial

import msgspec

from callboard._tasks.service import TaskService
from callboard.actors.router.erasure import tombstones
from callboard.actors.router.erasure.journals import (
    close_if_idle,
    purge_breakers,
    purge_quotas,
    trim_schedules,
)
from callboard.actors.router.erasure.sessions import expects_task
from callboard.actors.router.session.behaviour import Session
from callboard.actors.runtime import kept_results
from callboard.actors.runtime.closed_journals import remove_closed
from callboard.actors.runtime.journal import Journal
from callboard.actors.runtime.records import read_record
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.concurrency import all_of
from callboard.contracts import routing
from callboard.contracts.messages import ROUTER, SESSION
from callboard.contracts.signals import DeadLetter
from callboard.contracts.status import ENDED, PURGING, Purged, Status
from callboard.contracts.values import key_of
from callboard.contracts.versions import TooNewError

AT_ONCE = 32


async def purge(tasks: TaskService, before: float, *, dry_run: bool) -> Purged:
    signed, batch, sizes, chosen = tasks.connection.signed, list[Status](), list[int](), 0
    tasks.access.require("purge_all")

    async def measure(status: Status) -> tuple[Status, list[str], set[str]] | None:
        with suppress(TooNewError):
            record = await read_record(signed, status.task, whole=True)
            sizes.append(tombstones.size_of(record))
            agents = kept_results.agents_in(record)
            return tombstones.tombstone_of(status), tombstones.logs_of(record), agents
        return None

    async def remove_batch() -> None:
        found = list(filter(None, await all_of(*map(measure, batch))))
        batch.clear()
        if not dry_run:
            stones = [stone for stone, _, _ in found]
            bury = partial(_bury, signed, stones)
            await tombstones.making_room(signed, [stone.task for stone in stones], bury)
            await all_of(*(_remove(signed, stone.task, logs, who) for stone, logs, who in found))
            await all_of(*(_finish(signed, stone, before) for stone in stones))

    async for status in signed.statuses([PURGING, *ENDED, *(f"{state}+" for state in ENDED)]):
        if status.purged or status.updated_at < before:
            chosen += 1
            # Only an erasure takes the work of an agent that is gone out of its inbox.
            has_reported = status.purged or status.is_at_rest
            batch += [status] if has_reported and tombstones.can_go(status) else []
        if len(batch) == AT_ONCE:
            await remove_batch()
    await remove_batch()
    if not dry_run:
        await purge_breakers(signed, before)
        await purge_quotas(signed, before)
        await trim_schedules(signed)
        for actor in tasks.deployment.actors:
            await _purge_dead_letters(signed, actor, before)
    return Purged(len(sizes), sum(sizes), chosen - len(sizes))


async def _remove(signed: SignedBus, task: str, logs: list[str], agents: set[str]) -> None:
    await kept_results.forget(signed, task, agents)
    await signed.bus.erase(key_of(task), logs)


async def _bury(signed: SignedBus, stones: list[Status]) -> None:
    async def bury(stone: Status) -> None:
        purging = signed.latest(stone, tombstones.PURGING_VERSION, {})._replace(label=PURGING)
        await signed.bus.append(routing.tombstone_subject(stone.task), None, purging.data)
        await signed.bus.put_status(purging)

    await all_of(*map(bury, stones))


async def _finish(signed: SignedBus, stone: Status, before: float) -> None:
    """The tombstone names its session, so that `purge --session` can erase what this leaves."""
    if stone.session is not None:
        await _purge_session(signed, stone, stone.session, before)
    await signed.bus.put_status(signed.latest(stone, tombstones.PURGED_VERSION, {}))


async def _purge_session(signed: SignedBus, stone: Status, session: str, before: float) -> None:
    """Erase the session's journal if it has been idle since `before`."""
    task = routing.session_task(session, stone.tenant)
    journal = Journal(signed, Session(), ROUTER, task, SESSION)
    expects = await expects_task(signed, session, stone.tenant)
    if closed_at := await close_if_idle(signed, journal, before, lambda s: expects or s.members):
        order = routing.session_log_subject(session, stone.tenant)
        await remove_closed(signed.bus, key_of(task), journal.subject, closed_at, [order])


async def _purge_dead_letters(signed: SignedBus, actor: str, before: float) -> None:
    subject = routing.dead_letters_subject(actor)
    last = await signed.bus.read_last(subject)
    if last and msgspec.json.decode(last.data, type=DeadLetter).time < before:
        await signed.bus.erase("_none", [subject])
