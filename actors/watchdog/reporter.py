"""Sends the whole team's metrics over OTLP. Only the watchdog needs the collector's address."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress

from callboard.actors.definition import Definition
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.threads import in_thread
from callboard.actors.watchdog.readings import read_metrics
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.observability.settings import MetricsSettings

LAST_REPORT_SECONDS = 5.0
log = logging.getLogger("callboard.metrics")


class Reporter:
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

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(self._settings.interval_seconds)
            await self._report()

    async def flush(self) -> None:
        if self._settings.asked_for or not self._failing:
            with suppress(TimeoutError):
                async with asyncio.timeout(LAST_REPORT_SECONDS):
                    await self._report()

    async def _report(self) -> None:
        """Totals are cumulative, so the next report makes up for one that fails."""

        def send() -> None:
            from callboard.observability.metrics_export import send_metrics

            send_metrics(self._signed.keys.team, samples, self._settings)

        try:
            samples = await read_metrics(self._signed, self._actors, self._flows)
            await in_thread(send)
        except CallboardError as error:
            # An endpoint for all signals is often a Jaeger, which takes only traces.
            news = self._settings.asked_for and not self._failing
            log.log(logging.WARNING if news else logging.DEBUG, error.message)
            self._failing = True
        else:
            self._failing = False
