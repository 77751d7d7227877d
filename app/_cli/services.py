"""`actor` and `serve`, which run until a signal stops them. `up` shares their signals and logs."""

import asyncio
import logging
import os
import signal
import sys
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
    """The first stop signal resolves `stopping`. Each later one calls `force`."""

    def __init__(self, force: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        self.stopping: asyncio.Future[None] = loop.create_future()
        self.forced_by: int | None = None
        self._force = force
        self._signalled = False
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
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
        """Wait for `work`.

        Return False if a signal comes first, and raise `failure` if that does.
        """
        async with background(work) as waiting:
            await asyncio.wait(
                [*waiting, self.stopping, failure], return_when=asyncio.FIRST_COMPLETED
            )
        if failure.done():
            raise failure.result()
        return not self.stopping.done()

    async def wait(self, failure: asyncio.Future[Any]) -> None:
        await self.wait_for(asyncio.Event().wait(), failure)


class Service:
    """A failure before the service is ready is the command's error. A later one is logged."""

    def __init__(self, name: str, failure_notice: str, **facts: object) -> None:
        self.log = logging.getLogger(f"callboard.{name}")
        self.failure_notice, self.facts, self.ready = failure_notice, facts, False

    async def run(self, serve: Coroutine[Any, Any, None]) -> int:
        """Return the exit code. `serve` must set `ready`, wait on `signals`, and then drain."""
        try:
            async with background(serve) as [serving]:
                self.signals = StopSignals(force=serving.cancel)
                # Before it is ready there is nothing to drain, so a signal cancels it at once.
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

    SIGTERM or Ctrl-C gives work in progress 25 s to finish, and a second one stops at once.
    Whatever is left is taken over by another replica, or by the next one to start.

    Parameters
    ----------
    names
        Agents, or router, synthesizer and watchdog.
    """
    pipe = SupervisorPipe.to_supervisor()
    try:
        start_logs(shared)
        notice = "The actors had to stop. What they held will be taken over."
        service = Service("actor", notice, actors=",".join(names), pid=os.getpid())
        return run_loop(service.run(_run_actors(service, shared.load(), names, pipe)))
    except CallboardError as error:
        if pipe is None:
            raise
        pipe.report(error)  # The supervisor prints it once, however many children have it.
        return USAGE


async def _run_actors(
    service: Service, team: Deployment, names: list[str], pipe: SupervisorPipe | None
) -> None:
    if pipe:
        pipe.when_closed(service.signals.stop)
    async with team.start(actors=names) as connection:
        host, service.ready = connection.host, True
        assert host
        if pipe:
            pipe.report(error=None)
        else:
            service.log.info("Ready", extra={"facts": service.facts})
        await service.signals.wait(host.failure)
        if host.busy:
            facts = {**service.facts, "busy": host.busy, "seconds": DRAIN_SECONDS}
            service.log.info("Finishing the work in hand", extra={"facts": facts})
    if host.failure.done():
        raise host.failure.result()


def serve(
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    allow_origin: list[str] | None = None,
    shared: Shared = DEFAULTS,
) -> int:
    """Serve the HTTP gateway and the console. Unless the bus is NATS, run the actors too.

    `callboard keys token operator` prints a token for it. SIGTERM or Ctrl-C gives work in progress
    25 s to finish, and a second one stops at once.

    Parameters
    ----------
    host
        The address to listen on. It speaks plain HTTP: beyond loopback, put TLS in front.
    port
        0 picks a free one.
    allow_origin
        Lets pages from this origin call the API, as in https://shop.example. Repeat it for several.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise missing_extra("serve", "`callboard serve`")
    from callboard._serve.origins import checked_origin

    origins = [checked_origin(each) for each in allow_origin or ()]
    start_logs(shared)
    service = Service("gateway", "The gateway had to stop. No task is lost.")
    return run_loop(
        service.run(_run_gateway(service, shared.load(), shared, (host, port), origins))
    )


async def _run_gateway(
    service: Service,
    team: Deployment,
    shared: Shared,
    address: tuple[str, int],
    origins: list[str],
) -> None:
    from callboard._serve.app import create_app
    from callboard._serve.server import listen, serving, url_of

    opening = team.connect() if is_nats(team.address) else team.start()
    deadline, command = asyncio.timeout(None), shared.command("keys", "token", "operator")
    try:
        # Bind the port first, so that a second `serve` fails before its actors take any work.
        with listen(*address) as listener:
            async with (
                deadline,
                TaskService.over(team, opening) as tasks,
                serving(create_app(tasks, origins), listener),
            ):
                service.ready, url = True, url_of(listener)
                facts = {"facts": {"url": url}}
                service.log.info("Serving on %s. For a token, run: %s", url, command, extra=facts)
                await service.signals.wait(tasks.actors_failure)
                # Requests drain first and then actors, both within one deadline.
                deadline.reschedule(asyncio.get_running_loop().time() + DRAIN_SECONDS)
    except Exception:
        if not deadline.expired():
            raise
