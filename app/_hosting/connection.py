"""An open connection to a deployment's bus, with the actors that run on it in this process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from cachetools import TTLCache

from callboard.actors.runtime.signed_bus import SignedBus
from callboard.contracts.errors import CallboardError
from callboard.contracts.routing import session_task
from callboard.contracts.status import ENDED, Status

if TYPE_CHECKING:
    from callboard.actors.host import Host

STUCK_SECONDS = 20
"""How long a task counts as stuck. It expires before the actors retry, which may then succeed."""


class Connection:
    def __init__(
        self, signed: SignedBus, identity: str, host: "Host | None" = None, deps: object = None
    ) -> None:
        self.signed, self.bus = signed, signed.bus
        self.identity = identity
        self.host, self._deps = host, deps
        self.waiters: set[asyncio.Event] = set()
        self.reading_blobs = asyncio.Lock()
        """Held by a listener that reads large values, so that many do not load them at once."""
        self._stuck = TTLCache[str, CallboardError](100_000, STUCK_SECONDS, self.bus.monotonic)
        if host:
            host.failure.add_done_callback(lambda _: self._wake_all())
            host.presence.on_stuck = self._note_stuck

    def deps_for(self, task: str) -> object:
        """Return the `deps` that this process has for the task, if any."""
        caller = self.host.caller_for(task) if self.host else None
        return caller.deps if caller else self._deps

    @asynccontextmanager
    async def following(self, subject: str) -> AsyncIterator[asyncio.Event]:
        """Yield an event that is set when the subject changes, or `check` may start to raise."""
        async with self.bus.follow(subject) as changed:
            self.waiters.add(changed)
            try:
                yield changed
            finally:
                self.waiters.discard(changed)

    async def task_ahead_of(self, queued: Status) -> Status | None:
        """Return the status of the task that holds the turn in this one's session."""
        if queued.behind is None or queued.session is None:
            return None
        ahead = await self.signed.status(queued.behind)
        if ahead is None or ahead.result.status in ENDED:
            queue = await self.signed.status(session_task(queued.session, queued.tenant))
            if queue and queue.behind:
                return await self.signed.status(queue.behind) or ahead
        return ahead

    def check(self, task: str) -> None:
        """Raise if this process's actors cannot finish the task, so that nobody waits forever."""
        if self.host and self.host.failure.done():
            raise self.host.failure.result()
        if error := self._stuck.get(task):
            raise error

    def _note_stuck(self, task: str, error: CallboardError) -> None:
        self._stuck[task] = error
        self._wake_all()

    def _wake_all(self) -> None:
        for changed in self.waiters:
            changed.set()
