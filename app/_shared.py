"""One set of actors for all the calls of `Team.run` that overlap."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

from callboard._client import Client
from callboard.bus.base import Focus
from callboard.contracts.messages import WATCHDOG

Start = Callable[[Focus], AbstractAsyncContextManager[Client]]


class Topics(Counter[str | None]):
    """The tasks that someone here is waiting for. None stands for all."""

    def wants(self, actor: str, topic: str) -> bool:
        # The watchdog takes everything, or finished tasks' alarms would never be cleared away.
        return topic in self or None in self or actor == WATCHDOG


class _HurryError(Exception):
    """Nobody is waiting for the work in hand any more."""


class _Actors:
    def __init__(self, start: Start) -> None:
        self.topics = Topics()
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.hurry: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        # A task of their own, since the caller that started them may be the first to leave.
        self.stopped = asyncio.create_task(self._serve(start))

    async def _serve(self, start: Start) -> None:
        try:
            with suppress(_HurryError):
                async with start(self.topics.wants) as client:
                    self.client.set_result(client)
                    if await self.hurry:
                        raise _HurryError
        except Exception as error:
            if self.client.done():
                raise
            self.client.set_exception(error)


class SharedActors:
    def __init__(self) -> None:
        self._running: dict[Hashable, _Actors] = {}

    @asynccontextmanager
    async def using(
        self, setup: Hashable, start: Start, topic: str | None
    ) -> AsyncIterator[Client]:
        key = (asyncio.get_running_loop(), setup)
        actors = self._running.get(key) or self._running.setdefault(key, _Actors(start))
        actors.topics[topic] += 1
        hurry = True
        try:
            yield await asyncio.shield(actors.client)
            hurry = False
        finally:
            actors.topics[topic] -= 1
            if not actors.topics[topic]:
                del actors.topics[topic]
            if not actors.topics:
                del self._running[key]
                actors.hurry.set_result(hurry)
                await asyncio.shield(actors.stopped)
