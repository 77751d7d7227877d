"""`retry`: the new tasks are run by actors in other processes."""

from callboard import _words as words
from callboard._cli import results, terminal
from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Flag, Shared, seconds_in
from callboard._operations.retrying import retry_each
from callboard._tasks import retries
from callboard._tasks.service import TaskService
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Result


def retry(
    *ids: str,
    failed: Flag = False,
    code: str | None = None,
    since: str | None = None,
    dry_run: Flag = False,
    shared: Shared = DEFAULTS,
) -> int:
    """Run failed tasks again, keeping the steps that they finished. Print the new ids.

    A task is not run again while a retry of it is under way, or after one has completed.

    Parameters
    ----------
    ids
        The failed tasks.
    failed
        Every failed task that has not been retried.
    code
        With --failed, only those with this error code.
    since
        With --failed, only those that failed within this time, such as 12h.
    dry_run
        Only list the tasks that would be retried.
    """
    if bool(ids) == failed:
        raise CallboardError("usage", "Give either the ids of tasks or --failed.")
    if ids and (code, since) != (None, None):
        raise CallboardError("usage", "--code and --since go with --failed, not with ids.")
    age = None if since is None else seconds_in("--since", since)

    async def run(tasks: TaskService) -> int:
        tasks.access.require("fork")
        chosen = await (retries.unrepaired(tasks, code, age) if failed else _named(tasks, ids))
        if not chosen and (code, since) != (None, None):
            terminal.say(
                "No task that matches needs a retry. Leave out --code and --since for all."
            )
            _print([], shared)
            return OK
        if dry_run:
            _print(due := [each for each in chosen if each.status == "failed"], shared)
            terminal.say(f"Would retry {words.count(len(due), 'task')}.")
            return OK
        return await _retry_all(tasks, chosen, shared)

    return shared.call(run, lambda: "Run it again to retry the rest.")


async def _named(tasks: TaskService, ids: tuple[str, ...]) -> list[Result]:
    """Return each task's last attempt. A wrong id raises before anything is retried."""
    named = [await retries.failed_task(tasks, id) for id in ids]
    last = [await retries.latest_retry(tasks, task, again=False) for task in named]
    return list({task.id: await task.status() for task in last}.values())


async def _retry_all(tasks: TaskService, chosen: list[Result], shared: Shared) -> int:
    def refused(id: str, error: CallboardError) -> None:
        terminal.say((f"Task {words.name(id)} is not retried. ", "red"), error.message)

    done = await retry_each(tasks, chosen, refused)
    _print([await task.status() for task in done], shared)
    started = [task for task in done if task.submission]
    before = len(done) - len(started)
    terminal.say(
        f"Retrying {words.count(len(started), 'task')}." if chosen else "No task needs a retry.",
        f" {before:,} had been retried already." * bool(before),
    )
    if started:
        await results.advise_if_unattended(tasks, started, shared)
    return OK if len(done) == len(chosen) else FAILED


def _print(found: list[Result], shared: Shared) -> None:
    if shared.json:
        terminal.out_json(found)
    for result in () if shared.json else found:
        terminal.out(words.name(result.id))
