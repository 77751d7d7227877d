"""The team's metrics as they stand, read from the bus alone, so any process can serve them."""

import asyncio
from collections.abc import Collection, Iterator, Sequence

from callboard.actors.runtime.presence import latest_beats, live_replicas
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import Bus, BusError
from callboard.contracts.messages import WATCHDOG
from callboard.contracts.routing import LANES, dead_letters_subject
from callboard.contracts.signals import Breakers, Heartbeat, Signal
from callboard.observability import metrics
from callboard.observability.metrics import Sample

WAITING_TASKS_COUNTED = 10_000
_STATE_NUMBERS = {"closed": 0, "half_open": 1, "open": 2}


async def read_metrics(
    signed: SignedBus, actors: Sequence[str], flows: Collection[str]
) -> list[Sample]:
    bus, signals = signed.bus, await signed.current_signals("beat", "breakers")
    now = bus.now()
    samples = [*_from_heartbeats(signals, actors, flows, now), *_breakers(signals, now)]
    samples.append(Sample(metrics.WAITING_APPROVALS, {}, await _waiting(signed), now))
    for pair in await asyncio.gather(*(_inbox(bus, actor, now) for actor in actors)):
        samples += pair
    return samples


def _from_heartbeats(
    signals: list[Signal], actors: Sequence[str], flows: Collection[str], now: float
) -> Iterator[Sample]:
    for signal, beat in latest_beats(signals):
        if signal.sender in actors:
            yield from metrics.samples_of(signal, beat, flows)
    for actor in actors:
        replicas = len(live_replicas(signals, actor, now))
        yield Sample(metrics.REPLICAS, {"actor": actor}, replicas, now)


def _breakers(signals: list[Signal], now: float) -> Iterator[Sample]:
    """As the actors see them: closed, unless the watchdog's latest word says otherwise."""
    used: dict[str, str] = {}
    view = Breakers()
    for signal in signals:
        if isinstance(signal.notice, Heartbeat):
            used |= {outcome.breaker: "closed" for outcome in signal.notice.outcomes}
        elif isinstance(signal.notice, Breakers) and signal.sender == WATCHDOG:
            view = signal.notice
    for name, state in sorted({**used, **view.states}.items()):
        yield Sample(metrics.BREAKER_STATE, {"breaker": name}, _STATE_NUMBERS[state], now)


async def _waiting(signed: SignedBus) -> int:
    statuses = signed.statuses(["waiting+", "running+"], WAITING_TASKS_COUNTED)
    return sum({each.task: len(each.result.waiting_for) async for each in statuses}.values())


async def _inbox(bus: Bus, actor: str, now: float) -> list[Sample]:
    try:
        queued = sum([(await bus.depth(actor, lane)).ready for lane in LANES])
    except BusError:
        # The roster keeps agents that have left the team, and NATS refuses their inboxes.
        return []
    letters = len(await bus.read(dead_letters_subject(actor)))
    return [
        Sample(metrics.QUEUE_DEPTH, {"actor": actor}, queued, now),
        Sample(metrics.DEAD_LETTERS, {"actor": actor}, letters, now),
    ]
