"""`run` and `resume`: the actors work in this process."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from callboard import _words as words
from callboard._cli import report, terminal
from callboard._cli.asking import ask
from callboard._cli.batch import NO_BATCH, BatchOptions, run_batch
from callboard._cli.exits import exit_code
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.progress import Progress
from callboard._cli.request import NO_OPTIONS, TaskOptions
from callboard._cli.stopping import run_until_stopped
from callboard._hosting.deployment import Deployment
from callboard._hosting.runs import Runs
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission, task_id
from callboard.contracts.status import ENDED, Result

AWAITED_AT_ONCE = 32


def run(
    text: str | None = None,
    /,
    *,
    task: TaskOptions = NO_OPTIONS,
    batch: BatchOptions = NO_BATCH,
    shared: Shared = DEFAULTS,
) -> int:
    """Run one task, with every actor in this process.

    Parameters
    ----------
    text
        The input, or - to read it from standard input.
    """
    if batch.is_given(text, task):
        return run_batch(batch, task, shared, here=True, wait=True)
    runner = Runner(shared.load(), shared)
    result = run_until_stopped(runner.run(task.read(text)), runner.advice)
    return report.conclude(result, shared)


def resume(id: str | None = None, *, shared: Shared = DEFAULTS) -> int:
    """Carry on with unfinished tasks, in this process.

    Parameters
    ----------
    id
        Only this task.
    """
    runner = Runner(shared.load(), shared)
    if id is not None:
        return report.conclude(run_until_stopped(runner.resume(id), runner.advice), shared)
    results = run_until_stopped(runner.resume_all(), runner.advice)
    if shared.json:
        terminal.out_json(results)
    elif len(results) == 1:
        report.conclude(results[0], shared)
    return exit_code(*(result.status for result in results))


class Runner:
    def __init__(self, team: Deployment, shared: Shared) -> None:
        self._team, self._shared = team, shared
        self._began = time.time()
        self._carry_on: str | None = None

    def advice(self) -> str:
        return f"Nothing is lost. To carry on: {self._carry_on}" if self._carry_on else ""

    @asynccontextmanager
    async def _actors_for(self, id: str, session: str | None) -> AsyncIterator[TaskService]:
        (runs := Runs()).hold(id)
        async with (
            TaskService.over(self._team, self._team.start(runs=runs)) as tasks,
            runs.in_session(tasks.connection, id, session),
        ):
            yield tasks

    async def run(self, submission: Submission) -> Result:
        self._team.plan_of(submission.flow)  # Before a model is loaded for nothing.
        id = task_id(submission.id)
        async with self._actors_for(id, submission.session) as tasks:
            return await self._attend(tasks, await tasks.submit(submission._replace(id=id)))

    async def resume(self, id: str) -> Result:
        async with TaskService.over(self._team) as tasks:
            status = await tasks.task(id).full_status()
        if status.result.status in ENDED and not status.open_assignments:
            return status.result
        async with self._actors_for(id, status.session) as tasks:
            return await self._attend(tasks, tasks.task(id))

    async def resume_all(self) -> list[Result]:
        async with TaskService.over(self._team) as tasks:
            ids = await tasks.listing.unfinished()
            if not ids:
                terminal.say("There is nothing to carry on with.")
                if asked := len(await tasks.listing.questions()):
                    listing = self._shared.command("approvals")
                    terminal.say(f"People have {words.count(asked, 'question')}: {listing}")
                return []
        self._carry_on = self._shared.command("resume")
        async with TaskService.over(self._team, self._team.start()) as tasks:
            if len(ids) == 1:
                return [await self._attend(tasks, tasks.task(ids[0]))]
            terminal.say(f"Carrying on with {words.count(len(ids), 'task')}.")
            slots = asyncio.Semaphore(AWAITED_AT_ONCE)
            return await asyncio.gather(*(self._finish(tasks.task(id), slots) for id in ids))

    async def _finish(self, task: TaskHandle, slots: asyncio.Semaphore) -> Result:
        async with slots:
            result = await task.result()
        report.headline(result, terminal.say if self._shared.json else terminal.out)
        return result

    async def _attend(self, tasks: TaskService, task: TaskHandle) -> Result:
        """Follows the task until it ends, or waits for someone who is not here."""
        self._carry_on = self._shared.command("resume", task.id)
        terminal.say((f"Task {words.name(task.id)}", "bold"))
        progress, left = Progress(self._began), set[str]()
        async with progress.following(task):
            while True:
                result = await progress.result(task)
                question = next((q for q in result.waiting_for if q.id not in left), None)
                if not (question and result.status == "waiting" and terminal.is_interactive()):
                    return result
                if not await ask(tasks, question):
                    left.add(question.id)
