"""`approvals`, `approve`, `reject` and `cancel`: what people decide."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from cyclopts import Parameter
from msgspec import UNSET

from callboard._cli import report, terminal, words
from callboard._cli.elsewhere import advise_if_unattended
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.request import parse_json
from callboard._client import Client
from callboard._task import Task
from callboard._team import run_loop
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import ENDED, Question, Result

Reason = Annotated[str, Parameter(show_default=False)]


def approvals(*, shared: Shared = DEFAULTS) -> None:
    """List what people are asked, oldest first."""
    team = shared.load()

    async def listing() -> list[Question]:
        async with team.connect(shared.bus) as client:
            return await client.approvals()

    questions = run_loop(listing())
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

    async def send(client: Client) -> tuple[Task, str]:
        return await client.approve(id, parsed, retry=retry), "Approved."

    _record(send, shared)


def reject(id: str, *, reason: Reason = "", shared: Shared = DEFAULTS) -> None:
    """Say no. The first decision stands.

    Parameters
    ----------
    id
        A question's id, or that of a task with only one.
    reason
        Why. The model or the flow is told.
    """

    async def send(client: Client) -> tuple[Task, str]:
        return await client.reject(id, reason), "Rejected."

    _record(send, shared)


def cancel(id: str, *, reason: Reason = "", shared: Shared = DEFAULTS) -> None:
    """Stop a task, with all its steps and delegates.

    Parameters
    ----------
    id
        The task's id.
    reason
        Why, for the record.
    """

    async def send(client: Client) -> tuple[Task, str]:
        task, name = client.task(id), words.name(id)
        if (state := (await task.status()).status) in ENDED:
            return task, f"Task {name} has already ended, as {state}. Nothing is changed."
        return await client.cancel(id, reason), f"Task {name} is told to stop."

    _record(send, shared)


def _record(send: Callable[[Client], Awaitable[tuple[Task, str]]], shared: Shared) -> None:
    team = shared.load()

    async def record() -> Result:
        async with team.connect(shared.bus) as client:
            task, news = await send(client)
            terminal.say(news)
            await advise_if_unattended(team, task, shared)
            return await task.status()

    result = run_loop(record())
    if shared.json:
        terminal.out_json(result)
