"""How a team is doing: its actors, queues, breakers, dead letters and overdue tasks."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from callboard._tasks.service import TaskService
from callboard.actors.definition import Definition
from callboard.actors.runtime.presence import latest_beats, live_replicas
from callboard.actors.runtime.signed_bus import BadMessageError, SignedBus
from callboard.actors.watchdog.monitor import HeartbeatMonitor
from callboard.bus.base import Bus, BusError
from callboard.contracts.base import Frozen
from callboard.contracts.messages import ROUTER, WATCHDOG
from callboard.contracts.routing import LANES, dead_letters_subject
from callboard.contracts.signals import Breakers, BreakerState, DeadLetter, Heartbeat, Signal
from callboard.contracts.status import Status
from callboard.contracts.versions import VERSION, TooNewError

LATEST_DEAD_LETTERS = 20
LATE_SECONDS = 5.0
PROBE_SECONDS = 3.0
OLDEST_EXAMINED = 20
"""How many messages of a lane are read. A postponed one keeps its place, so is soon oldest."""


class Upgrade(Frozen, frozen=True, omit_defaults=False):
    actor: str
    reads: int
    """The highest format version that a running replica reads; with none, this process."""
    needs: int
    message: str


class ActorHealth(Frozen, frozen=True, omit_defaults=False):
    name: str
    replicas: int
    busy: int
    queued: int
    """Messages that no replica has taken yet."""
    dead_letters: int
    last_seen: float | None

    @property
    def is_stuck(self) -> bool:
        """Whether work waits for it with no replica running. The watchdog's inbox can wait."""
        return bool(self.queued) and not self.replicas and self.name != WATCHDOG


class OverdueTask(Frozen, frozen=True, omit_defaults=False):
    id: str
    seconds: float
    reason: str


class Health(Frozen, frozen=True, omit_defaults=False):
    ok: bool
    """False if work waits for a replica or an upgrade, a breaker is open or a task is overdue."""
    actors: list[ActorHealth]
    breakers: dict[str, BreakerState]
    """The breakers that are not closed."""
    dead_letters: list[DeadLetter]
    overdue: list[OverdueTask]
    upgrades: list[Upgrade]


async def health_of(tasks: TaskService) -> Health:
    tasks.access.require_if_remote("monitor")
    signed, deployment = tasks.connection.signed, tasks.deployment
    signals, now = await signed.current_signals("beat", "breakers"), signed.bus.now()
    seen = await asyncio.gather(*(_actor(signed.bus, a, signals, now) for a in deployment.actors))
    letters = sorted((letter for _, own in seen for letter in own), key=lambda letter: -letter.time)
    rows, breakers = [row for row, _ in seen], _breakers(deployment.definition, signals, now)
    overdue = await _overdue(tasks, {row.name for row in rows if not row.replicas}, now)
    needed = [await _upgrade(signed, a, live_replicas(signals, a, now)) for a in deployment.actors]
    upgrades = list(filter(None, needed))
    stuck = any(row.is_stuck for row in rows)
    ok = not (stuck or overdue or upgrades or "open" in breakers.values())
    return Health(ok, rows, breakers, letters[:LATEST_DEAD_LETTERS], overdue, upgrades)


async def bus_answers(tasks: TaskService) -> bool:
    with suppress(BusError, TimeoutError):
        async with asyncio.timeout(PROBE_SECONDS):
            await tasks.connection.bus.get_status("_probe")
        return True
    return False


async def _actor(
    bus: Bus, name: str, signals: list[Signal], now: float
) -> tuple[ActorHealth, list[DeadLetter]]:
    alive = live_replicas(signals, name, now)
    queued = sum([(await bus.depth(name, lane)).ready for lane in LANES])
    records = await bus.read(dead_letters_subject(name))
    letters = [msgspec.json.decode(r.data, type=DeadLetter) for r in records[-LATEST_DEAD_LETTERS:]]
    last_seen = max((s.time for s, _ in latest_beats(signals) if s.sender == name), default=None)
    busy = sum(beat.busy for beat in alive)
    return ActorHealth(name, len(alive), busy, queued, len(records), last_seen), letters


def _breakers(definition: Definition, signals: list[Signal], now: float) -> dict[str, BreakerState]:
    """Return the watchdog's breaker states or, if none is running, derive them from heartbeats."""
    for signal in reversed(signals):
        if signal.sender == WATCHDOG and isinstance(signal.notice, Breakers):
            return signal.notice.states
    monitor = HeartbeatMonitor(definition, now)
    for signal in signals:
        monitor.record(signal, now)
    return monitor.view(now, now).states


async def _overdue(tasks: TaskService, absent: set[str], now: float) -> list[OverdueTask]:
    silence = tasks.deployment.definition.spec.silence
    statuses = tasks.listing.active_statuses()
    return [task async for each in statuses if (task := _as_overdue(each, silence, absent, now))]


def _as_overdue(status: Status, silence: float, absent: set[str], now: float) -> OverdueTask | None:
    """A task is overdue if nothing can advance it, and not if it is merely slow."""
    if status.due is not None and now - status.due > LATE_SECONDS:
        return OverdueTask(status.task, now - status.due, "Its deadline or a timeout has passed.")
    idle = now - status.updated_at
    if status.result.status == "running" and not status.behind and idle > silence and absent:
        reason = f"No progress, and no replica of {', '.join(sorted(absent))}."
        return OverdueTask(status.task, idle, reason)
    return None


async def _upgrade(signed: SignedBus, actor: str, replicas: Sequence[Heartbeat]) -> Upgrade | None:
    reads = max((replica.reads for replica in replicas), default=VERSION)
    needs = max((replica.needs for replica in replicas), default=0)
    # The first release's heartbeats do not say what it has postponed, so look in its inbox.
    if reads < VERSION or (actor == ROUTER and not replicas):
        with suppress(BusError):  # With NATS permissions, only the router's inbox can be read.
            needs = max(needs, await _highest_waiting(signed, actor))
    if needs <= reads:
        return None
    message = (
        f"Work for {actor} has format version {needs}, and {actor} reads up to {reads}. "
        f"Upgrade callboard where {actor} runs. Nothing is lost: the work waits until then."
    )
    return Upgrade(actor, reads, needs, message)


async def _highest_waiting(signed: SignedBus, actor: str) -> int:
    versions = [0]
    for lane in LANES:
        for sealed in await signed.bus.peek(actor, lane, OLDEST_EXAMINED):
            try:
                versions.append((await signed.open_message(sealed, actor)).version)
            except TooNewError as error:
                versions.append(error.needs)
            except BadMessageError:
                continue
    return max(versions)
