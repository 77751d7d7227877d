"""`actor`."""

import asyncio
import logging
import os

from callboard._cli.exits import FAILED, OK, USAGE
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.service import StopSignals, start_logs
from callboard._cli.supervisor import Line
from callboard._team import DRAIN_SECONDS, Team, run_loop
from callboard.contracts.errors import CallboardError, describe

log = logging.getLogger("callboard.actor")


def actor(names: list[str], /, *, shared: Shared = DEFAULTS) -> int:
    """Run the named actors in this process. Any number of replicas may run at once.

    SIGTERM or Ctrl-C gives the work in hand 25 s to finish, and a second one stops at once.
    Whatever is left is taken over by another replica, or by the next one to start.

    Parameters
    ----------
    names
        Agents, or router, synthesizer and watchdog.
    """
    line = Line.to_supervisor()
    try:
        start_logs(shared)
        return run_loop(_Service(shared.load(), names, shared.bus, line).run())
    except CallboardError as error:
        if line is None:
            raise
        line.report(error)  # Many children may share one mistake.
        return USAGE


class _Service:
    def __init__(self, team: Team, names: list[str], bus: str | None, line: Line | None) -> None:
        self._team, self._names, self._bus, self._line = team, names, bus, line
        self._facts = {"actors": ",".join(names), "pid": os.getpid()}
        self._ready = False

    async def run(self) -> int:
        serving = asyncio.create_task(self._serve())
        self._signals = signals = StopSignals(hurry=serving.cancel)
        # There is nothing to drain yet, and a start may be waiting for a bus or a download.
        signals.heard.add_done_callback(lambda _: self._ready or serving.cancel())
        if self._line:
            self._line.when_closed(signals.stop)
        await asyncio.wait([serving])
        if error := None if serving.cancelled() else serving.exception():
            if not self._ready:
                raise error
            self._report_failure(error)
            return FAILED
        log.info("Stopped", extra={"facts": self._facts})
        return 128 + signals.hurried_by if signals.hurried_by else OK

    async def _serve(self) -> None:
        async with self._team.start(self._bus, actors=self._names) as client:
            host, self._ready = client._desk.host, True
            assert host
            if self._line:
                self._line.report(error=None)
            else:
                log.info("Ready", extra={"facts": self._facts})
            await self._signals.wait(host.failure)
            if host.busy:
                facts = {**self._facts, "busy": host.busy, "seconds": DRAIN_SECONDS}
                log.info("Finishing the work in hand", extra={"facts": facts})
        if host.failure.done():
            raise host.failure.result()

    def _report_failure(self, error: BaseException) -> None:
        known = isinstance(error, CallboardError)
        log.error(
            "The actors had to stop. What they held will be taken over. Cause: %s",
            describe(error),
            exc_info=None if known else error,
            extra={"facts": {**self._facts, "error": getattr(error, "code", "internal_error")}},
        )
