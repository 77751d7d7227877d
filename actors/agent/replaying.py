"""Runs a function agent on its recorded answers, until it returns or must wait for new ones."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Any

from callboard.actors.agent.effects import Blocked, Request, RunFunction
from callboard.actors.agent.refs import TaskRefs
from callboard.actors.context import Pending
from callboard.actors.tools.type_shape import marks_of
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.events.assignment import CallEnded
from callboard.contracts.files import Files
from callboard.contracts.values import as_text, digest

QUIET_TURNS = 20
"""After this many loop iterations with no new request, a `gather` has made all its requests."""


class Replay:
    """Matches requests to recorded answers by content, since `gather` does not fix their order."""

    def __init__(self, effect: RunFunction, refs: TaskRefs) -> None:
        self._refs, self.files = refs, Files()
        self._unasked: dict[str, deque[tuple[Request, CallEnded]]] = defaultdict(deque)
        for request, answer in effect.answered:
            self._unasked[_key(request)].append((request, answer))
        self._patience_seconds = 1 + 2 * effect.longest_run_seconds
        self._new: list[Request] = []
        self._asked = 0
        self._changed = asyncio.Event()
        self._waits: list[asyncio.Future[None]] = []
        self._over = False
        self.unanswered: list[str] = []
        self.marks: dict[str, str] = {}

    def is_behind(self) -> bool:
        """Whether the function has yet to ask for some of its recorded answers."""
        return any(self._unasked.values())

    def request(self, name: str, arguments: Any, *, delegate: bool) -> Pending:
        # Noted before it is awaited, since it may never be.
        self.unanswered.append(name)
        return self._answer(name, arguments, delegate)

    async def _answer(self, name: str, arguments: Any, delegate: bool) -> Any:
        if self._over:
            # Our cancellation has run a `finally` block. The last run will make this request.
            raise asyncio.CancelledError
        request = Request(name, self.files.take_from(arguments, f"The input for {name}"), delegate)
        self._asked += 1
        self._changed.set()
        if not (recorded := self._unasked.get(_key(request))):
            self._new.append(request)
            self.marks |= marks_of(arguments)
            self._waits.append(never := asyncio.get_running_loop().create_future())
            return await never
        _, answer = recorded.popleft()
        self.unanswered.remove(name)
        if answer.failure:
            raise ToolError(answer.failure.message, code=answer.failure.code)
        output = deepcopy(answer.output)
        return self._refs.with_files(output) if answer.files else output

    async def run(self, function: Callable[[], Awaitable[object]]) -> object:
        """Return the function's output, or `Blocked` if it has made new requests."""
        # Not in a TaskGroup, which would raise whatever the function raises as it is cancelled.
        # It takes this task's name, by which the agent is known if it blocks the event loop.
        name = current.get_name() if (current := asyncio.current_task()) else None
        running = asyncio.create_task(_without_exit(function), name=name)
        running.add_done_callback(lambda _: self._changed.set())
        try:
            while not (running.done() or self._new):
                await self._changed.wait()
                self._changed.clear()
            await self._wait_for_other_branches(running)
            if running.done():
                output = running.result()
                self._require_determinism()
                return output
            self._require_determinism()
            return Blocked(tuple(self._new))
        finally:
            self._over = True
            for wait in self._waits:
                wait.cancel()
            if not running.done():
                running.cancel()
                await asyncio.gather(running, return_exceptions=True)

    async def _wait_for_other_branches(self, running: asyncio.Future[object]) -> None:
        asked = -1
        while asked != self._asked and not running.done():
            asked = self._asked
            for _ in range(QUIET_TURNS):
                await asyncio.sleep(0)
        # A slower branch may not have reached what it asked for last time.
        give_up_at = asyncio.get_running_loop().time() + self._patience_seconds
        while any(self._unasked.values()) and not running.done():
            self._changed.clear()
            try:
                async with asyncio.timeout_at(give_up_at):
                    await self._changed.wait()
            except TimeoutError:
                return

    def _require_determinism(self) -> None:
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
