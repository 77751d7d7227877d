"""One call of a function agent's function, which stays suspended while it waits for answers.

It is only ever given recorded answers, in the batches in which they were first given. So a new
invocation, after a crash, goes the same way as the old one did, even if its branches race.
"""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from callboard.actors.agent import guest_prompts, recorded_steps
from callboard.actors.agent.effects import Batch, Blocked, Request, RunFunction, StepResult
from callboard.actors.agent.refs import TaskRefs
from callboard.actors.context import Pending, RequestKind
from callboard.actors.tools.type_shape import marks_of
from callboard.contracts.errors import CallboardError, ToolError, WaitTimeoutError
from callboard.contracts.events.assignment import CallEnded
from callboard.contracts.files import Files
from callboard.contracts.values import as_text

if TYPE_CHECKING:
    from openai import AsyncOpenAI

QUIET_TURNS = 20
"""After this many loop iterations with no new request, a `gather` has made all its requests."""
BRANCH_SECONDS = 0.25
"""Before a wait that may take days, how long other branches get to make their next request."""
DOUBT_SECONDS = 10.0
"""On a replay, how long a slower branch gets before its stored answer goes to an unlike prompt."""
RIVALS = 8
"""A changed prompt is also compared with this many of those that were recorded next."""
MOST_REFUSALS = 100
"""A function that asks this often after its cancellation is ignoring it, and is slowed down."""
RunStep = Callable[[Callable[[], Any]], Awaitable[StepResult]]


@dataclass(eq=False)
class _Asked:
    request: Request
    answer: asyncio.Future[CallEnded]
    marks: dict[str, str]
    function: Callable[[], Any] | None
    step: asyncio.Future[StepResult] | None = None


class Invocation:
    """Matches requests to recorded answers by content, since `gather` does not fix their order."""

    def __init__(self, refs: TaskRefs) -> None:
        self.refs, self.files = refs, Files()
        self.marks: dict[str, str] = {}
        self.unanswered = Counter[str]()
        self.batches = 0
        """How many batches of answers it has been given."""
        self.is_behind = False
        """Whether it is repeating what an earlier invocation did."""
        self.has_strayed = False
        """It gave up a request between effects, as on a timeout. No replay would do the same."""
        self.has_changed_prompts = False
        self._loop = asyncio.get_running_loop()
        self._refusals = 0
        self._doubted_seconds = 0.0
        """How long it has waited in vain for a slower branch, which it does only once."""
        self._asked: dict[str, deque[_Asked]] = defaultdict(deque)
        self._in_order: dict[_Asked, None] = {}
        self._spare_signals: dict[str, deque[CallEnded]] = defaultdict(deque)
        self._requests = 0
        self._changed = asyncio.Event()
        self._running: asyncio.Task[object] | None = None
        self._is_suspended = self._is_closed = self._has_branches = self._waited = False

    def start(self, function: Callable[[], Awaitable[object]]) -> None:
        # Not in a TaskGroup, since it outlives the effect. `close` ends it.
        self._running = asyncio.create_task(_without_exit(function))
        self._running.add_done_callback(self._on_end)

    def _on_end(self, running: asyncio.Task[object]) -> None:
        if not running.cancelled():
            running.exception()  # If it is no longer wanted, nothing else will read this.
        self.has_strayed |= self._is_suspended
        self._changed.set()

    def close(self) -> asyncio.Task[object] | None:
        """Cancel the function, and return its task, which may still have to unwind."""
        self._is_closed = True
        for asked in self._in_order:
            asked.answer.cancel()
            if asked.step:
                asked.step.cancel()
        if self._running:
            self._running.cancel()
        return self._running

    def forget_stored(self) -> None:
        """Drop the refs, files and marks that it has made so far, now that they are stored."""
        self.refs.made, self.files, self.marks = {}, Files(), {}

    def request(
        self, kind: RequestKind, name: str, arguments: Any, function: Any = None
    ) -> Pending:
        recorded_steps.refuse_inside_a_step()
        self.unanswered[name] += 1  # Noted before it is awaited, since it may never be.
        return self._answer(Request(name, arguments, kind), function)

    def openai(self) -> "AsyncOpenAI":
        from callboard.actors.agent.openai_client import GuestClient

        return GuestClient.asking(partial(self.request, "model", guest_prompts.NAME))

    async def _answer(self, request: Request, function: Callable[[], Any] | None) -> Any:
        if asyncio.get_running_loop() is not self._loop:  # `asyncio.run`, in a thread.
            on_our_loop = asyncio.run_coroutine_threadsafe(
                self._answer(request, function), self._loop
            )
            return await asyncio.wrap_future(on_our_loop)
        if self._is_closed:
            self._refusals += 1
            if self._refusals > MOST_REFUSALS:
                await asyncio.sleep(1)
            # Our cancellation has run a `finally` block. A later invocation makes this request.
            raise asyncio.CancelledError
        name, marks = request.name, marks_of(request.arguments)
        try:
            stored = self.files.take_from(request.arguments, f"The input for {name}")
        except CallboardError:
            self.unanswered[name] -= 1
            raise
        request = replace(request, arguments=stored)
        if request.kind == "wait" and (spare := self._spare_signals.get(name)):
            answer = spare.popleft()
        else:
            asked = _Asked(request, self._loop.create_future(), marks, function)
            self._asked[request.key].append(asked)
            self._in_order[asked] = None
            self._requests += 1
            self._has_branches |= asyncio.current_task() is not self._running
            self._changed.set()
            try:
                answer = await asked.answer
            except asyncio.CancelledError:
                self.has_strayed |= self._is_suspended
                self.unanswered[name] -= request.is_timed  # The loser of a race is no mistake.
                raise
        self.unanswered[name] -= 1
        if failure := answer.failure:
            is_late = request.kind == "wait" and failure.code == "timeout"
            raise (WaitTimeoutError if is_late else ToolError)(failure.message, code=failure.code)
        output = deepcopy(answer.output)
        output = await recorded_steps.restored(function, answer, output) if function else output
        return self.refs.with_files(output) if answer.files else output

    async def advance(self, effect: RunFunction, run_step: RunStep) -> object:
        """Give it the answers that it lacks. Return its output, or `Blocked` if it must wait."""
        running, current = self._running, asyncio.current_task()
        assert running and current
        running.set_name(current.get_name())  # By which it is known if it blocks the event loop.
        self._is_suspended, doubted = False, self._doubted_seconds
        while self.batches < effect.batch_count:
            self.is_behind = True
            await self._give(effect, effect.batches[self.batches])
            self.batches += 1
        self.is_behind = False
        blocked = await self._run_until_blocked(effect, run_step)
        if running.done():
            return running.result()
        self._is_suspended = True
        return replace(blocked, idle_seconds=blocked.idle_seconds + self._doubted_seconds - doubted)

    async def _give(self, effect: RunFunction, batch: Batch) -> None:
        if self._waited:  # It may have asked for all this already, and not yet used the last.
            await self._is_running_when_quiet()
        await self._expect(effect, [*(request for request, _ in batch.answers), *batch.waiting])
        await self.refs.load(file for _, answer in batch.answers for file in answer.files)
        self._waited = bool(batch.waiting)
        for request, answer in batch.answers:
            asked = (queue := self._asked[request.key]).popleft()
            del self._in_order[asked]
            if not queue:
                del self._asked[request.key]
            if not asked.answer.done():
                asked.answer.set_result(answer)
            elif request.kind == "wait" and not answer.failure:
                self._pass_on(request.name, answer)

    @property
    def spare(self) -> tuple[str, ...]:
        return tuple(answer.call for kept in self._spare_signals.values() for answer in kept)

    def _pass_on(self, signal: str, answer: CallEnded) -> None:
        """A wait that the function has cancelled got a signal, which another wait must have."""
        for asked in self._in_order:
            request = asked.request
            if (request.kind, request.name) == ("wait", signal) and not asked.answer.done():
                asked.answer.set_result(answer)
                return
        self._spare_signals[signal].append(answer)

    async def _expect(self, effect: RunFunction, requests: list[Request]) -> None:
        """Wait until the function has made these requests, as an earlier invocation did."""
        assert self._running
        wanted, give_up_at = Counter(request.key for request in requests), None
        for request in requests:
            while len(self._asked.get(request.key, ())) < wanted[request.key]:
                other = next(
                    (a.request for a in self._in_order if a.request.key not in wanted), None
                )
                now = asyncio.get_running_loop().time()
                if request.kind == "model" and await self._match_changed(effect, request, wanted):
                    continue
                if other and give_up_at is None:  # A slower branch may yet make it.
                    give_up_at = now + effect.patience_seconds
                if self._running.done():
                    self._running.result()
                    raise _nondeterministic("returned", request)
                if other and give_up_at is not None and now >= give_up_at:
                    raise _nondeterministic(f"asked for {_shown(other)}", request)
                await self._wait_for_change(give_up_at - now if other and give_up_at else None)

    async def _match_changed(
        self, effect: RunFunction, recorded: Request, wanted: Counter[str]
    ) -> bool:
        """Let a prompt that nothing else needs stand for this one. Return whether to look again.

        Frameworks put clocks and random ids in prompts, and the answer must not be bought again.
        """
        changed = [
            asked
            for key, queue in self._asked.items()
            for asked in islice(queue, wanted[key], None)
            if asked.request.kind == "model"
        ]
        if not changed:
            return False
        answered = (r for batch in effect.batches[self.batches :] for r, _ in batch.answers)
        later = {request.key: request for request in answered if request.kind == "model"}
        asked = max(changed, key=lambda each: _fit(each.request, recorded, later))
        # A slower branch may yet ask exactly this, or else ask what is more like it.
        if self._has_branches:
            missing = wanted - Counter({key: len(queue) for key, queue in self._asked.items()})
            may_come = not self.has_changed_prompts or len(changed) < missing.total()
            if not self._doubted_seconds and _is_doubtful(asked.request, recorded, later):
                seconds = min(DOUBT_SECONDS, effect.limit_seconds / 4)
                if asked.request.key in later:  # It may not have changed at all, and only be early.
                    seconds = max(seconds, effect.patience_seconds)
                if await self._wait_for_change(seconds):
                    return True
                self._doubted_seconds = seconds
            elif may_come and await self._wait_for_change(BRANCH_SECONDS):
                return True
        (queue := self._asked[asked.request.key]).remove(asked)
        if not queue:
            del self._asked[asked.request.key]
        asked.request, self.has_changed_prompts = recorded, True
        self._asked[recorded.key].append(asked)
        return True

    async def _run_until_blocked(self, effect: RunFunction, run_step: RunStep) -> Blocked:
        assert self._running
        await self._expect(effect, list(effect.waiting))
        idle, new = 0.0, list[_Asked]()
        while await self._is_running_when_quiet():
            new = self._unrecorded(effect)
            for asked in new:
                if asked.function and not asked.step:
                    asked.step = asyncio.ensure_future(run_step(asked.function))
                    asked.step.add_done_callback(lambda _: self._changed.set())
            awaited = any(not asked.answer.done() for asked in self._in_order)
            if not awaited or any(asked.step and not asked.step.done() for asked in new):
                await self._wait_for_change(None)
            elif not self._has_branches or not all(asked.request.is_timed for asked in new):
                break
            elif not await self._wait_for_change(BRANCH_SECONDS):
                idle = BRANCH_SECONDS
                break
        if self._running.done():
            return Blocked(())
        for asked in new:
            self.marks |= asked.marks
        steps = tuple(asked.step.result() if asked.step else None for asked in new)
        return Blocked(tuple(asked.request for asked in new), steps=steps, idle_seconds=idle)

    async def _is_running_when_quiet(self) -> bool:
        assert self._running
        requests = -1
        while requests != self._requests and not self._running.done():
            requests = self._requests
            for _ in range(QUIET_TURNS):
                await asyncio.sleep(0)
        return not self._running.done()

    def _unrecorded(self, effect: RunFunction) -> list[_Asked]:
        recorded, new = Counter(request.key for request in effect.waiting), []
        for asked in self._in_order:
            recorded[asked.request.key] -= 1
            new += [asked] if recorded[asked.request.key] < 0 else []
        return new

    async def _wait_for_change(self, seconds: float | None) -> bool:
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        return self._changed.is_set()


def _fit(asked: Request, recorded: Request, later: dict[str, Request]) -> tuple[object, ...]:
    """Rank a prompt as a stand-in. A new time counts for less than any other word that differs."""
    return (
        asked.key not in later,
        guest_prompts.differ_only_in_numbers(asked, recorded),
        guest_prompts.likeness(asked, recorded),
    )


def _is_doubtful(asked: Request, recorded: Request, later: dict[str, Request]) -> bool:
    """Whether it may well be another branch's question, and not the recorded one at a new time."""
    if asked.key in later or not guest_prompts.differ_only_in_numbers(asked, recorded):
        return True
    likeness = partial(guest_prompts.likeness, asked)
    return max(map(likeness, islice(later.values(), RIVALS))) > likeness(recorded)


async def _without_exit(function: Callable[[], Awaitable[object]]) -> object:
    try:
        return await function()
    except SystemExit as error:  # Out of a task, it would stop the event loop.
        raise RuntimeError(repr(error)) from error


def _nondeterministic(instead: str, skipped: Request) -> CallboardError:
    return CallboardError(
        "nondeterministic",
        f"Run again, the function {instead} without asking for {_shown(skipped)}, as it did "
        "before. It must ask the same each time: put clocks, chance and reads in `context.step`.",
    )


def _shown(request: Request) -> str:
    return f"{request.name}({as_text(request.arguments)[:120]})"
