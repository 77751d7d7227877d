"""One set of actors for all the calls of `Team.run` that overlap."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import Context

from callboard._hosting.connection import Connection
from callboard._hosting.deployment import Deployment
from callboard._hosting.runs import Runs


class _HurryError(Exception):
    """Nobody is waiting for the work in hand any more."""


class _Actors:
    def __init__(self, deployment: Deployment) -> None:
        self.runs, self.users = Runs(), 0
        self.connection: asyncio.Future[Connection] = asyncio.get_running_loop().create_future()
        self.hurry: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        # The last caller to leave awaits this task, since the one that started it may go first.
        # It has an empty context, so that nothing of that caller's reaches another's work.
        self.stopped = asyncio.create_task(self._serve(deployment), context=Context())

    async def _serve(self, deployment: Deployment) -> None:
        try:
            with suppress(_HurryError):
                async with deployment.start(runs=self.runs) as connection:
                    self.connection.set_result(connection)
                    if await self.hurry:
                        raise _HurryError
        except Exception as error:
            if self.connection.done():
                raise
            self.connection.set_exception(error)


class SharedActors:
    def __init__(self) -> None:
        self._running: dict[tuple[asyncio.AbstractEventLoop, str], _Actors] = {}

    @asynccontextmanager
    async def using(
        self, deployment: Deployment, task: str, session: str | None, deps: object
    ) -> AsyncIterator[Connection]:
        key = (asyncio.get_running_loop(), deployment.address)
        actors = self._running.get(key) or self._running.setdefault(key, _Actors(deployment))
        actors.users += 1
        hurry = True
        try:
            with actors.runs.holding(task, deps):
                connection = await asyncio.shield(actors.connection)
                async with actors.runs.in_session(connection, task, session, deps):
                    yield connection
            hurry = False
        finally:
            actors.users -= 1
            if not actors.users:
                del self._running[key]
                actors.hurry.set_result(hurry)
                await asyncio.shield(actors.stopped)
