"""`serve`."""

import asyncio
import logging
from importlib.util import find_spec

from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.service import Service, start_logs
from callboard._hosting.deployment import DRAIN_SECONDS, Deployment, run_loop
from callboard._tasks.service import TaskService
from callboard.bus.address import is_nats
from callboard.contracts.errors import missing_extra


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
        patience = asyncio.timeout(None)
        try:
            await self._serve(patience)
        except Exception:
            if not patience.expired():
                raise

    async def _serve(self, patience: asyncio.Timeout) -> None:
        from callboard._serve.app import create_app
        from callboard._serve.server import listen, serving, url_of

        team = self._team
        opening = team.connect() if is_nats(team.address) else team.start()
        # The port first, so that a second `serve` fails before its actors take any work.
        with listen(*self._address) as listener:
            async with patience, TaskService.over(team, opening) as tasks:
                host = tasks.connection.host
                async with serving(create_app(tasks), listener):
                    self._announce(url_of(listener))
                    await self.signals.wait(host.failure if host else asyncio.Future())
                    # Requests and then actors drain, within one allowance.
                    patience.reschedule(asyncio.get_running_loop().time() + DRAIN_SECONDS)

    def _announce(self, url: str) -> None:
        self.ready = True
        command = self._shared.command("keys", "token", "operator")
        facts = {"facts": {"url": url}}
        self.log.info("Serving on %s. For a token, run: %s", url, command, extra=facts)
