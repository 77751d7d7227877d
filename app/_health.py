"""How a team is doing: its actors, queues, breakers, dead letters and overdue tasks."""

import asyncio
from collections.abc import Sequence

import msgspec

from callboard._client import Client
from callboard._listing import examine
from callboard._upgrades import Upgrade, upgrade_for
from callboard.actors.definition import Definition
from callboard.actors.runtime.presence import ALIVE_SECONDS
from callboard.actors.watchdog.lookout import Lookout
from callboard.contracts.base import Frozen
from callboard.contracts.messages import WATCHDOG
from callboard.contracts.routing import LANES, dead_letters_subject
from callboard.contracts.signals import Breakers, BreakerState, DeadLetter, Heartbeat, Signal
from callboard.contracts.status import Status

LATEST_DEAD_LETTERS = 20
STATUSES_EXAMINED = 1000
LATE_SECONDS = 5.0


class ActorHealth(Frozen, frozen=True, omit_defaults=False):
    name: str
    replicas: int
    busy: int
    queued: int
    """Messages that no replica has taken yet."""
    dead_letters: int
    last_seen: float | None


class OverdueTask(Frozen, frozen=True, omit_defaults=False):
    id: str
    seconds: float
    reason: str


class Health(Frozen, frozen=True, omit_defaults=False):
    ok: bool
    """False if work waits for a replica or an upgrade, a breaker is open or a task is overdue."""
    actors: list[ActorHealth]
    breakers: dict[str, BreakerState]
    """Those that are not closed."""
    dead_letters: list[DeadLetter]
    overdue: list[OverdueTask]
    upgrades: list[Upgrade]


async def health_of(client: Client, definition: Definition, actors: Sequence[str]) -> Health:
    signals = await _current_signals(client)
    now = client._desk.bus.now()
    seen = await asyncio.gather(*(_actor(client, name, signals, now) for name in actors))
    letters = sorted((letter for _, own in seen for letter in own), key=lambda letter: -letter.time)
    rows, breakers = [row for row, _ in seen], _breakers(definition, signals, now)
    overdue = await _overdue(
        client, definition, {row.name for row in rows if not row.replicas}, now
    )
    stuck = any(row.queued and not row.replicas for row in rows if row.name != WATCHDOG)
    post = client._desk.post
    needed = [await upgrade_for(post, name, _alive(name, signals, now)) for name in actors]
    upgrades = [upgrade for upgrade in needed if upgrade]
    ok = not (stuck or overdue or upgrades or "open" in breakers.values())
    return Health(ok, rows, breakers, letters[:LATEST_DEAD_LETTERS], overdue, upgrades)


async def _current_signals(client: Client) -> list[Signal]:
    post, heard = client._desk.post, list[bytes]()
    async with post.bus.listen("beat", heard.append), post.bus.listen("breakers", heard.append):
        signals = [signal for sealed in heard if (signal := post.open_signal(sealed))]
    return sorted(signals, key=lambda signal: signal.time)


def _latest_beats(name: str, signals: list[Signal]) -> list[tuple[float, Heartbeat]]:
    beats = {
        signal.replica: (signal.time, signal.notice)
        for signal in signals
        if signal.sender == name and isinstance(signal.notice, Heartbeat)
    }
    return list(beats.values())


def _alive(name: str, signals: list[Signal], now: float) -> list[Heartbeat]:
    beats = _latest_beats(name, signals)
    return [beat for time, beat in beats if not beat.leaving and now - time < ALIVE_SECONDS]


async def _actor(
    client: Client, name: str, signals: list[Signal], now: float
) -> tuple[ActorHealth, list[DeadLetter]]:
    bus = client._desk.bus
    alive = _alive(name, signals, now)
    queued = sum([(await bus.depth(name, lane)).ready for lane in LANES])
    records = await bus.read(dead_letters_subject(name))
    letters = [msgspec.json.decode(r.data, type=DeadLetter) for r in records[-LATEST_DEAD_LETTERS:]]
    last_seen = max((time for time, _ in _latest_beats(name, signals)), default=None)
    busy = sum(beat.busy for beat in alive)
    return ActorHealth(name, len(alive), busy, queued, len(records), last_seen), letters


def _breakers(definition: Definition, signals: list[Signal], now: float) -> dict[str, BreakerState]:
    """The watchdog's word; or, with none running, what the next one will work out."""
    for signal in reversed(signals):
        if signal.sender == WATCHDOG and isinstance(signal.notice, Breakers):
            return signal.notice.states
    lookout = Lookout(definition, now)
    for signal in signals:
        lookout.hear(signal, now)
    return lookout.view(now).states


async def _overdue(
    client: Client, definition: Definition, absent: set[str], now: float
) -> list[OverdueTask]:
    found: dict[str, OverdueTask] = {}
    # Apart, because tasks with questions have an index, which finds them however old they are.
    for labels in (["running"], ["running+", "waiting+"]):
        async for _, status in examine(client._desk.post, labels, STATUSES_EXAMINED):
            if status and (task := _as_overdue(status, definition.spec.silence, absent, now)):
                found[task.id] = task
    return list(found.values())


def _as_overdue(status: Status, silence: float, absent: set[str], now: float) -> OverdueTask | None:
    """A task that is only slow is not overdue. One that nothing can move is."""
    if status.due is not None and now - status.due > LATE_SECONDS:
        return OverdueTask(status.task, now - status.due, "Its deadline or a timeout has passed.")
    idle = now - status.updated_at
    if status.result.status == "running" and not status.behind and idle > silence and absent:
        reason = f"No progress, and no replica of {', '.join(sorted(absent))}."
        return OverdueTask(status.task, idle, reason)
    return None
