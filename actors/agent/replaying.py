"""Runs a function agent on its recorded answers, until it returns or must wait for new ones."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Any

from callboard.actors.agent.effects import Blocked, Request, RunFunction
from callboard.actors.context import Pending
from callboard.actors.tools.type_shape import marks_of
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.events.assignment import CallEnded
from callboard.contracts.values import as_text, digest, plain

QUIET_TURNS = 20
"""Turns of the event loop with no new request, after which a `gather` has made all of its own."""


class Replay:
    """Requests are matched by what they ask, not by order, which `gather` does not fix."""

    def __init__(self, effect: RunFunction) -> None:
        self._unasked: dict[str, deque[tuple[Request, CallEnded]]] = defaultdict(deque)
        for request, answer in effect.answered:
            self._unasked[_key(request)].append((request, answer))
        self._patience_seconds = 1 + 2 * effect.longest_run_seconds
        self._new: list[Request] = []
        self._asked = 0
        self._stirred = asyncio.Event()
        self._waits: list[asyncio.Future[None]] = []
        self._over = False
        self.unanswered: list[str] = []
        self.marks: dict[str, str] = {}

    def request(self, name: str, arguments: Any, *, delegate: bool) -> Pending:
        # Noted before it is awaited, since it may never be.
        self.unanswered.append(name)
        return self._answer(name, arguments, delegate)

    async def _answer(self, name: str, arguments: Any, delegate: bool) -> Any:
        if self._over:
            # From a `finally` as this run is unwound. The run that gets there for real will ask.
            raise asyncio.CancelledError
        request = Request(name, plain(arguments, f"The input for {name}"), delegate)
        self._asked += 1
        self._stirred.set()
        if not (recorded := self._unasked.get(_key(request))):
            self._new.append(request)
            self.marks |= marks_of(arguments)
            self._waits.append(never := asyncio.get_running_loop().create_future())
            return await never
        _, answer = recorded.popleft()
        self.unanswered.remove(name)
        if answer.failure:
            raise ToolError(answer.failure.message, code=answer.failure.code)
        return deepcopy(answer.output)

    async def run(self, function: Callable[[], Awaitable[object]]) -> object:
        """The function's output, or Blocked."""
        running = asyncio.ensure_future(_without_exit(function))
        running.add_done_callback(lambda _: self._stirred.set())
        try:
            while not (running.done() or self._new):
                await self._stirred.wait()
                self._stirred.clear()
            await self._let_others_ask(running)
            if running.done():
                output = running.result()
                self._require_the_same_course()
                return output
            self._require_the_same_course()
            return Blocked(tuple(self._new))
        finally:
            self._over = True
            for wait in self._waits:
                wait.cancel()
            if not running.done():
                running.cancel()
                await asyncio.gather(running, return_exceptions=True)

    async def _let_others_ask(self, running: asyncio.Future[object]) -> None:
        asked = -1
        while asked != self._asked and not running.done():
            asked = self._asked
            for _ in range(QUIET_TURNS):
                await asyncio.sleep(0)
        # A slower branch may not have reached what it asked for last time.
        give_up_at = asyncio.get_running_loop().time() + self._patience_seconds
        while any(self._unasked.values()) and not running.done():
            self._stirred.clear()
            try:
                async with asyncio.timeout_at(give_up_at):
                    await self._stirred.wait()
            except TimeoutError:
                return

    def _require_the_same_course(self) -> None:
        if skipped := next((queue[0][0] for queue in self._unasked.values() if queue), None):
            instead = f"asked for {_shown(self._new[0])}" if self._new else "returned"
            raise CallboardError(
                "nondeterministic",
                f"Run again, the function {instead} without asking for {_shown(skipped)}, as it "
                "did before. It must ask the same each time: put clocks, chance and I/O in tools.",
            )


async def _without_exit(function: Callable[[], Awaitable[object]]) -> object:
    try:
        return await function()
    except SystemExit as error:  # Out of a task, it would stop the event loop.
        raise RuntimeError(repr(error)) from error


def _key(request: Request) -> str:
    return digest(request.name, request.arguments, request.delegate)


def _shown(request: Request) -> str:
    return f"{request.name}({as_text(request.arguments)[:120]})"
