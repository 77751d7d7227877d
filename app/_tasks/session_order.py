"""Gives a submission its place in its session, from a log of submissions that clients keep."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from callboard._tasks.handle import TaskHandle
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import ConflictError
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import Submit
from callboard.contracts.routing import session_log_subject, session_task
from callboard.contracts.status import ENDED, SESSION_BUSY

_PAUSES_SECONDS = (0, 0.02, 0.2)
"""A task that is logged and not stored is on its way, or its client has died."""


class SessionOrder:
    def __init__(
        self, signed: SignedBus, request: Submit, handle: Callable[[str], TaskHandle]
    ) -> None:
        self._signed, self._request, self._handle = signed, request, handle
        self._log = request.session and session_log_subject(request.session, request.tenant)

    async def place(self, id: str) -> Submit:
        """Return the request, naming the task before it. May raise `session_busy`."""
        request = self._request
        while self._log:
            last = await self._signed.bus.read_last(self._log)
            previous = last.data.decode(errors="replace") if last else None
            placed = request if previous in (None, id) else replace(request, after=previous)
            if request.if_busy != "reject" or previous == id:
                return placed
            if await self._handle(id).lookup(search=False):
                return placed  # It repeats a submission that no router has opened yet.
            ended = await self._require_idle(previous)
            # Logged first, so that of two that race, the second finds the session busy.
            with suppress(ConflictError):
                await self._signed.bus.append(self._log, last.position if last else 0, id.encode())
                return replace(placed, seen_ended=ended)
        return request

    async def confirm(self, id: str) -> None:
        """Log the submission, now that it is stored."""
        if self._log and self._request.if_busy != "reject":
            await self._signed.bus.append(self._log, None, id.encode())

    async def _require_idle(self, previous: str | None) -> tuple[str, ...]:
        """Return the tasks that have been seen to be over. The router has the last word."""
        session, tenant = self._request.session or "", self._request.tenant
        own = await self._signed.status(session_task(session, tenant))
        named = tuple(dict.fromkeys(filter(None, [previous, own.behind if own else None])))
        for task in named:
            if await self._is_unfinished(task):
                raise CallboardError(SESSION_BUSY.code, SESSION_BUSY.message)
        return named

    async def _is_unfinished(self, task: str) -> bool:
        for seconds in _PAUSES_SECONDS:
            await asyncio.sleep(seconds)
            if status := await self._handle(task).lookup(search=False):
                return not status.purged and status.result.status not in ENDED
        return False
