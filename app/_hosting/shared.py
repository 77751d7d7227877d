"""One set of actors for all the calls of `Team.run` that overlap."""

import asyncio
from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager, suppress
from contextvars import Context

from callboard._hosting.connection import Connection
from callboard._hosting.deployment import Deployment
from callboard._hosting.deps import LazyDeps
from callboard._hosting.runs import Runs


class _AbandonedError(Exception):
    """The last caller left with an error, so only calls with side effects need to finish."""


class _RunningActors:
    def __init__(self, deployment: Deployment, expected: Set[str]) -> None:
        self.runs, self.users, self.expected = Runs(), 0, expected
        self.deps = LazyDeps(deployment.definition)
        self.connection: asyncio.Future[Connection] = asyncio.get_running_loop().create_future()
        self.abandoned: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        # No one block can own this task: the caller that starts it may finish first. The last
        # caller to finish awaits it. Its context is empty, so no caller's variables reach another.
        self.stopped = asyncio.create_task(self._serve(deployment, expected), context=Context())

    async def _serve(self, deployment: Deployment, expected: Set[str]) -> None:
        try:
            with suppress(_AbandonedError):
                actors = deployment.start(runs=self.runs, opens_deps=False, expected=expected)
                async with actors as connection:
                    self.connection.set_result(connection)
                    if await self.abandoned:
                        raise _AbandonedError
        except Exception as error:
            if self.connection.done():
                raise
            self.connection.set_exception(error)
        finally:
            await self.deps.close()


class SharedActors:
    def __init__(self) -> None:
        self._running: dict[tuple[asyncio.AbstractEventLoop, str], _RunningActors] = {}

    @asynccontextmanager
    async def using(
        self, deployment: Deployment, task: str, flow: str, session: str | None, deps: object
    ) -> AsyncIterator[Connection]:
        key = (asyncio.get_running_loop(), deployment.address)
        needed = deployment.agents_for(flow, session)
        if key not in self._running:
            self._running[key] = _RunningActors(deployment, needed)
        actors = self._running[key]
        actors.users += 1
        abandoned = True
        try:
            if deps is None and deployment.definition.spec.deps is not None:
                actors.runs.team_deps = await actors.deps.get()
            if not needed <= actors.expected and (
                host := (await asyncio.shield(actors.connection)).host
            ):
                await host.warm_models(needed)  # The actors may have started for another flow.
            with actors.runs.holding(task, deps):
                connection = await asyncio.shield(actors.connection)
                async with actors.runs.in_session(connection, task, session, deps):
                    yield connection
            abandoned = False
        finally:
            actors.users -= 1
            if not actors.users:
                del self._running[key]
                actors.abandoned.set_result(abandoned)
                await asyncio.shield(actors.stopped)
