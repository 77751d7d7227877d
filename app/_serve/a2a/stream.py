"""A task's stream: the task, then changes of its state, notes of progress, and its output.

Text is sent as it is written, as pieces of the artifact. A piece that does not `append` replaces
all before it, which is how a draft is taken back. Agents never broadcast what a guard could refuse.
"""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import aclosing, suppress

from a2a.types import TaskState
from a2a.utils.constants import TERMINAL_TASK_STATES
from fastapi import Request

from callboard._serve.a2a.bindings import Binding
from callboard._serve.a2a.view import View, artifact, ids_of, state_of, status_with
from callboard._serve.auth import Bearer
from callboard._serve.errors import RefusalError
from callboard._serve.progress import progress_of
from callboard._serve.sse import EventStream, Write
from callboard._tasks.answer import LiveAnswer
from callboard._tasks.events import Event
from callboard._tasks.handle import TaskHandle
from callboard.actors.router.children import last_steps
from callboard.bus.concurrency import background
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Status

SETTLED = (*TERMINAL_TASK_STATES, TaskState.TASK_STATE_INPUT_REQUIRED)
PIECE_CHARACTERS = 64_000
INLINE_BYTES = 2 * 2**20
"""Clients limit the size of an event, so long text goes in pieces, and large files are links."""


def stopping() -> RefusalError:
    cure = "Send the message again to join it, or subscribe to it."
    message = f"This gateway is stopping, and the task carries on. {cure}"
    return RefusalError(503, "shutting_down", message)


class Draft:
    """The text of the artifact that the listener has. It yields updates' fields, with no I/O."""

    def __init__(self) -> None:
        self._sent = ""

    def add(self, text: str) -> Iterator[Json]:
        yield _piece({"text": text}, append=bool(self._sent))
        self._sent += text

    def withdraw(self) -> Iterator[Json]:
        if self._sent:
            self._sent = ""
            yield _piece({"text": ""}, append=False)

    def finish(self, parts: list[Json]) -> list[Json]:
        """Make the artifact these parts, whatever was sent."""
        if not parts:
            return list(self.withdraw())
        goes_on = bool(self._sent) and parts[0].get("text", "").startswith(self._sent)
        if "text" in parts[0]:
            rest = parts[0]["text"][len(self._sent) if goes_on else 0 :]
            starts = range(0, len(rest) or 1, PIECE_CHARACTERS)
            parts = [*({"text": rest[at : at + PIECE_CHARACTERS]} for at in starts), *parts[1:]]
        pieces = [_piece(part, append=goes_on or at > 0) for at, part in enumerate(parts)]
        pieces[-1]["lastChunk"] = True
        return pieces


def _piece(part: Json, *, append: bool) -> Json:
    return {"artifact": artifact([part]), "append": append}


class TaskStream(EventStream):
    """Runs from the status `first` until the task is in one of the states `until`."""

    def __init__(
        self,
        request: Request,
        caller: Bearer,
        view: View,
        task: TaskHandle,
        first: Status,
        until: Collection[TaskState],
    ) -> None:
        self._binding: Binding = request.state.binding
        last = self._binding.error_event(stopping())
        super().__init__(self._relay, caller.confirm, request.app.state.closing, last)
        self._view, self._task, self._until = view, task, until
        self._first = self._shown = first
        self._definition, self._draft = caller.tasks.deployment.definition, Draft()
        self._answering: Collection[str] = ()
        """The steps whose text is sent."""

    def error_frame(self, refusal: RefusalError) -> bytes:
        return self._binding.error_event(refusal)

    async def _relay(self, write: Write) -> None:
        task = self._view.outline(last := self._first)
        if last.result.status == "completed":
            # A client stops reading at a final state, and the output is yet to come.
            task["status"] = status_with(last, TaskState.TASK_STATE_WORKING, [], last.updated_at)
        await self._send(write, {"task": task})
        if state_of(last) not in self._until:
            async with background(self._follow_states(write)) as [settled]:
                await self._follow_events(write, settled)
                last = await settled
        for piece in self._draft.finish(await self._view.output(last, INLINE_BYTES)):
            await self._send(write, {"artifactUpdate": ids_of(last) | piece})
        await self._send_status(write, last)

    async def _follow_states(self, write: Write) -> Status:
        """Send each change but the last, which comes after the output."""
        async with aclosing(self._task.standings()) as standings:
            while state_of(status := await anext(standings)) not in self._until:
                if self._gist(status) != self._gist(self._shown):
                    self._shown = status
                    await self._send_status(write, status)
        return status

    def _gist(self, status: Status) -> Json:
        return self._view.status(status) | {"timestamp": None}

    async def _follow_events(self, write: Write, settled: asyncio.Future[Status]) -> None:
        # Losing these is harmless: the output is sent in full at the end.
        with suppress(CallboardError):
            async with aclosing(self._task.event_batches(until=settled)) as batches:
                async for batch in batches:
                    for event in await batch():
                        for update in await self._of(event):
                            await self._send(write, update)

    async def _of(self, event: Event) -> list[Json]:
        ids, data = ids_of(self._first), event.data
        if event.type == "task.opened":
            await self._learn_plan()
        elif event.type in ("text", "text.reset") and data["id"] in self._answering:
            draft = self._draft
            pieces = draft.add(data["text"]) if event.type == "text" else draft.withdraw()
            return [{"artifactUpdate": ids | piece} for piece in pieces]
        elif (note := progress_of(event)) and self._is_news(event):
            working = TaskState.TASK_STATE_WORKING
            status = status_with(self._first, working, [{"text": note}], data["time"])
            return [{"statusUpdate": ids | {"status": status}}]
        return []

    def _is_news(self, event: Event) -> bool:
        """A note says that the task is working, so it must not stand for a wait or an end."""
        if self._shown.result.waiting_for or event.type in ("question.asked", "task.ended"):
            return False
        return bool(self._task.submission or event.data["time"] >= self._first.updated_at)

    async def _learn_plan(self) -> None:
        """Use the router's plan, which in a rolling restart may differ from ours."""
        opened = await self._task.opening()
        if opened and opened.plan and LiveAnswer(self._definition).expects_text(opened.plan):
            steps = last_steps(opened.plan)
            self._answering = {id for id, step in steps if not step.summary_tokens}

    async def _send_status(self, write: Write, status: Status) -> None:
        facts = {"status": self._view.status(status), "metadata": self._view.metadata(status)}
        await self._send(write, {"statusUpdate": ids_of(status) | facts})

    async def _send(self, write: Write, update: Json) -> None:
        async def render() -> bytes:
            return self._binding.event(update)

        await write(render)
