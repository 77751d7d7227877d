"""The router's chores: finishing interrupted erasures, and applying `retention`.

A tombstone outlasts its task's data by the retention, and by at least `LATEST_COPY_SECONDS`. It
also stays while any inbox holds a message from that time, which could be a duplicate.
"""

import asyncio
import logging
import random
from contextlib import aclosing

from callboard.actors.definition import Definition
from callboard.actors.index.builder import keep_usage
from callboard.actors.router.erasure import copies
from callboard.actors.router.erasure.choosing import oldest_first, without_text
from callboard.actors.router.erasure.eraser import Eraser
from callboard.actors.router.erasure.journals import purge_breakers, purge_quotas, trim_schedules
from callboard.actors.router.erasure.tenants import forget_names
from callboard.actors.router.erasure.tombstones import can_go
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import Bus, Removal
from callboard.contracts import routing
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import WATCHDOG
from callboard.contracts.status import LATEST_COPY_SECONDS, Status
from callboard.contracts.values import key_of

RESUME_SECONDS = 30.0
LONGEST_PAUSE_SECONDS = 3600.0
MOST_AT_ONCE = 20_000
CLOCK_SKEW_SECONDS = 60.0
log = logging.getLogger("callboard.runtime")


async def keep_finishing(signed: SignedBus, team: Definition) -> None:
    """Finish the erasures that were begun before this router started, or that have stalled."""
    seen = None
    while True:
        try:
            last = await signed.bus.read_last(routing.erasures_subject())
            if last and seen in (None, last.position):
                await Eraser(signed, team).finish()
            seen = last.position if last else 0
        except CallboardError as error:
            log.error("A purge is not finished, and will be tried again. %s", error.message)
        await asyncio.sleep(RESUME_SECONDS)


async def keep_expiring(signed: SignedBus, team: Definition, retention: float) -> None:
    while True:
        try:
            while await expire(signed, team, retention):
                pass
        except CallboardError as error:
            log.error("`retention` is behind, and will be tried again. %s", error.message)
        # At random, so that replicas seldom do the same work.
        pause = min(max(retention / 20, 1), LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(pause * random.uniform(0.5, 1))


async def expire(signed: SignedBus, team: Definition, retention: float) -> bool:
    """Erase what is older than the retention, and return whether there may be more."""
    bus, eraser = signed.bus, Eraser(signed, team)
    before = bus.now() - retention
    tasks, stones = await _older_than(signed, before)
    purged = await eraser.erase(tasks, idle_before=before)
    quiet_since = await _oldest_message(bus, eraser.actors) - LATEST_COPY_SECONDS if stones else 0
    expired = [stone for stone in stones if (stone.erased_at or 0) < quiet_since]
    if topics := [stone.task for stone in expired]:
        await keep_usage(signed)
        # The status goes last: it keeps clients from using the id, and the next round finds it.
        logs = list(map(routing.tombstone_subject, topics))
        await bus.shred(Removal(logs=logs, statuses=list(map(key_of, topics))))
        await forget_names(signed, {stone.tenant for stone in expired if stone.tenant})
    letters = await copies.shred_dead_letters(bus, eraser.actors, lambda each: each.time < before)
    await purge_breakers(signed, before)
    await purge_quotas(signed, before)
    await trim_schedules(signed)
    if len(tasks) > purged.kept or topics or letters:
        await eraser.finish()
        facts = {"tasks": purged.tasks, "tombstones": len(topics), "dead_letters": letters}
        log.info("Purged for retention", extra={"facts": facts})
    return MOST_AT_ONCE in (len(tasks) - purged.kept, len(topics))


async def _older_than(signed: SignedBus, before: float) -> tuple[list[Status], list[Status]]:
    """Return the finished tasks that last changed before then, and the tombstones as old."""
    tasks, stones = list[Status](), list[Status]()
    async with aclosing(oldest_first(signed)) as statuses:
        async for status in statuses:
            changed_at = status.erased_at or status.updated_at
            # Statuses are in order of time only as far as the routers' clocks agree.
            if changed_at > before + CLOCK_SKEW_SECONDS or len(tasks) == MOST_AT_ONCE:
                break
            if changed_at >= before or not can_go(status):
                continue
            if status.erased_at is None:
                tasks.append(without_text(status))
            elif len(stones) < MOST_AT_ONCE:
                stones.append(status)
    return tasks, stones


async def _oldest_message(bus: Bus, actors: list[str]) -> float:
    """Return when the oldest waiting message was made. The watchdog's start nothing."""
    times = [bus.now()]
    for actor in (each for each in actors if each != WATCHDOG):
        for lane in routing.LANES:
            for sealed in await bus.peek(actor, lane, 1):
                times.append(((summary := copies.summary_of(sealed)) and summary.time) or 0)
    return min(times)
