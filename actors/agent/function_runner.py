"""Performs a function agent's effect, and keeps its invocation for the next one.

Keeping it only saves a replay. Whenever there is doubt about one, it is closed.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from msgspec import structs

from callboard.actors.agent import recorded_steps, validation
from callboard.actors.agent.effects import (
    KEPT_SECONDS,
    Blocked,
    Returned,
    RunFunction,
    StepResult,
)
from callboard.actors.agent.exceptions import raised_by
from callboard.actors.agent.invocation import Invocation
from callboard.actors.agent.progress import BURST
from callboard.actors.agent.refs import TaskRefs
from callboard.actors.agent.resolved import ResolvedAgent
from callboard.actors.agent.user_code import CLEAN_UP_SECONDS, OnOutcome, UserCodeRunner
from callboard.actors.context import Context
from callboard.actors.runtime.turn import Job
from callboard.actors.threads import in_thread
from callboard.actors.tools.type_shape import marks_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import files_in

MOST_KEPT = 1024
KEPT_ASLEEP_SECONDS = 30.0
"""For one that waits only for time or a signal."""


@dataclass(eq=False)
class _Kept:
    invocation: Invocation
    context: Context
    job: Job
    """The latest effect that advanced it."""
    on_progress: Callable[[str], None] | None = None
    unsent_notes: deque[str] = field(default_factory=lambda: deque(maxlen=BURST))
    expiry: asyncio.TimerHandle | None = None

    def note(self, text: str) -> None:
        if not self.invocation.is_behind:
            (self.on_progress or self.unsent_notes.append)(text)

    def fits(self, job: Job, effect: RunFunction) -> bool:
        own, invocation = self.job, self.invocation
        is_same = own.deps is job.deps and own.variables is job.variables
        is_same = is_same and own.trace_id == job.trace_id
        return is_same and not invocation.has_strayed and invocation.batches <= effect.batch_count


class FunctionRunner:
    def __init__(self, agent: ResolvedAgent, user_code: UserCodeRunner) -> None:
        self._agent, self._user_code = agent, user_code
        self._kept: dict[tuple[str, str], _Kept] = {}
        """The suspended invocations, oldest first."""
        self._unwinding: set[asyncio.Task[object]] = set()

    def discard(self, task: str, step: str) -> None:
        if kept := self._take(task, step):
            self._close(kept, is_wanted=False)

    async def close(self) -> None:
        for task, step in list(self._kept):
            self.discard(task, step)
        if self._unwinding:
            await asyncio.wait(self._unwinding, timeout=CLEAN_UP_SECONDS)

    async def run(
        self,
        job: Job,
        effect: RunFunction,
        new_context: Callable[[], tuple[Context, TaskRefs]],
        on_progress: Callable[[str], None],
        report: OnOutcome,
    ) -> None:
        if (old := self._kept.get((job.task, job.step))) and not old.fits(job, effect):
            self.discard(job.task, job.step)
        if not (found := self._take(job.task, job.step)):
            context, refs = new_context()
            kept = _Kept(Invocation(refs), context, job)
        elif (kept := found).job.effect == effect.blocked_in:
            kept.invocation.forget_stored()
        kept.job, kept.on_progress = job, on_progress
        while kept.unsent_notes:
            on_progress(kept.unsent_notes.popleft())

        async def advance() -> object:
            outcome = None
            try:
                outcome = await self._advance(kept, effect, is_new=not found)
                return outcome
            finally:
                kept.on_progress = None
                if isinstance(outcome, Blocked) and not self._user_code.is_aborted(job):
                    self._keep(kept, effect, outcome)
                elif (running := self._close(kept)) and not running.done():
                    await asyncio.gather(running, return_exceptions=True)

        limit, guest = effect.limit_seconds, f"The agent {self._agent.name}"
        await self._user_code.run(
            job, advance, limit, report, kept.context.cancelled, code="agent_error", guest=guest
        )

    async def _start(self, kept: _Kept, effect: RunFunction) -> None:
        function, invocation, context = self._agent.function, kept.invocation, kept.context
        if function is None:
            raise CallboardError("not_allowed", f"{self._agent.name} is no longer a function.")
        known, _, checked_input = effect.call_context.validation
        await invocation.refs.load(files_in([effect.input, checked_input, context.history], known))
        history = invocation.refs.with_files(context.history)
        own = replace(context, history=history, _requester=invocation, _on_progress=kept.note)
        invocation.start(partial(function, effect.input, own))

    async def _advance(self, kept: _Kept, effect: RunFunction, *, is_new: bool) -> object:
        invocation, checks, refs = kept.invocation, effect.checks, kept.invocation.refs
        refs.allow(effect.call_context.refs)
        if is_new:
            await self._start(kept, effect)
        output = await invocation.advance(effect, partial(self._run_step, kept))
        files, changed = invocation.files, invocation.has_changed_prompts
        marks = {**effect.call_context.validation.marks, **invocation.marks, **files.marks}
        if isinstance(output, Blocked):
            output = structs.replace(output, spare=invocation.spare, has_changed_prompts=changed)
            check = partial(validation.check_call, checks)
            checked = [
                await in_thread(partial(check, each.name, each.arguments, marks))
                if each.kind == "tool" and each.name in checks.arguments
                else None
                for each in output.requests
            ]
            blobs, made = refs.made | files.blobs, refs.made_refs
            return structs.replace(
                output, blobs=blobs, refs=made, checked=tuple(checked), marks=marks
            )
        stored = files.take_from(output, f"The output of {self._agent.name}")
        shape, dropped = checks.output, tuple(+invocation.unanswered)
        validate = partial(validation.check, shape, output, marks) if shape else None
        result = await in_thread(validate) if validate else None
        marks = files.marks | ({} if shape else marks_of(output))
        blobs, made = refs.made | files.blobs, refs.made_refs
        returned = Returned(stored, blobs, made, dropped=dropped, marks=marks, checked=result)
        return structs.replace(returned, spare=invocation.spare, has_changed_prompts=changed)

    async def _run_step(self, kept: _Kept, function: Callable[[], Any]) -> StepResult:
        try:
            return await recorded_steps.run(function, kept.invocation.files)
        except BaseException as error:
            self._user_code.absorb(error, kept.job, "A step raised")
            return StepResult(failure=raised_by(error, "step_error").failure)

    def _keep(self, kept: _Kept, effect: RunFunction, blocked: Blocked) -> None:
        key, awaited = (kept.job.task, kept.job.step), (*effect.waiting, *blocked.requests)
        seconds = KEPT_ASLEEP_SECONDS if all(each.is_timed for each in awaited) else KEPT_SECONDS
        if all(each.kind == "sleep" and each.arguments["seconds"] > seconds for each in awaited):
            self._close(kept)
            return
        self.discard(*key)  # An owner that was presumed dead may have got this far too.
        kept.expiry = asyncio.get_running_loop().call_later(seconds, self.discard, *key)
        self._kept[key] = kept
        if len(self._kept) > MOST_KEPT:
            self.discard(*next(iter(self._kept)))

    def _take(self, task: str, step: str) -> _Kept | None:
        if (kept := self._kept.pop((task, step), None)) and kept.expiry:
            kept.expiry.cancel()
        return kept

    def _close(self, kept: _Kept, *, is_wanted: bool = True) -> asyncio.Task[object] | None:
        if not is_wanted:
            kept.context.cancelled.set()
        if (running := kept.invocation.close()) and not running.done():
            self._unwinding.add(running)
            running.add_done_callback(self._unwinding.discard)
        return running
