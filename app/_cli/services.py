"""What `up`, `actor` and `serve` share: they run until told to stop, and speak in log lines."""

import asyncio
import logging
import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from importlib.util import find_spec
from typing import Any

from callboard._cli.exits import FAILED, OK, USAGE
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.supervisor import SupervisorPipe
from callboard._hosting.deployment import DRAIN_SECONDS, Deployment, run_loop
from callboard._tasks.service import TaskService
from callboard.bus.address import is_nats
from callboard.bus.concurrency import background
from callboard.contracts.errors import CallboardError, describe, missing_extra
from callboard.observability.logs import configure_logs


def start_logs(shared: Shared) -> None:
    configure_logs("text" if sys.stderr.isatty() and not shared.json else "json")


class StopSignals:
    """The first signal resolves `stopping`. Any after it calls `force`."""

    def __init__(self, force: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        self.stopping: asyncio.Future[None] = loop.create_future()
        self.forced_by: int | None = None
        self._force = force
        self._signalled = False
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Else this runs under nohup.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            loop.add_signal_handler(number, self._on_signal, number)

    @property
    def exit_code(self) -> int:
        return 128 + self.forced_by if self.forced_by else OK

    def stop(self) -> None:
        if not self.stopping.done():
            self.stopping.set_result(None)

    def _on_signal(self, number: int) -> None:
        if self._signalled:
            self.forced_by = number
            self._force()
        self._signalled = True
        self.stop()

    async def wait_for(self, work: Coroutine[Any, Any, Any], failure: asyncio.Future[Any]) -> bool:
        """Waits for `work`. False if a signal comes first; raises a failure that does."""
        async with background(work) as waiting:
            await asyncio.wait(
                [*waiting, self.stopping, failure], return_when=asyncio.FIRST_COMPLETED
            )
        if failure.done():
            raise failure.result()
        return not self.stopping.done()

    async def wait(self, failure: asyncio.Future[Any]) -> None:
        await self.wait_for(asyncio.Event().wait(), failure)


class Service(ABC):
    """A failure before it is ready is the command's error. One after that is logged."""

    log: logging.Logger
    failure_notice: str

    def __init__(self, **facts: object) -> None:
        self.facts = facts
        self.ready = False

    @abstractmethod
    async def serve(self) -> None:
        """Sets `ready`, waits on `signals`, and drains."""

    async def run(self) -> int:
        try:
            async with background(self.serve()) as [serving]:
                self.signals = StopSignals(force=serving.cancel)
                # Until it is ready there is nothing to drain, and it may be waiting for a download.
                self.signals.stopping.add_done_callback(lambda _: self.ready or serving.cancel())
                await asyncio.wait([serving])
        except Exception as error:
            if not self.ready:
                raise
            self._log_failure(error)
            return FAILED
        self.log.info("Stopped", extra={"facts": self.facts})
        return self.signals.exit_code

    def _log_failure(self, error: BaseException) -> None:
        code = error.code if isinstance(error, CallboardError) else None
        self.log.error(
            "%s Cause: %s",
            self.failure_notice,
            describe(error),
            exc_info=None if code else error,
            extra={"facts": {**self.facts, "error": code or "internal_error"}},
        )


def actor(names: list[str], /, *, shared: Shared = DEFAULTS) -> int:
    """Run the named actors in this process. Any number of replicas may run at once.

    SIGTERM or Ctrl-C gives the work in hand 25 s to finish, and a second one stops at once.
    Whatever is left is taken over by another replica, or by the next one to start.

    Parameters
    ----------
    names
        Agents, or router, synthesizer and watchdog.
    """
    pipe = SupervisorPipe.to_supervisor()
    try:
        start_logs(shared)
        return run_loop(_Actors(shared.load(), names, pipe).run())
    except CallboardError as error:
        if pipe is None:
            raise
        pipe.report(error)  # Many children may share one mistake.
        return USAGE


class _Actors(Service):
    log = logging.getLogger("callboard.actor")
    failure_notice = "The actors had to stop. What they held will be taken over."

    def __init__(self, team: Deployment, names: list[str], pipe: SupervisorPipe | None) -> None:
        super().__init__(actors=",".join(names), pid=os.getpid())
        self._team, self._names, self._pipe = team, names, pipe

    async def serve(self) -> None:
        if self._pipe:
            self._pipe.when_closed(self.signals.stop)
        async with self._team.start(actors=self._names) as connection:
            host, self.ready = connection.host, True
            assert host
            if self._pipe:
                self._pipe.report(error=None)
            else:
                self.log.info("Ready", extra={"facts": self.facts})
            await self.signals.wait(host.failure)
            if host.busy:
                facts = {**self.facts, "busy": host.busy, "seconds": DRAIN_SECONDS}
                self.log.info("Finishing the work in hand", extra={"facts": facts})
        if host.failure.done():
            raise host.failure.result()


def serve(*, host: str = "127.0.0.1", port: int = 8000, shared: Shared = DEFAULTS) -> int:
    """Serve the HTTP gateway and the console. Unless the bus is NATS, run the actors too.

    `callboard keys token operator` prints a token for it. SIGTERM or Ctrl-C gives the work in hand
    25 s to finish, and a second one stops at once.

    Parameters
    ----------
    host
        The address to listen on. It speaks plain HTTP: beyond loopback, put TLS in front.
    port
        0 picks a free one.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise missing_extra("serve", "`callboard serve`")
    start_logs(shared)
    return run_loop(_Gateway(shared.load(), shared, host, port).run())


class _Gateway(Service):
    log = logging.getLogger("callboard.gateway")
    failure_notice = "The gateway had to stop. No task is lost."

    def __init__(self, team: Deployment, shared: Shared, host: str, port: int) -> None:
        super().__init__()
        self._team, self._shared, self._address = team, shared, (host, port)

    async def serve(self) -> None:
        deadline = asyncio.timeout(None)
        try:
            await self._serve(deadline)
        except Exception:
            if not deadline.expired():
                raise

    async def _serve(self, deadline: asyncio.Timeout) -> None:
        from callboard._serve.app import create_app
        from callboard._serve.server import listen, serving, url_of

        team = self._team
        opening = team.connect() if is_nats(team.address) else team.start()
        # The port first, so that a second `serve` fails before its actors take any work.
        with listen(*self._address) as listener:
            async with deadline, TaskService.over(team, opening) as tasks:
                async with serving(create_app(tasks), listener):
                    self._announce(url_of(listener))
                    await self.signals.wait(tasks.actors_failure)
                    # Requests and then actors drain, within one allowance.
                    deadline.reschedule(asyncio.get_running_loop().time() + DRAIN_SECONDS)

    def _announce(self, url: str) -> None:
        self.ready = True
        command = self._shared.command("keys", "token", "operator")
        facts = {"facts": {"url": url}}
        self.log.info("Serving on %s. For a token, run: %s", url, command, extra=facts)
