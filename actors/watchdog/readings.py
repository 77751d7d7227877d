"""The team's current metrics. They are read from the bus alone, so any process can serve them."""

import asyncio
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from callboard.actors.definition import Definition
from callboard.actors.runtime.presence import latest_beats, live_replicas
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.threads import in_thread
from callboard.bus.base import Bus, BusError
from callboard.bus.concurrency import all_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import SYSTEM_ACTORS, WATCHDOG
from callboard.contracts.routing import LANES, dead_letters_subject
from callboard.contracts.signals import Breakers, Heartbeat, Signal
from callboard.observability import metrics
from callboard.observability.metrics import Sample
from callboard.observability.settings import MetricsSettings

WAITING_TASKS_COUNTED = 10_000
_STATE_NUMBERS = {"closed": 0, "half_open": 1, "open": 2}
LAST_REPORT_SECONDS = 5.0
log = logging.getLogger("callboard.metrics")


async def read_metrics(
    signed: SignedBus, actors: Sequence[str], flows: Collection[str]
) -> list[Sample]:
    bus, signals = signed.bus, await signed.current_signals("beat", "breakers")
    now = bus.now()
    samples = [*_from_heartbeats(signals, actors, flows, now), *_breakers(signals, now)]
    samples.append(Sample(metrics.WAITING_APPROVALS, {}, await _waiting(signed), now))
    for pair in await all_of(*(_inbox(bus, actor, now) for actor in actors)):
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
    """Yield each breaker's state: closed, unless the watchdog's latest signal lists it."""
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


class Reporter:
    """Sends the metrics over OTLP, so that only the watchdog needs the collector's address."""

    def __init__(
        self,
        settings: MetricsSettings,
        definition: Definition,
        flows: Collection[str],
        signed: SignedBus,
    ) -> None:
        self._settings, self._flows, self._signed = settings, flows, signed
        self._actors = [*SYSTEM_ACTORS, *definition.spec.agents]
        self._failing = False

    async def report_periodically(self) -> None:
        while True:
            await asyncio.sleep(self._settings.interval_seconds)
            await self._report()

    async def flush(self) -> None:
        if self._settings.asked_for or not self._failing:
            with suppress(TimeoutError):
                async with asyncio.timeout(LAST_REPORT_SECONDS):
                    await self._report()

    async def _report(self) -> None:
        """Send one report. Totals are cumulative, so the next makes up for one that fails."""

        def send() -> None:
            from callboard.observability.metrics_export import send_metrics

            send_metrics(self._signed.keys.team, samples, self._settings)

        try:
            samples = await read_metrics(self._signed, self._actors, self._flows)
            await in_thread(send)
        except CallboardError as error:
            # An endpoint for all signals is often a Jaeger, which takes only traces.
            warn = self._settings.asked_for and not self._failing
            log.log(logging.WARNING if warn else logging.DEBUG, error.message)
            self._failing = True
        else:
            self._failing = False
