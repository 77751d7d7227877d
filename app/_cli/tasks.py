"""`tasks` and `approvals`, which list, and `approve`, `reject`, `signal` and `cancel`."""

import time
from typing import Annotated

from cyclopts import Parameter, validators
from msgspec import UNSET

from callboard import _words as words
from callboard._cli import results, terminal
from callboard._cli.options import DEFAULTS, Flag, Shared, parse_json, seconds_in
from callboard._tasks.handle import TaskHandle
from callboard._tasks.listing import TaskFilter
from callboard._tasks.service import TaskService, Verdict
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import ENDED, Result, Status, TaskState


def tasks(
    *,
    status: TaskState | None = None,
    flow: str | None = None,
    session: str | None = None,
    tenant: str | None = None,
    since: str | None = None,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=10**9))] = 100,
    shared: Shared = DEFAULTS,
) -> None:
    """List the tasks, the most recently changed first.

    Parameters
    ----------
    status
        Only tasks in this state.
    flow
        Only tasks of this flow.
    session
        Only tasks of this session.
    tenant
        Only this tenant's tasks.
    since
        Only tasks that changed within this time, such as 12h.
    limit
        At most this many.
    """
    age = None if since is None else seconds_in("--since", since)
    wanted = TaskFilter(status, flow, session, tenant, age)
    statuses = shared.call(lambda tasks: tasks.listing.latest(wanted, limit + 1))
    found = [each.result for each in statuses]
    if shared.json:
        terminal.out_json(found[:limit])
    elif found:
        _table(statuses[:limit])
    elif wanted != TaskFilter(status):
        terminal.say("No task matches.")
    else:
        terminal.say(f"There are no {status} tasks." if status else "There are no tasks yet.")
    if len(found) > limit:
        terminal.say((f"There are more than these {limit:,}. Raise --limit to see them.", "dim"))


def _table(found: list[Status]) -> None:
    rows = [("ID", "STATUS", "TOKENS", "COST", "RESULT"), *map(_row, found)]
    widths = [min(max(len(row[column]) for row in rows), 40) for column in range(4)]
    console = terminal.out_console()
    for number, (id, state, tokens, cost, summary) in enumerate(rows):
        line = terminal.text(
            f"{id:<{widths[0]}}  ",
            (f"{state:<{widths[1]}}  ", terminal.STYLES.get(state, "")),
            f"{tokens:>{widths[2]}}  {cost:>{widths[3]}}  {summary}",
        )
        line.rstrip()
        line.truncate(max(console.width, len(id) + 12), overflow="ellipsis")
        console.print(line, style="" if number else "bold", soft_wrap=True)


def _row(status: Status) -> tuple[str, ...]:
    result, used = status.result, status.result.usage
    tokens = words.cell(f"{used.input_tokens + used.output_tokens:,}", used)
    summary = f"({words.unreported(used)}) " * bool(used.unreported_calls) + _summary(result)
    if status.behind:
        summary = f"Queued behind task {words.name(status.behind)}"
    return words.name(result.id), result.status, tokens, words.cost_cell(used), summary


def _summary(result: Result) -> str:
    if result.error:
        return words.brief(words.failure(result.error))
    if result.waiting_for and (first := result.waiting_for[0]).signal:
        until = f" until {words.clock(first.expires_at)}" if first.expires_at else ""
        return f"Waits for {words.awaited(result)}{until}"
    if result.waiting_for:
        return words.brief(result.waiting_for[0].question)
    if result.wakes_at:
        return f"Sleeps until {words.due(result.wakes_at, time.time())}"
    if result.status != "completed":
        return ""
    return "(degraded) " * bool(result.degraded) + words.brief(result.output)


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
        results.describe(question, terminal.out)
        results.offer_commands(question, shared, terminal.out)


def approve(
    id: str,
    *,
    value: str | None = None,
    retry: Flag = False,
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
        A call whose outcome is unknown did nothing. It runs again, unless the task has stopped.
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


def signal(
    id: str,
    name: str,
    *,
    value: str | None = None,
    key: str | None = None,
    shared: Shared = DEFAULTS,
) -> None:
    """Send a signal to a task's `wait`. One that comes early is kept.

    Parameters
    ----------
    id
        The task's id.
    name
        The signal's name.
    value
        JSON, which becomes the output of the wait.
    key
        Of the task's signals with this name and key, only the first counts.
    """
    parsed = None if value is None else parse_json(value, "--value")

    async def send(tasks: TaskService) -> None:
        delivery = await (task := tasks.task(id)).signal(name, parsed, key)
        result, to = await task.status_once_signalled(delivery), words.name(id)
        if delivery == "ended":
            terminal.say(f"Task {to} has already ended, as {result.status}. Nothing is sent.")
        else:
            terminal.say(f"The signal {name} is sent to task {to}.")
        if delivery == "stored":
            await results.advise_if_unattended(tasks, [task], shared)
        elif result.status == "waiting":
            terminal.say(f"It now waits for {words.awaited(result)}.")
        if shared.json:
            terminal.out_json(result)

    shared.call(send)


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
            message = f"Task {name} has already ended, as {state}. Nothing is changed."
        else:
            await task.cancel(reason)
            message = f"Task {name} is told to stop."
        await _print_outcome(message, tasks, task, shared)

    shared.call(send)


def _decide(
    shared: Shared, message: str, id: str, verdict: Verdict, value: object, reason: str = ""
) -> None:
    async def send(tasks: TaskService) -> None:
        await _print_outcome(message, tasks, await tasks.decide(id, verdict, value, reason), shared)

    shared.call(send)


async def _print_outcome(
    message: str, tasks: TaskService, task: TaskHandle, shared: Shared
) -> None:
    terminal.say(message)
    result = await results.fetch(tasks, task, shared, wait=False)
    if shared.json:
        terminal.out_json(result)
