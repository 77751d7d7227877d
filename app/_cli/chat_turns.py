"""A chat's unfinished turns. This process works on each, and keeps its events until shown."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Self

from callboard._hosting.runs import Runs
from callboard._tasks.events import Event
from callboard._tasks.handle import TaskHandle
from callboard._tasks.listing import TaskFilter
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission, task_id
from callboard.bus.concurrency import background, first_of, task_group
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.messages import TASK, Submit
from callboard.contracts.status import ENDED, Question, Result, Status, TaskState

MOST_TAKEN_UP = 100
CATCH_UP_SECONDS = 5.0
"""A status can be ahead of the events, or name a question that no event will."""


class Turn:
    def __init__(self, task: TaskHandle, input: Json) -> None:
        self._task, self.input = task, input
        self.has_ended = False
        self._unshown: deque[Event] = deque()
        self._asked: set[str] = set()
        self._closed: set[str] = set()
        self._returned: set[str] = set()
        """The questions that `rest` has returned for."""
        self._error: CallboardError | None = None
        self._changed = asyncio.Event()

    @property
    def has_news(self) -> bool:
        return bool(self._unshown or self._error or self.has_ended)

    async def collect(self) -> None:
        try:
            async for event in self._task.events():
                self._unshown.append(event)
                if event.type == "question.asked":
                    self._asked.add(event.data["question"]["id"])
                elif event.type == "question.closed":
                    self._closed.add(event.data["question_id"])
                self._announce()
            self.has_ended = True
        except CallboardError as error:
            self._error = error
        self._announce()

    async def news(self) -> None:
        await self._until(lambda: self.has_news)

    async def closing_of(self, question: Question) -> None:
        await self._until(lambda: not self.is_open(question))

    def is_open(self, question: Question) -> bool:
        return not (question.id in self._closed or self.has_ended)

    async def cancel(self) -> None:
        await self._task.cancel("Cancelled in the chat.")

    async def rest(
        self, show: Callable[[Event], None], on_status: Callable[[Result], None]
    ) -> Result:
        """Show events until the turn ends, waits, or has a new question. Return its result.

        A question must not wait for the work beside it, such as a summary: it may time out.
        """
        asks: asyncio.Future[Result] = asyncio.get_running_loop().create_future()

        async def new_question() -> Result:
            return await asks

        def on_change(result: Result) -> None:
            on_status(result)
            is_new = not self._returned.issuperset(each.id for each in result.waiting_for)
            if is_new and result.status == "running" and not asks.done():
                asks.set_result(result)

        def show_unshown() -> None:
            while self._unshown:
                show(self._unshown.popleft())
            if self._error:
                raise self._error

        async def keep_showing() -> None:
            while not self.has_ended:
                await self.news()
                show_unshown()

        async with background(keep_showing()):
            result: Result = (await first_of(self._task.result(on_change), new_question()))[1]
            own = {each.id for each in result.waiting_for if each.task == result.id}
            waits = result.status not in ENDED
            with suppress(TimeoutError):
                async with asyncio.timeout(CATCH_UP_SECONDS):
                    await self._until(lambda: self.has_ended or (waits and own <= self._asked))
        show_unshown()
        self._returned |= own
        return result

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (condition() or self._error):
            await self._changed.wait()


class Turns:
    def __init__(
        self, tasks: TaskService, runs: Runs, like: Submission, group: asyncio.TaskGroup
    ) -> None:
        self._tasks, self._runs, self._like, self._group = tasks, runs, like, group
        self._holding: set[asyncio.Task[None]] = set()

    @classmethod
    @asynccontextmanager
    async def of(cls, tasks: TaskService, runs: Runs, like: Submission) -> AsyncIterator[Self]:
        """Yield the turns of that submission's session."""
        async with task_group() as group:
            turns = cls(tasks, runs, like, group)
            try:
                yield turns
            finally:
                for holding in turns._holding:
                    holding.cancel()

    async def submit(self, submission: Submission) -> Turn:
        submission = submission._replace(id=task_id(None))
        id = submission.full_id(self._tasks.access.tenant)
        return await self._hold(id, partial(self._tasks.submit, submission))

    async def take_up_unfinished(self) -> list[Turn]:
        """Carry on with the session's unfinished tasks. Return them, oldest first."""

        async def known(id: str) -> TaskHandle:
            return self._tasks.handle(id)

        # A task may change its state between the two listings.
        listed = [await self._listed(state, MOST_TAKEN_UP) for state in ("running", "waiting")]
        found = {status.task: status for statuses in listed for status in statuses}
        return [
            await self._hold(each.task, partial(known, each.task))
            for each in sorted(found.values(), key=lambda status: status.opened_at)
        ]

    async def latest_ended(self, most: int) -> list[tuple[Json, Result]]:
        """Return the inputs and results of the session's last turns, oldest first."""
        listed = await self._listed(None, most + MOST_TAKEN_UP)
        ended = [status for status in listed if status.result.status in ENDED][:most]
        return [
            (await self._input_of(self._tasks.handle(status.task)), status.result)
            for status in reversed(ended)
        ]

    async def _listed(self, state: TaskState | None, most: int) -> list[Status]:
        wanted = TaskFilter(state, session=self._like.session, tenant=self._like.tenant)
        return await self._tasks.listing.latest(wanted, most)

    async def _input_of(self, task: TaskHandle) -> Json:
        """Return the input as it is stored, so without whatever a guard has masked."""
        if task.submission and isinstance(request := task.submission.body, Submit):
            return request.input
        opened = await self._tasks.connection.signed.first_event(task.full_id, TASK, TaskOpened)
        return opened.request.input if opened else f"task {task.id}"

    async def _hold(self, id: str, start: Callable[[], Awaitable[TaskHandle]]) -> Turn:
        """Have this process's actors work on the task, from before `start` until it ends."""
        started: asyncio.Future[Turn] = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            with self._runs.holding(id):
                async with self._runs.in_session(self._tasks.connection, id, self._like.session):
                    try:
                        task = await start()
                        started.set_result(turn := Turn(task, await self._input_of(task)))
                    except CallboardError as error:
                        started.set_exception(error)
                        return
                    await turn.collect()

        self._holding.add(holding := self._group.create_task(hold()))
        holding.add_done_callback(self._holding.discard)
        return await asyncio.shield(started)
