"""What `up`, `actor` and `serve` share: they run until told to stop, and speak in log lines."""

import asyncio
import logging
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from callboard._cli.exits import FAILED, OK
from callboard._cli.options import Shared
from callboard.bus.concurrency import background
from callboard.contracts.errors import CallboardError, describe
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

    @property
    def exit_code(self) -> int:
        return 128 + self.hurried_by if self.hurried_by else OK

    def stop(self) -> None:
        if not self.heard.done():
            self.heard.set_result(None)

    def _hear(self, number: int) -> None:
        if self._signalled:
            self.hurried_by = number
            self._hurry()
        self._signalled = True
        self.stop()

    async def outlasted_by(
        self, wanted: Coroutine[Any, Any, Any], failure: asyncio.Future[Any]
    ) -> bool:
        """Waits for `wanted`. False if a signal comes first; raises a failure that does."""
        async with background(wanted) as waiting:
            await asyncio.wait([*waiting, self.heard, failure], return_when=asyncio.FIRST_COMPLETED)
        if failure.done():
            raise failure.result()
        return not self.heard.done()

    async def wait(self, failure: asyncio.Future[Any]) -> None:
        await self.outlasted_by(asyncio.Event().wait(), failure)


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
                self.signals = StopSignals(hurry=serving.cancel)
                # Until it is ready there is nothing to drain, and it may be waiting for a download.
                self.signals.heard.add_done_callback(lambda _: self.ready or serving.cancel())
                await asyncio.wait([serving])
        except Exception as error:
            if not self.ready:
                raise
            self._report(error)
            return FAILED
        self.log.info("Stopped", extra={"facts": self.facts})
        return self.signals.exit_code

    def _report(self, error: BaseException) -> None:
        code = error.code if isinstance(error, CallboardError) else None
        self.log.error(
            "%s Cause: %s",
            self.failure_notice,
            describe(error),
            exc_info=None if code else error,
            extra={"facts": {**self.facts, "error": code or "internal_error"}},
        )
