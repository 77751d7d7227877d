"""The team's metrics as they stand, read from the bus alone, so any process can serve them."""

import asyncio
from collections.abc import Collection, Iterator, Sequence

from callboard.actors.runtime.post import Post
from callboard.actors.runtime.presence import ALIVE_SECONDS
from callboard.bus.base import Bus, BusError
from callboard.contracts.messages import WATCHDOG
from callboard.contracts.routing import LANES, dead_letters_subject
from callboard.contracts.signals import Breakers, Heartbeat, Signal
from callboard.observability import metrics
from callboard.observability.metrics import Sample

PAGE = 200
WAITING_TASKS_COUNTED = 10_000
_STATE_NUMBERS = {"closed": 0, "half_open": 1, "open": 2}


async def read_metrics(post: Post, actors: Sequence[str], flows: Collection[str]) -> list[Sample]:
    bus, heard = post.bus, list[bytes]()
    async with bus.listen("beat", heard.append), bus.listen("breakers", heard.append):
        signals = [signal for sealed in heard if (signal := post.open_signal(sealed))]
    signals.sort(key=lambda signal: signal.time)
    now = bus.now()
    samples = [*_from_heartbeats(signals, actors, flows, now), *_breakers(signals, now)]
    samples.append(Sample(metrics.WAITING_APPROVALS, {}, await _waiting(post), now))
    for pair in await asyncio.gather(*(_inbox(bus, actor, now) for actor in actors)):
        samples += pair
    return samples


def _from_heartbeats(
    signals: list[Signal], actors: Sequence[str], flows: Collection[str], now: float
) -> Iterator[Sample]:
    alive = dict.fromkeys(actors, 0)
    latest = {
        (signal.sender, signal.replica): (signal, signal.notice)
        for signal in signals
        if signal.sender in alive and isinstance(signal.notice, Heartbeat)
    }
    for signal, beat in latest.values():
        alive[signal.sender] += not beat.leaving and now - signal.time < ALIVE_SECONDS
        yield from metrics.samples_of(signal, beat, flows)
    for actor, replicas in alive.items():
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


async def _waiting(post: Post) -> int:
    questions: dict[str, int] = {}
    before = None
    while len(questions) < WAITING_TASKS_COUNTED:
        page = await post.bus.list_status(["waiting+", "running+"], PAGE, before)
        for record in page:
            status = await post.open_status(record.data)
            questions[status.task] = len(status.result.waiting_for)
        if len(page) < PAGE:
            break
        before = page[-1].position
        await asyncio.sleep(0)  # Checking signatures must not hold up this process's other work.
    return sum(questions.values())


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
