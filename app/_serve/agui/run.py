"""One run: it follows its tasks until each ends or waits, and then says how things stand."""

from collections.abc import Iterable
from contextlib import aclosing, suppress
from typing import Any

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder
from fastapi import Request, Response

from callboard._serve.agui.interrupts import interrupt_of
from callboard._serve.agui.request import parsed, unhonoured
from callboard._serve.agui.thread import Thread, unknown_interrupt
from callboard._serve.agui.transcript import Events, Transcript
from callboard._serve.agui.translation import MOST_CHARACTERS, Translation, custom
from callboard._serve.auth import Bearer
from callboard._serve.errors import RefusalError, refusal_of
from callboard._serve.sse import PART_BYTES, EventStream, Write
from callboard._tasks.handle import TaskHandle
from callboard.bus.concurrency import background
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Result
from callboard.contracts.values import as_text

_ENCODER = EventEncoder()
_RESUME_FAULTS = ("forbidden", "bad_decision", "unknown_question")
"""The protocol wants these as events. Other refusals have their HTTP status, as on any route."""
_STOPPING = "This gateway is stopping, and the task carries on. Send the run again to join it."


async def start(request: Request, caller: Bearer, flow: str, body: dict[str, Any]) -> Response:
    run, options = parsed(body)
    if not run.resume:
        caller.tasks.access.require("submit")
    thread = Thread(caller, flow, run, options, request.headers.get("traceparent", ""))
    try:
        tasks = await thread.start()
    except CallboardError as error:
        if not run.resume or error.code not in _RESUME_FAULTS:
            raise
        frames = _frame(_started(run)) + _error_frame(refusal_of(error))
        return Response(frames, media_type=_ENCODER.get_content_type())
    ignored = unhonoured(run) + ["messages"] * thread.lacks_messages
    return _Run(request, caller, run, tasks, ignored, cancels=options.cancel_on_disconnect)


class _Run(EventStream):
    def __init__(
        self,
        request: Request,
        caller: Bearer,
        run: ui.RunAgentInput,
        tasks: dict[TaskHandle, list[str]],
        ignored: list[str],
        *,
        cancels: bool,
    ) -> None:
        stopping = _frame(ui.RunErrorEvent(code="shutting_down", message=_STOPPING))
        super().__init__(self._relay, caller.confirm, request.app.state.closed, stopping)
        self._run, self._tasks, self._ignored, self._cancels = run, tasks, ignored, cancels
        self._may_decide = caller.tasks.access.may("decide")
        self._transcript = Transcript(run.messages)
        self._calls: dict[str, str | None] = {}
        self._last = [*tasks][-1]

    def error_frame(self, refusal: RefusalError) -> bytes:
        return _error_frame(refusal)

    async def listener_left(self) -> None:
        if self._cancels:
            with suppress(CallboardError):  # There is nobody left to tell.
                await self._last.cancel("The front end disconnected.")

    async def _relay(self, write: Write) -> None:
        opening = [_started(self._run), custom("task", {"id": self._last.id})]
        if self._ignored:
            opening.append(custom("ignored", self._ignored))
        await _send(write, opening)
        results = [await self._follow(write, *each) for each in self._tasks.items()]
        for at, (task, resumed) in enumerate([*self._tasks.items()][:-1]):
            # With `if_busy: interrupt`, the last task has cancelled those before it.
            if results[at].waiting_for and (await task.status()).status == "cancelled":
                results[at] = await self._follow(write, task, resumed)
        await _send(write, self._outcome(results))

    async def _follow(self, write: Write, task: TaskHandle, resumed: list[str]) -> Result:
        translation = Translation(task.id, self._transcript, resumed)
        async with (
            background(task.result()) as [settled],
            aclosing(task.event_batches(until=settled)) as batches,
        ):
            async for batch in batches:
                events: list[ui.BaseEvent] = []
                for event in await batch():
                    # Use the router's plan, which in a rolling restart may differ from ours.
                    if event.type == "task.opened" and (opened := await task.opening()):
                        translation.learn(opened.plan)
                    events += translation.of(event)
                await _send(write, events)
            result: Result = await settled
        self._calls |= translation.asked
        if unknown := set(resumed) - translation.asked.keys():
            raise unknown_interrupt(min(unknown))
        await _send(write, translation.ending(result))
        return result

    def _outcome(self, results: list[Result]) -> Events:
        """Only the last task can fail the run. A client resumes the others until one succeeds."""
        *earlier, last = results
        for each in earlier:
            if each.status == "failed" and each.error:
                facts = {"task": each.id, "code": each.error.code, "message": each.error.message}
                yield custom("failed", facts)
        questions = {question.id: question for each in results for question in each.waiting_for}
        finished = ui.RunFinishedEvent(thread_id=self._run.thread_id, run_id=self._run.run_id)
        if last.status == "failed" and last.error:
            yield ui.RunErrorEvent(code=last.error.code, message=last.error.message)
            return
        if questions:
            interrupts = [
                interrupt_of(question, self._calls.get(id), may_decide=self._may_decide)
                for id, question in questions.items()
            ]
            finished.outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif last.status == "cancelled":
            finished.outcome = ui.RunFinishedCancelledOutcome()
        else:
            finished.outcome = ui.RunFinishedSuccessOutcome()
            if len(as_text(last.output)) <= MOST_CHARACTERS:
                finished.result = last.output
        yield finished


async def _send(write: Write, events: Iterable[ui.BaseEvent]) -> None:
    frames = b""
    for event in events:
        if len(frames := frames + _frame(event)) >= PART_BYTES:
            await write(frames)
            frames = b""
    await write(frames)


def _started(run: ui.RunAgentInput) -> ui.BaseEvent:
    return ui.RunStartedEvent(
        thread_id=run.thread_id, run_id=run.run_id, protocol_version=ui.PROTOCOL_VERSION
    )


def _frame(event: ui.BaseEvent) -> bytes:
    return _ENCODER.encode(event).encode()


def _error_frame(refusal: RefusalError) -> bytes:
    return _frame(ui.RunErrorEvent(code=refusal.code, message=refusal.detail))
