"""`approvals`, `approve`, `reject` and `cancel`: what people decide."""

from typing import Annotated

from cyclopts import Parameter
from msgspec import UNSET

from callboard import _words as words
from callboard._cli import report, terminal
from callboard._cli.elsewhere import result_from_elsewhere
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.request import parse_json
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService, Verdict
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import ENDED

Reason = Annotated[str, Parameter(show_default=False)]


def approvals(*, shared: Shared = DEFAULTS) -> None:
    """List what people are asked, oldest first."""
    questions = shared.call(lambda tasks: tasks.listing.questions())
    if shared.json:
        terminal.out_json(questions)
        return
    if not questions:
        terminal.say("Nobody is asked anything.")
    for number, question in enumerate(questions):
        if number:
            terminal.out()
        report.describe(question, terminal.out)
        report.offer_commands(question, shared, terminal.out)


def approve(
    id: str,
    *,
    value: str | None = None,
    retry: Annotated[bool, Parameter(show_default=False)] = False,
    shared: Shared = DEFAULTS,
) -> None:
    """Approve, edit or answer. The first decision stands.

    Parameters
    ----------
    id
        A question's id, or that of a task with only one.
    value
        JSON: the edited input or arguments, the answer, or what a call returned.
    retry
        Run a call whose outcome is unknown again.
    """
    if retry and value is not None:
        raise CallboardError(
            "usage", "Give --value if the call took effect or --retry if it did not, not both."
        )
    parsed = UNSET if value is None else parse_json(value, "--value")
    _decide(shared, "Approved.", id, "retry" if retry else "approve", parsed)


def reject(id: str, *, reason: Reason = "", shared: Shared = DEFAULTS) -> None:
    """Say no. The first decision stands.

    Parameters
    ----------
    id
        A question's id, or that of a task with only one.
    reason
        Why. The model or the flow is told.
    """
    _decide(shared, "Rejected.", id, "reject", UNSET, reason)


def cancel(id: str, *, reason: Reason = "", shared: Shared = DEFAULTS) -> None:
    """Stop a task, with all its steps and delegates.

    Parameters
    ----------
    id
        The task's id.
    reason
        Why, for the record.
    """

    async def send(tasks: TaskService) -> None:
        task, name = tasks.task(id), words.name(id)
        if (state := (await task.status()).status) in ENDED:
            news = f"Task {name} has already ended, as {state}. Nothing is changed."
        else:
            await task.cancel(reason)
            news = f"Task {name} is told to stop."
        await _tell(news, tasks, task, shared)

    shared.call(send)


def _decide(
    shared: Shared, news: str, id: str, verdict: Verdict, value: object, reason: str = ""
) -> None:
    async def send(tasks: TaskService) -> None:
        await _tell(news, tasks, await tasks.decide(id, verdict, value, reason), shared)

    shared.call(send)


async def _tell(news: str, tasks: TaskService, task: TaskHandle, shared: Shared) -> None:
    terminal.say(news)
    result = await result_from_elsewhere(tasks, task, shared, wait=False)
    if shared.json:
        terminal.out_json(result)
