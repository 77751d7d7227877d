"""`run` and `resume`: the actors work in this process, and questions are asked at the terminal."""

import asyncio
import os
import select
import sys
import termios
import time
from contextlib import AbstractAsyncContextManager

from callboard import _words as words
from callboard._cli import results, terminal
from callboard._cli.asking import until_decided
from callboard._cli.exits import exit_code
from callboard._cli.inputs import NO_BATCH, NO_OPTIONS, BatchOptions, TaskOptions, run_batch
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.progress import Progress, Sleeps
from callboard._cli.stopping import run_until_stopped
from callboard._hosting.deployment import Deployment
from callboard._tasks.handle import TaskHandle
from callboard._tasks.listing import NAP_SECONDS, TaskFilter
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission, task_id
from callboard.bus.concurrency import first_of, in_order
from callboard.contracts.status import Question, Result

AWAITED_AT_ONCE = 32
POLL_SECONDS = 0.03
RECHECK_SECONDS = 0.5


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
    runner = _Runner(shared.load(), shared)
    result = run_until_stopped(runner.run(task.read(text)), runner.advice)
    return results.conclude(result, shared)


def resume(id: str | None = None, *, shared: Shared = DEFAULTS) -> int:
    """Carry on with unfinished tasks, in this process.

    Parameters
    ----------
    id
        Only this task.
    """
    runner = _Runner(shared.load(), shared)
    if id is not None:
        return results.conclude(run_until_stopped(runner.resume(id), runner.advice), shared)
    finished = run_until_stopped(runner.resume_all(), runner.advice)
    if shared.json:
        terminal.out_json(finished)
    elif len(finished) == 1:
        results.conclude(finished[0], shared)
    # A task that is left running is asleep, or queued behind one that is.
    return exit_code(*("waiting" if each.status == "running" else each.status for each in finished))


class _Runner:
    def __init__(self, team: Deployment, shared: Shared) -> None:
        self._team, self._shared = team, shared
        self._began = time.time()
        self._resume_command: str | None = None

    def advice(self) -> str:
        return (
            f"Nothing is lost. To carry on: {self._resume_command}" if self._resume_command else ""
        )

    def _actors_for(
        self, id: str, flow: str, session: str | None
    ) -> AbstractAsyncContextManager[TaskService]:
        return TaskService.over(self._team, self._team.start_for(id, flow, session))

    async def run(self, submission: Submission) -> Result:
        self._team.plan_of(submission.flow)  # Check the flow's name before a model is loaded.
        submission = submission._replace(id=task_id(submission.id))
        id = submission.full_id(self._team.tenant())
        async with self._actors_for(id, submission.flow, submission.session) as tasks:
            return await self._follow(tasks, await tasks.submit(submission))

    async def resume(self, id: str) -> Result:
        async with TaskService.over(self._team) as tasks:
            status = await tasks.task(id).full_status()
        if status.is_at_rest:
            return tasks.access.shown_result(status.full_result)
        async with self._actors_for(status.task, status.flow, status.session) as tasks:
            return await self._follow(tasks, tasks.task(id))

    async def resume_all(self) -> list[Result]:
        async with TaskService.over(self._team) as tasks:
            ids = await tasks.own_ids(await tasks.listing.unfinished())
            if not ids:
                terminal.say("There is nothing to carry on with.")
                if asked := len(await tasks.listing.questions()):
                    listing = self._shared.command("approvals")
                    terminal.say(f"People have {words.count(asked, 'question')}: {listing}")
                elif await tasks.listing.latest(TaskFilter("waiting"), 1):
                    listing = f"{self._shared.command('tasks')} --status waiting"
                    terminal.say(f"Some tasks wait for a signal: {listing}")
                return []
        self._resume_command = self._shared.command("resume")
        async with TaskService.over(self._team, self._team.start(keeps_schedules=False)) as tasks:
            handles = [tasks.task(id) for id in ids]
            for handle in handles:
                handle.longest_sleep = NAP_SECONDS
            if len(ids) == 1:
                return [await self._follow(tasks, handles[0])]
            terminal.say(f"Carrying on with {words.count(len(ids), 'task')}.")
            return await self._await_all(handles)

    async def _await_all(self, handles: list[TaskHandle]) -> list[Result]:
        sleeps = Sleeps(self.advice())

        async def finish(index: int) -> Result:
            result = await handles[index].result(sleeps.note)
            results.headline(result, terminal.say if self._shared.json else terminal.out)
            return result

        finished: list[Result] = []
        await in_order(len(handles), AWAITED_AT_ONCE, finish, finished.append)
        return finished

    async def _follow(self, tasks: TaskService, task: TaskHandle) -> Result:
        """Show progress and ask questions, until the task ends or waits for someone else."""
        self._resume_command = self._shared.command("resume", task.id)
        terminal.say((f"Task {words.name(task.id)}", "bold"))
        progress, postponed = Progress(self._began, self.advice()), set[str]()
        async with progress.following(task):
            while True:
                result = await progress.result(task)
                asked = (each for each in result.waiting_for if not each.signal)
                question = next((each for each in asked if each.id not in postponed), None)
                if not (question and result.status == "waiting" and terminal.is_interactive()):
                    return result
                if not await _ask(tasks, question):
                    postponed.add(question.id)


async def _ask(tasks: TaskService, question: Question) -> bool:
    """Ask the question at the terminal. Return False if it is left for later."""
    terminal.say()
    results.describe(question, terminal.say)
    # Discard keys that were pressed before the question appeared.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    return bool((await first_of(_until_decided(tasks, question), _until_gone(tasks, question)))[1])


async def _until_gone(tasks: TaskService, question: Question) -> bool:
    waiting = [question]
    while any(each.id == question.id for each in waiting):
        await asyncio.sleep(RECHECK_SECONDS)
        waiting = (await tasks.task(question.task).status()).waiting_for
    await asyncio.sleep(RECHECK_SECONDS)  # The decision may be our own, which is about to return.
    terminal.say("\nThat was decided elsewhere, or has been withdrawn.")
    return True


async def _until_decided(tasks: TaskService, question: Question) -> bool:
    try:
        return await until_decided(tasks, question, _read_line)
    except EOFError:
        terminal.say()
        return False


async def _read_line(prompt: str) -> str:
    """Read a line by polling.

    A blocking read would stall the actors, and a thread cannot be cancelled.
    """
    terminal.err_console().print(terminal.text((f"{prompt} ", "bold cyan")), end="")
    while not select.select([sys.stdin], [], [], 0)[0]:
        await asyncio.sleep(POLL_SECONDS)
    typed = os.read(sys.stdin.fileno(), 65536)
    if not typed:
        raise EOFError
    return typed.decode(errors="replace").rstrip("\n")
