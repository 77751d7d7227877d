"""`run` and `resume`: the actors work in this process."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

from callboard._cli import report, terminal, words
from callboard._cli.asking import ask
from callboard._cli.batch import NO_BATCH, BatchOptions, run_batch
from callboard._cli.exits import exit_code
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.progress import Progress
from callboard._cli.request import NO_OPTIONS, Request, TaskOptions
from callboard._cli.stopping import run_until_stopped
from callboard._client import Client, check_flow, checked_id, new_id
from callboard._runs import Runs
from callboard._task import Task
from callboard._team import Team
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
    def __init__(self, team: Team, shared: Shared) -> None:
        self._team, self._shared = team, shared
        self._began = time.time()
        self._carry_on: str | None = None

    def advice(self) -> str:
        return f"Nothing is lost. To carry on: {self._carry_on}" if self._carry_on else ""

    @asynccontextmanager
    async def _actors_for(self, id: str, session: str | None) -> AsyncIterator[Client]:
        runs = Runs()
        runs.hold(checked_id(id, "A task's id"))
        async with (
            self._team._start(self._shared.bus, None, None, None, runs) as client,
            nullcontext() if session is None else runs.in_session(client._desk, id),
        ):
            yield client

    async def run(self, request: Request) -> Result:
        check_flow(request.flow, self._team._plans)  # Before a model is loaded for nothing.
        id = new_id() if request.id is None else request.id
        async with self._actors_for(id, request.session) as client:
            return await self._attend(client, await replace(request, id=id).submit(client))

    async def resume(self, id: str) -> Result:
        async with self._team.connect(self._shared.bus) as client:
            task = client.task(id)
            status = await task._status()
            if status and status.result.status in ENDED and not status.open_assignments:
                return status.result
            opening = status or await task._known()
        async with self._actors_for(id, opening.session) as client:
            return await self._attend(client, client.task(id))

    async def resume_all(self) -> list[Result]:
        async with self._team.connect(self._shared.bus) as client:
            ids = await client._unfinished()
            if not ids:
                terminal.say("There is nothing to carry on with.")
                if asked := len(await client.approvals()):
                    listing = self._shared.command("approvals")
                    terminal.say(f"People have {words.count(asked, 'question')}: {listing}")
                return []
        self._carry_on = self._shared.command("resume")
        async with self._team.start(self._shared.bus) as client:
            if len(ids) == 1:
                return [await self._attend(client, client.task(ids[0]))]
            terminal.say(f"Carrying on with {words.count(len(ids), 'task')}.")
            slots = asyncio.Semaphore(AWAITED_AT_ONCE)
            return await asyncio.gather(*(self._finish(client.task(id), slots) for id in ids))

    async def _finish(self, task: Task, slots: asyncio.Semaphore) -> Result:
        async with slots:
            result = await task.result()
        report.headline(result, terminal.say if self._shared.json else terminal.out)
        return result

    async def _attend(self, client: Client, task: Task) -> Result:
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
                if not await ask(client, question):
                    left.add(question.id)
