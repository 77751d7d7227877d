"""Runs code that is not ours, so that whatever it does costs no more than its own step.

It gets a time limit and can be aborted. Anything that it raises becomes an outcome, and the team's
secrets are masked in the text of that before it is logged or stored.
"""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from traceback import extract_tb, format_exception
from typing import Any

from cachetools import LRUCache
from msgspec.structs import replace

from callboard.actors.agent.effects import Blocked, CutShort, Raised, Replied, Returned, StepResult
from callboard.actors.agent.exceptions import raised_by
from callboard.actors.agent.validation import Checked
from callboard.actors.runtime.presence import Guest
from callboard.actors.runtime.turn import Job
from callboard.actors.secrets import Secrets
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.models import ModelFault

OnOutcome = Callable[[Any], Awaitable[None]]
CLEAN_UP_SECONDS = 2.0
REMEMBERED_ABORTS = 1024
log = logging.getLogger("callboard.agent")


class UserCodeRunner:
    def __init__(self, secrets: Secrets, guests: dict[str, Guest]) -> None:
        self._guests = guests
        self._hide = secrets.hide_in_error
        self._timers: dict[tuple[str, str], set[asyncio.Timeout]] = defaultdict(set)
        self._aborted = LRUCache[tuple[str, str], None](REMEMBERED_ABORTS)
        self.acting = 0

    def abort(self, task: str, step: str) -> None:
        # Remembered, because the abort can arrive before the effect has started.
        self._aborted[task, step] = None
        for timer in self._timers.get((task, step), ()):
            if not timer.expired():
                timer.reschedule(0)

    def is_aborted(self, job: Job) -> bool:
        return (job.task, job.step) in self._aborted

    @asynccontextmanager
    async def limited(
        self, job: Job, seconds: float | None, *, abortable: bool = True
    ) -> AsyncIterator[None]:
        """Leave the block without an error at the time limit, or on an abort."""
        key = (job.task, job.step)
        with suppress(TimeoutError):
            async with asyncio.timeout(
                0 if abortable and key in self._aborted else seconds
            ) as timer:
                if abortable:
                    self._timers[key].add(timer)
                try:
                    yield
                finally:
                    if abortable:
                        self._timers[key].discard(timer)
                        if not self._timers[key]:
                            del self._timers[key]

    async def run(
        self,
        job: Job,
        work: Callable[[], Awaitable[object]],
        limit_seconds: float,
        report: OnOutcome,
        cancelled: threading.Event | None = None,
        *,
        acts: bool = False,
        code: str = "tool_error",
        guest: str = "",
    ) -> None:
        """Run the work and report its outcome. An action is not aborted, and may report late.

        `guest` names work that could block the event loop.
        """
        # Not in a TaskGroup, which would wait for ever on code that ignores its cancellation.
        running = asyncio.create_task(self._caught(job, work, code))
        if guest:
            name = running.get_name()
            self._guests[name] = Guest(guest, job.task, time.monotonic() + limit_seconds)
            running.add_done_callback(lambda _: self._guests.pop(name))
        self.acting += acts
        try:
            try:
                async with self.limited(job, limit_seconds, abortable=not acts):
                    await asyncio.wait([running])
                if running.done():
                    await report(_outcome_of(running, code))
                    return
                if cancelled:
                    cancelled.set()
                running.cancel()
                await asyncio.wait([running], timeout=CLEAN_UP_SECONDS if not acts else 0)
                await report(CutShort())
            finally:
                self.acting -= acts
            if acts:
                await asyncio.wait([running])
                if not running.cancelled():
                    await report(running.result())
        finally:
            await _abandon(running)

    async def _caught(self, job: Job, work: Callable[[], Awaitable[object]], code: str) -> object:
        try:
            return await work()
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # Also sys.exit(), and a panic in a library written in Rust.
            self.absorb(error, job, "A function raised")
            return raised_by(error, code)

    def absorb(self, error: BaseException, job: Job, message: str) -> None:
        """Log an exception that is to fail one step. Raise it again if it means "stop"."""
        task = asyncio.current_task()
        ours = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
        # Closing a coroutine raises GeneratorExit at its own `await`, so with no deeper frame.
        closed = isinstance(error, GeneratorExit) and len(extract_tb(error.__traceback__)) == 1
        if ours or closed or isinstance(error, KeyboardInterrupt):
            raise error
        if log.isEnabledFor(logging.INFO) and not isinstance(error, CallboardError):
            extra = {"task": job.task}
            record = log.makeRecord(log.name, logging.INFO, "", 0, message, (), None, extra=extra)
            record.exc_text = self._hide("".join(format_exception(error)).rstrip())
            log.handle(record)

    def masked(self, outcome: Any) -> Any:
        """Return an effect's outcome, with secrets masked in every error that it holds."""
        match outcome:
            case Raised(Failure() as failure) | StepResult(failure=Failure() as failure):
                return replace(outcome, failure=self.masked(failure))
            case Failure() | ModelFault():
                return replace(outcome, message=self._hide(outcome.message))
            case Checked(error=str(error)):
                return replace(outcome, error=self._hide(error))
            case Blocked(checked=checked, steps=steps):
                checked, steps = (tuple(map(self.masked, each)) for each in (checked, steps))
                return replace(outcome, checked=checked, steps=steps)
            case Replied(checked=checked) if checked:
                return replace(outcome, checked=tuple(map(self.masked, checked)))
            case Returned(lost=str(lost)):
                return replace(outcome, output=self._hide(outcome.output), lost=self._hide(lost))
            case Returned(checked=Checked() as output):
                return replace(outcome, checked=self.masked(output))
        return outcome


async def _abandon(running: asyncio.Task[object]) -> None:
    """Cancel twice: `in_thread` waits for its thread after the first, but not the second."""
    if running.cancel():
        await asyncio.sleep(0)
        running.cancel()


def _outcome_of(running: asyncio.Task[object], code: str) -> object:
    if not running.cancelled():
        return running.result()
    # We cannot tell how far it got, so for a `once` tool this is an unknown outcome.
    return Raised(Failure("timeout" if code == "tool_error" else code, "It cancelled itself."))
