"""`actor`."""

import logging
import os

from callboard._cli.exits import USAGE
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.service import Service, start_logs
from callboard._cli.supervisor import SupervisorPipe
from callboard._hosting.deployment import DRAIN_SECONDS, Deployment, run_loop
from callboard.contracts.errors import CallboardError


def actor(names: list[str], /, *, shared: Shared = DEFAULTS) -> int:
    """Run the named actors in this process. Any number of replicas may run at once.

    SIGTERM or Ctrl-C gives the work in hand 25 s to finish, and a second one stops at once.
    Whatever is left is taken over by another replica, or by the next one to start.

    Parameters
    ----------
    names
        Agents, or router, synthesizer and watchdog.
    """
    line = SupervisorPipe.to_supervisor()
    try:
        start_logs(shared)
        return run_loop(_Actors(shared.load(), names, line).run())
    except CallboardError as error:
        if line is None:
            raise
        line.report(error)  # Many children may share one mistake.
        return USAGE


class _Actors(Service):
    log = logging.getLogger("callboard.actor")
    failure_notice = "The actors had to stop. What they held will be taken over."

    def __init__(self, team: Deployment, names: list[str], line: SupervisorPipe | None) -> None:
        super().__init__(actors=",".join(names), pid=os.getpid())
        self._team, self._names, self._line = team, names, line

    async def serve(self) -> None:
        if self._line:
            self._line.when_closed(self.signals.stop)
        async with self._team.start(actors=self._names) as connection:
            host, self.ready = connection.host, True
            assert host
            if self._line:
                self._line.report(error=None)
            else:
                self.log.info("Ready", extra={"facts": self.facts})
            await self.signals.wait(host.failure)
            if host.busy:
                facts = {**self.facts, "busy": host.busy, "seconds": DRAIN_SECONDS}
                self.log.info("Finishing the work in hand", extra={"facts": facts})
        if host.failure.done():
            raise host.failure.result()
