"""`serve`."""

import asyncio
import logging
from importlib.util import find_spec

from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.service import StopSignals, start_logs
from callboard._team import DRAIN_SECONDS, Team, run_loop
from callboard.bus.address import is_nats
from callboard.contracts.errors import describe, missing_extra

log = logging.getLogger("callboard.gateway")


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
    return run_loop(_Service(shared.load(), shared, host, port).run())


class _Service:
    def __init__(self, team: Team, shared: Shared, host: str, port: int) -> None:
        self._team, self._shared, self._address = team, shared, (host, port)
        self._ready = False

    async def run(self) -> int:
        patience = asyncio.timeout(None)
        serving = asyncio.create_task(self._serve(patience))
        self._signals = signals = StopSignals(hurry=serving.cancel)
        # There is nothing to drain yet, and a start may be waiting for a bus or a download.
        signals.heard.add_done_callback(lambda _: self._ready or serving.cancel())
        await asyncio.wait([serving])
        error = None if serving.cancelled() else serving.exception()
        if error and not patience.expired():
            if not self._ready:
                raise error
            log.error("The gateway had to stop. No task is lost. Cause: %s", describe(error))
            return FAILED
        log.info("Stopped")
        return 128 + signals.hurried_by if signals.hurried_by else OK

    async def _serve(self, patience: asyncio.Timeout) -> None:
        from callboard._gateway.app import create_app
        from callboard._gateway.server import listen, serving, url_of

        team, bus = self._team, self._shared.bus
        opening = team.connect if is_nats(team._address(bus)) else team.start
        # The port first, so that a second `serve` fails before its actors take any work.
        with listen(*self._address) as listener:
            async with patience, opening(bus) as client:
                host = client._desk.host
                client._desk.require("read")  # Whoever asks, it is the gateway that reads.
                async with serving(create_app(team, client), listener):
                    self._announce(url_of(listener))
                    await self._signals.wait(host.failure if host else asyncio.Future())
                    # Requests and then actors drain, within one allowance.
                    patience.reschedule(asyncio.get_running_loop().time() + DRAIN_SECONDS)

    def _announce(self, url: str) -> None:
        self._ready = True
        command = self._shared.command("keys", "token", "operator")
        log.info("Serving on %s. For a token, run: %s", url, command, extra={"facts": {"url": url}})
