"""What `up` and `actor` share: they run until they are told to stop, and speak in log lines."""

import asyncio
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from callboard._cli.options import Shared
from callboard.observability.logs import configure_logs


def start_logs(shared: Shared) -> None:
    configure_logs("text" if sys.stderr.isatty() and not shared.json else "json")


class StopSignals:
    """The first signal resolves `heard`. Any after it calls `hurry`."""

    def __init__(self, hurry: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        self.heard: asyncio.Future[None] = loop.create_future()
        self.hurried_by: int | None = None
        self._hurry = hurry
        self._signalled = False
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Else this runs under nohup.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            loop.add_signal_handler(number, self._hear, number)

    def stop(self) -> None:
        if not self.heard.done():
            self.heard.set_result(None)

    def _hear(self, number: int) -> None:
        if self._signalled:
            self.hurried_by = number
            self._hurry()
        self._signalled = True
        self.stop()

    async def outlasted_by(self, wanted: Awaitable[object], failure: asyncio.Future[Any]) -> bool:
        """Waits for `wanted`. False if a signal comes first; raises a failure that does."""
        waiting: asyncio.Future[Any] = asyncio.ensure_future(wanted)
        try:
            await asyncio.wait([waiting, self.heard, failure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
        if failure.done():
            raise failure.result()
        return not self.heard.done()

    async def wait(self, failure: asyncio.Future[Any]) -> None:
        await self.outlasted_by(asyncio.Future(), failure)
