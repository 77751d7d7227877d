"""The team's current metrics. They are read from the bus alone, so any process can serve them."""

import asyncio
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from callboard.actors.definition import Definition
from callboard.actors.runtime.presence import latest_beats, live_replicas
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.threads import in_thread
from callboard.actors.watchdog.survey import Survey, survey
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.signals import Signal
from callboard.observability import metrics
from callboard.observability.metrics import Sample
from callboard.observability.settings import MetricsSettings

TASKS_EXAMINED = 10_000
"""Of those that run, and of those with questions. A scrape must end before its timeout."""
_STATE_NUMBERS = {"closed": 0, "half_open": 1, "open": 2}
LAST_REPORT_SECONDS = 5.0
log = logging.getLogger("callboard.metrics")


async def read_metrics(
    signed: SignedBus, definition: Definition, flows: Collection[str]
) -> list[Sample]:
    found = await survey(signed, definition, TASKS_EXAMINED)
    actors, now = [*SYSTEM_ACTORS, *definition.spec.agents], signed.bus.now()
    samples = [*_from_heartbeats(found.signals, actors, flows, now), *_breakers(found, now)]
    samples.append(Sample(metrics.WAITING_APPROVALS, {}, await _questions(signed), now))
    for row in found.health.actors:
        samples.append(Sample(metrics.QUEUE_DEPTH, {"actor": row.name}, row.queued, now))
        samples.append(Sample(metrics.DEAD_LETTERS, {"actor": row.name}, row.dead_letters, now))
    samples.append(Sample(metrics.HEALTHY, {}, int(found.health.ok), now))
    for problem in found.health.problems:
        labels = {"kind": problem.kind, "subject": problem.subject}
        samples.append(Sample(metrics.PROBLEM, labels, 1, now))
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


def _breakers(found: Survey, now: float) -> Iterator[Sample]:
    """Yield the state of each breaker that has been used."""
    beats = (beat for _, beat in latest_beats(found.signals))
    used = {outcome.breaker: "closed" for beat in beats for outcome in beat.outcomes}
    for name, state in sorted({**used, **found.health.breakers}.items()):
        yield Sample(metrics.BREAKER_STATE, {"breaker": name}, _STATE_NUMBERS[state], now)


async def _questions(signed: SignedBus) -> int:
    statuses = signed.statuses(["waiting+", "running+"], TASKS_EXAMINED)
    return sum({each.task: len(each.result.waiting_for) async for each in statuses}.values())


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
        self._definition = definition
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
            samples = await read_metrics(self._signed, self._definition, self._flows)
            await in_thread(send)
        except CallboardError as error:
            # An endpoint for all signals is often a Jaeger, which takes only traces.
            warn = self._settings.asked_for and not self._failing
            log.log(logging.WARNING if warn else logging.DEBUG, error.message)
            self._failing = True
        else:
            self._failing = False
