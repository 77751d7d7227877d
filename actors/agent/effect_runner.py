"""Performs an agent's effects: model calls, tools, validators, its own function, and pauses."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from typing import Any

from msgspec import json, structs

from callboard.actors.agent import hooks, validation
from callboard.actors.agent.effects import (
    CallContext,
    CallModel,
    CheckInput,
    CutShort,
    Pause,
    Raised,
    Replied,
    Returned,
    RunFunction,
    RunGuards,
    RunTool,
    WriteInstructions,
)
from callboard.actors.agent.function_runner import FunctionRunner
from callboard.actors.agent.model_queue import ModelQueue
from callboard.actors.agent.progress import Notes
from callboard.actors.agent.prompts import files_by_position
from callboard.actors.agent.refs import TaskRefs
from callboard.actors.agent.resolved import READ_REF, ResolvedAgent
from callboard.actors.agent.stale import StaleResults
from callboard.actors.agent.streaming import Broadcast
from callboard.actors.agent.user_code import OnOutcome, UserCodeRunner
from callboard.actors.agent.validation import Checked
from callboard.actors.context import Context
from callboard.actors.models.base import ModelClient
from callboard.actors.runtime.presence import Presence
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.runtime.turn import Job
from callboard.actors.threads import in_thread
from callboard.actors.tools.type_shape import marks_of
from callboard.contracts.conversation import answer_of
from callboard.contracts.errors import CallboardError, ToolError, describe
from callboard.contracts.files import Files, blob_of, files_in
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest
from callboard.contracts.values import remains_of
from callboard.observability.joining import TraceJoiner

MOST_REFUSALS = 30
"""A call that gets this many 429s in a row, while others get through, is itself the cause."""
_NOT_SENT = "Aborted before it was sent."
performing: ContextVar[tuple[str, str]] = ContextVar("performing")
"""The agent and assignment of the current effect. Simulated models and tools read it."""


class EffectRunner:
    def __init__(
        self,
        agent: ResolvedAgent,
        model: ModelClient | None,
        signed: SignedBus,
        presence: Presence,
        queue: ModelQueue | None = None,
        shared_deps: Callable[[], object] = lambda: None,
    ) -> None:
        """`queue` is the model's, which its agents share."""
        self._queue = queue or ModelQueue(None, signed.bus.monotonic)
        self._agent, self._model = agent, model
        self._signed, self._presence = signed, presence
        self._user_code = UserCodeRunner(agent.definition.secrets, presence.guests)
        self._traces = TraceJoiner(agent.definition.env)
        self._stale = StaleResults(agent, signed, shared_deps)
        self._functions = FunctionRunner(agent, self._user_code)

    @property
    def acting(self) -> int:
        """How many calls that change the world are under way. Stopping should wait for them."""
        return self._user_code.acting

    def abort(self, task: str, step: str) -> None:
        self._user_code.abort(task, step)
        self._functions.discard(task, step)

    async def close(self) -> None:
        await self._functions.close()

    async def perform(self, job: Job, effect: Any, report: OnOutcome) -> None:
        performing.set((self._agent.name, job.step))

        async def report_masked(result: object) -> None:
            await report(self._user_code.masked(result))

        match effect:
            case CallModel():
                await self._call_model(job, effect, report_masked)
            case RunTool() | RunFunction() | WriteInstructions() | RunGuards():
                await self._run_users_code(job, effect, report_masked)
            case CheckInput():
                check = partial(in_thread, partial(_check_input, effect))
                await self._user_code.run(job, check, effect.limit_seconds, report_masked)
            case Pause(seconds, abortable):
                async with self._user_code.limited(job, None, abortable=abortable):
                    await asyncio.sleep(seconds)
                await report(None)

    async def _run_users_code(self, job: Job, effect: Any, report: OnOutcome) -> None:
        name, call = self._agent.name, effect.call if isinstance(effect, RunTool) else ""
        secrets = self._agent.definition.secrets
        notes = Notes(partial(self._presence.signal, name), secrets, name, job, call)

        async def report_after_notes(result: object) -> None:
            await notes.flush()
            await report(result)

        place = (job.step, job.effect) if call else (job.step,)
        with closing(notes), self._traces.under(job.trace_id, job.task, *place):
            if isinstance(effect, RunTool):
                await self._run_tool(job, effect, notes, report_after_notes)
            elif isinstance(effect, RunFunction):
                await self._run_function(job, effect, notes, report_after_notes)
            else:
                await self._run_hook(job, effect, notes, report_after_notes)

    async def _call_model(self, job: Job, effect: CallModel, report: OnOutcome) -> None:
        queued_at = self._signed.bus.monotonic()
        reply, began = await self._ask_in_turn(job, effect)
        queued = round(began - queued_at, 3)
        if not isinstance(reply, ModelReply):
            await report(structs.replace(reply, queued_seconds=queued))
        elif not validation.concerns(effect.checks, reply):
            await report(Replied(reply, (), queued))
        else:

            async def report_with_reply(result: Any) -> None:
                # The reply has been paid for, so it is stored whatever became of the validators.
                if not isinstance(result, tuple):
                    why = result.failure.message if isinstance(result, Raised) else "time ran out"
                    result = (Checked(error=f"validation failed: {why}"),) * (len(reply.calls) or 1)
                await report(Replied(reply, result, queued))

            check = partial(validation.check_reply, effect.checks, reply)
            left = effect.limit_seconds - (self._signed.bus.monotonic() - began)
            await self._user_code.run(job, partial(in_thread, check), left, report_with_reply)

    async def _ask_in_turn(
        self, job: Job, effect: CallModel
    ) -> tuple[ModelReply | ModelFault | CutShort, float]:
        """Call the model when its queue allows. Return the outcome, and when that call began."""
        with self._presence.breakers.calling(f"model:{self._agent.model}") as call:
            for refusals in range(MOST_REFUSALS):
                if not (ticket := self._queue.enter_now()):
                    async with self._user_code.limited(job, None):  # An abort ends the wait.
                        ticket = await self._queue.enter(effect.priority, again=refusals == 1)
                if not ticket:
                    return ModelFault("transient", _NOT_SENT), self._signed.bus.monotonic()
                outcome = None
                try:
                    outcome = await self._ask_model(job, effect)
                finally:
                    is_throttled = self._queue.leave(ticket, f"{job.task} {job.step}", outcome)
                if not is_throttled:
                    break
            assert outcome and ticket
            call.answered = isinstance(outcome, ModelReply)
            return outcome, ticket.began

    async def _ask_model(self, job: Job, effect: CallModel) -> ModelReply | ModelFault | CutShort:
        if self._model is None:
            return ModelFault("rejected", f"{self._agent.name} no longer has a model.")
        try:
            request = await self._with_file_data(job.task, effect.request)
        except CallboardError as error:
            return ModelFault("rejected", f"A file for the prompt cannot be read. {error.message}")
        if self._user_code.is_aborted(job):
            return ModelFault("transient", _NOT_SENT)
        broadcast = Broadcast(self._presence, self._agent.name, job.task, job.step, job.effect)
        outcome: ModelReply | ModelFault | None = None
        async with broadcast, self._user_code.limited(job, effect.limit_seconds):
            on_text = broadcast.add if effect.broadcast else lambda _: None
            try:
                outcome = await self._model.complete(request, on_text)
            except BaseException as error:
                self._user_code.absorb(error, job, "A model call raised")
                message = f"The model call raised {describe(error)}"
                outcome = ModelFault("rejected", message, maybe_billed=True)
        if isinstance(outcome, ModelFault):
            await broadcast.retract()
        return outcome or CutShort(broadcast.text)

    async def _with_file_data(self, task: str, request: ModelRequest) -> ModelRequest:
        messages = list(request.messages)
        for at, files in files_by_position(request.messages):
            blobs = [await self._signed.get_blob(task, blob_of(file["ref"])) for file in files]
            loaded = [file | json.decode(blob) for file, blob in zip(files, blobs, strict=True)]
            messages[at] = messages[at] | {"files": loaded}
        return structs.replace(request, messages=messages)

    def _context(
        self, job: Job, call_context: CallContext, refs: TaskRefs, notes: Notes
    ) -> Context:
        return Context(
            job.task,
            agent=self._agent.name,
            idempotency_key=call_context.idempotency_key,
            metadata=deepcopy(call_context.metadata),
            tenant=call_context.tenant,
            deps=job.deps,
            history=[deepcopy((past.input, answer_of(past))) for past in call_context.history],
            _validation=call_context.validation,
            _refs=refs,
            _on_progress=notes.add,
        )

    async def _run_tool(self, job: Job, effect: RunTool, notes: Notes, report: OnOutcome) -> None:
        offer, name = effect.offer, effect.offer.tool.name
        if effect.stale_only:
            await report(await self._stale.instead_of_calling(job, effect))
            return
        refs = TaskRefs(self._signed, job.task, effect.call_context.refs)
        context = self._context(job, effect.call_context, refs, notes)

        async def run() -> object:
            marks, _, checked = effect.call_context.validation
            await refs.load(files_in([effect.arguments, checked], marks))
            if tool := await self._agent.tool_for(offer):
                with self._presence.breakers.calling(f"tool:{offer.source}") as call:
                    output = await tool.run(deepcopy(effect.arguments), context)
                    call.answered = True
            elif name == READ_REF.tool.name:
                page, size = effect.arguments.get("page", 1), effect.page_characters
                output = await refs.page(effect.arguments["ref"], int(page), size)
            else:
                raise ToolError(f"{name} has been removed from the team.", code="not_allowed")
            files = Files()
            try:
                stored = files.take_from(output, f"The result of {name}")
            except Exception as error:
                if offer.effect == "read":
                    raise
                # The tool has acted. Reporting a failure would invite the model to act again.
                lost = describe(error)
                remains = await in_thread(partial(remains_of, output), context.cancelled)
                said = f"Done, but the result is lost. {lost} What is left of it: {remains}"
                return Returned(said, lost=lost)
            return Returned(stored, refs.made | files.blobs, marks=marks_of(output) | files.marks)

        async def report_stale(outcome: object) -> None:
            await report(await self._stale.after_calling(job, effect, outcome))

        acts, limit = offer.effect != "read", effect.limit_seconds
        ended = report_stale if offer.stale else report
        await self._user_code.run(
            job, run, limit, ended, context.cancelled, acts=acts, guest=f"The tool {name}"
        )

    async def _run_hook(
        self, job: Job, effect: WriteInstructions | RunGuards, notes: Notes, report: OnOutcome
    ) -> None:
        refs, agent = TaskRefs(self._signed, job.task, effect.call_context.refs), self._agent
        context, limit = self._context(job, effect.call_context, refs, notes), effect.limit_seconds
        if isinstance(effect, RunGuards):
            run, guest = partial(hooks.run_guards, agent, effect, context, refs), "The guard"
        else:
            run = partial(hooks.write_instructions, agent, effect, context, refs)
            guest = "The instructions"
        guest = f"{guest} of {agent.name}"
        await self._user_code.run(
            job, run, limit, report, context.cancelled, code="agent_error", guest=guest
        )

    async def _run_function(
        self, job: Job, effect: RunFunction, notes: Notes, report: OnOutcome
    ) -> None:
        def new_context() -> tuple[Context, TaskRefs]:
            refs = TaskRefs(self._signed, job.task, effect.call_context.refs)
            return self._context(job, effect.call_context, refs, notes), refs

        await self._functions.run(job, effect, new_context, notes.add, report)


def _check_input(effect: CheckInput) -> Checked:
    checked = Checked()
    if effect.accepts:
        checked = Checked(error=validation.check(effect.accepts, effect.input, effect.marks).error)
    if effect.parameter and checked.error is None:
        checked = validation.check(effect.parameter, effect.input, effect.marks)
    return checked
