"""One set of actors for all the calls of `Team.run` that overlap."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import Context

from callboard._client import Client
from callboard._runs import Runs

Start = Callable[[Runs], AbstractAsyncContextManager[Client]]


class _HurryError(Exception):
    """Nobody is waiting for the work in hand any more."""


class _Actors:
    def __init__(self, start: Start) -> None:
        self.runs, self.users = Runs(), 0
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.hurry: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        # A task of their own, since the caller that started them may be the first to leave.
        # It has an empty context, so that nothing of that caller's reaches another's work.
        self.stopped = asyncio.create_task(self._serve(start), context=Context())

    async def _serve(self, start: Start) -> None:
        try:
            with suppress(_HurryError):
                async with start(self.runs) as client:
                    self.client.set_result(client)
                    if await self.hurry:
                        raise _HurryError
        except Exception as error:
            if self.client.done():
                raise
            self.client.set_exception(error)


class SharedActors:
    def __init__(self) -> None:
        self._running: dict[tuple[asyncio.AbstractEventLoop, str], _Actors] = {}

    @asynccontextmanager
    async def using(
        self, address: str, start: Start, task: str, deps: object
    ) -> AsyncIterator[tuple[Client, Runs]]:
        key = (asyncio.get_running_loop(), address)
        actors = self._running.get(key) or self._running.setdefault(key, _Actors(start))
        actors.users += 1
        hurry = True
        try:
            with actors.runs.holding(task, deps):
                yield await asyncio.shield(actors.client), actors.runs
            hurry = False
        finally:
            actors.users -= 1
            if not actors.users:
                del self._running[key]
                actors.hurry.set_result(hurry)
                await asyncio.shield(actors.stopped)
