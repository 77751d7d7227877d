"""Opens the team's own `deps`, for a process that was handed none.

The function is called on the event loop's thread, before any work needs it, since what it makes
often belongs to that loop or thread. It is closed in the task that opened it, which anyio requires.
"""

import asyncio
import inspect
import logging
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from contextvars import Context
from pathlib import Path
from sysconfig import get_path
from typing import Any

from callboard._teamfile.deps import opener_of
from callboard.actors.definition import Definition
from callboard.contracts.errors import CallboardError, describe

log = logging.getLogger("callboard.team")


@asynccontextmanager
async def team_deps(definition: Definition) -> AsyncIterator[object]:
    """Yield what the team's `deps` key gives, or None if it has no such key."""
    if (opener := opener_of(definition)) is None:
        yield None
        return
    stack = AsyncExitStack()
    try:
        deps = await _enter(opener, stack)
    except (Exception, SystemExit) as error:
        message = f"`deps` could not be opened: {_explained(error, definition)} Fix that."
        raise definition.blame(CallboardError("bad_deps", message), "deps") from None
    try:
        yield deps
    finally:
        # It is not told of an exception, which it could swallow, or which would skip its clean-up.
        try:
            await stack.aclose()
        except (Exception, SystemExit) as error:
            log.error("`deps` could not be closed: %s", _explained(error, definition))


async def _enter(opener: Callable[[], Any], stack: AsyncExitStack) -> object:
    made = opener()
    if inspect.isasyncgen(made):
        return await stack.enter_async_context(asynccontextmanager(lambda: made)())
    if inspect.isgenerator(made):
        return stack.enter_context(contextmanager(lambda: made)())
    if isinstance(made, AbstractAsyncContextManager):
        return await stack.enter_async_context(made)
    if isinstance(made, AbstractContextManager):
        return stack.enter_context(made)
    return await made if inspect.isawaitable(made) else made


def _explained(error: BaseException, definition: Definition) -> str:
    """Describe the error, with the last line of the user's own that it passed through."""
    libraries = (get_path("stdlib"), get_path("purelib"), __file__, "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{definition.secrets.hide_in_error(describe(error)).rstrip('.')}{where}."


class LazyDeps:
    """The team's `deps` for overlapping runs. They are opened when the first run lacks its own."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._keeper: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()

    async def get(self) -> object:
        if self._keeper is None or self._keeper.done():  # After a failure, the next run tries anew.
            self._opened: asyncio.Future[object] = asyncio.get_running_loop().create_future()
            # As with the actors, no one run can own this task, or lend it context variables.
            self._keeper = asyncio.create_task(self._keep(), context=Context())
        return await asyncio.shield(self._opened)

    async def close(self) -> None:
        if self._keeper:
            self._closing.set()
            if not self._opened.done():
                self._keeper.cancel()
            await asyncio.wait([self._keeper])

    async def _keep(self) -> None:
        try:
            async with team_deps(self._definition) as deps:
                self._opened.set_result(deps)
                await self._closing.wait()
        except CallboardError as error:
            self._opened.set_exception(error)
        finally:
            self._opened.cancel()
