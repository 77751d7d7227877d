"""Performs an agent's effects: model calls, tools, its own function, and pauses."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from typing import Any

from callboard.actors.agent.effects import (
    Blocked,
    CallModel,
    CutShort,
    Pause,
    Raised,
    Returned,
    RunFunction,
    RunTool,
    Surroundings,
)
from callboard.actors.agent.exceptions import raised_by
from callboard.actors.agent.kit import READ_REF, Kit
from callboard.actors.agent.refs import TaskRefs
from callboard.actors.agent.replaying import Replay
from callboard.actors.agent.streaming import Broadcast
from callboard.actors.context import Context
from callboard.actors.models.base import ModelClient
from callboard.actors.runtime.post import Post
from callboard.actors.runtime.presence import Presence
from callboard.contracts.errors import CallboardError, Failure, describe
from callboard.contracts.models import ModelFault
from callboard.contracts.recent import Recent
from callboard.contracts.values import digest, plain

Report = Callable[[Any], Awaitable[None]]
CLEAN_UP_SECONDS = 2.0
REMEMBERED = 1024
performing: ContextVar[tuple[str, str]] = ContextVar("performing")
"""The agent and assignment that the current effect is for, which a scripted world needs."""
log = logging.getLogger("callboard.agent")


class Hands:
    def __init__(
        self, kit: Kit, model: ModelClient | None, post: Post, presence: Presence, deps: object
    ) -> None:
        self._kit, self._model = kit, model
        self._post, self._presence = post, presence
        self._deps = deps
        self._timers: dict[tuple[str, str], set[asyncio.Timeout]] = defaultdict(set)
        self._aborted: Recent[tuple[str, str], None] = Recent(REMEMBERED)
        self._last_results: Recent[str, Returned] = Recent(REMEMBERED)
        self.acting = 0
        """How many calls that change the world are under way. Stopping should wait for them."""

    def abort(self, task: str, step: str) -> None:
        # Remembered, since the hint can overtake the start of the effect that it is about.
        self._aborted.remember((task, step), None)
        for timer in self._timers.get((task, step), ()):
            if not timer.expired():
                timer.reschedule(0)

    async def perform(self, task: str, step: str, name: str, effect: Any, report: Report) -> None:
        performing.set((self._kit.name, step))
        match effect:
            case CallModel():
                await report(await self._call_model(task, step, name, effect))
            case RunTool():
                await self._run_tool(task, step, effect, report)
            case RunFunction():
                await self._run_function(task, step, effect, report)
            case Pause(seconds):
                async with self._limited(task, step, None):
                    await asyncio.sleep(seconds)
                await report(None)

    @asynccontextmanager
    async def _limited(
        self, task: str, step: str, seconds: float | None, *, abortable: bool = True
    ) -> AsyncIterator[None]:
        """Leaves the block quietly at the time limit, or on an abort."""
        key = (task, step)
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

    async def _call_model(self, task: str, step: str, name: str, effect: CallModel) -> object:
        if self._model is None:
            return ModelFault("rejected", f"{self._kit.name} no longer has a model.")
        if (task, step) in self._aborted:
            return ModelFault("transient", "Aborted before it was sent.")
        broadcast = Broadcast(self._presence, self._kit.name, task, step, name)
        outcome: object = None
        async with broadcast, self._limited(task, step, effect.limit_seconds):
            on_text = broadcast.add if effect.broadcast else lambda _: None
            outcome = await self._model.complete(effect.request, on_text)
        if isinstance(outcome, ModelFault):
            await broadcast.retract()
        return outcome or CutShort(broadcast.text)

    def _context(self, task: str, surroundings: Surroundings, refs: TaskRefs) -> Context:
        return Context(
            task,
            agent=self._kit.name,
            idempotency_key=surroundings.idempotency_key,
            metadata=deepcopy(surroundings.metadata),
            deps=self._deps,
            _refs=refs,
        )

    async def _run_tool(self, task: str, step: str, effect: RunTool, report: Report) -> None:
        offer, name = effect.offer, effect.offer.tool.name
        memo = digest(name, effect.arguments, effect.surroundings.metadata) if offer.stale else ""
        if effect.stale_only:
            down = Failure(
                "breaker_open", f"{name} keeps failing, and has no earlier result for this."
            )
            last = self._last_results.get(memo)
            await report(Returned(last.output, last.blobs, stale=True) if last else Raised(down))
            return
        refs = TaskRefs(self._post, task, effect.surroundings.refs)
        context = self._context(task, effect.surroundings, refs)

        async def run() -> object:
            if tool := self._kit.tools.get(name):
                output = await tool.run(deepcopy(effect.arguments), context)
            elif name == READ_REF.tool.name:
                page, size = effect.arguments.get("page", 1), effect.page_characters
                output = await refs.page(effect.arguments["ref"], int(page), size)
            else:
                raise CallboardError("not_allowed", f"{name} has been removed from the team.")
            try:
                returned = Returned(plain(output, f"The result of {name}"), refs.made)
            except CallboardError as error:
                if offer.effect == "read":
                    raise
                # It has acted. Calling that a failure would invite the model to act again.
                return Returned(f"Done, but the result is lost. {error}")
            if memo:
                self._last_results.remember(memo, returned)
            return returned

        acts = offer.effect != "read"
        await self._run(task, step, run, context, effect.limit_seconds, report, acts=acts)

    async def _run_function(
        self, task: str, step: str, effect: RunFunction, report: Report
    ) -> None:
        refs, replay = TaskRefs(self._post, task, effect.surroundings.refs), Replay(effect)
        context = replace(self._context(task, effect.surroundings, refs), _leader=replay)
        function = self._kit.function

        async def run() -> object:
            if function is None:
                raise CallboardError("not_allowed", f"{self._kit.name} is no longer a function.")
            output = await replay.run(lambda: function(effect.input, context))
            if isinstance(output, Blocked):
                return Blocked(output.requests, refs.made)
            output = plain(output, f"The output of {self._kit.name}")
            return Returned(output, refs.made, dropped=tuple(replay.unanswered))

        await self._run(task, step, run, context, effect.limit_seconds, report, code="agent_error")

    async def _run(
        self,
        task: str,
        step: str,
        work: Callable[[], Awaitable[object]],
        context: Context,
        limit_seconds: float,
        report: Report,
        *,
        acts: bool = False,
        code: str = "tool_error",
    ) -> None:
        """An action is never aborted, and its outcome is reported even if it comes too late."""
        running = asyncio.create_task(_caught(work, code, task))
        self.acting += acts
        try:
            try:
                async with self._limited(task, step, limit_seconds, abortable=not acts):
                    await asyncio.wait([running])
                if running.done():
                    await report(_outcome_of(running, code))
                    return
                context.cancelled.set()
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


async def _abandon(running: asyncio.Task[object]) -> None:
    """The first cancellation waits for a thread; the second leaves it behind."""
    if running.cancel():
        await asyncio.sleep(0)
        running.cancel()


def _outcome_of(running: asyncio.Task[object], code: str) -> object:
    if not running.cancelled():
        return running.result()
    # Nothing says how far it got, so for a `once` tool this is an unknown outcome.
    return Raised(Failure("timeout" if code == "tool_error" else code, "It cancelled itself."))


async def _caught(work: Callable[[], Awaitable[object]], code: str, task: str) -> object:
    try:
        return await work()
    except (asyncio.CancelledError, KeyboardInterrupt):
        raise
    except CallboardError as error:
        return Raised(Failure(error.code, describe(error)))
    except BaseException as error:  # Also sys.exit(), and a panic in a library written in Rust.
        log.info("A function raised", exc_info=error, extra={"task": task})
        return raised_by(error, code)
