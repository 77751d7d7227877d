"""Prints a task's result and its open questions."""

import os
import re
import time
from collections.abc import Callable

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.exits import exit_code
from callboard._cli.options import Shared
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService
from callboard.actors.watchdog.problems import Problem
from callboard.bus.address import is_nats
from callboard.contracts.base import Json
from callboard.contracts.decisions import precedes_undo
from callboard.contracts.files import KEY, stored_in
from callboard.contracts.remote import tool_name
from callboard.contracts.status import Question, Result

Write = Callable[..., None]
"""`terminal.say` or `terminal.out`."""
COMMAND = "cyan"
"""The style of a command to copy, which is never broken across lines."""
LINK = "none"
"""The style of URLs, which are not broken either."""
INDENT = 15
MAX_LISTED = 20
MAX_SHOWN_CHARACTERS = 10_000
_UNDONE = {None: "", "done": ", then undone", "failed": ", and its undo failed"}
_HARMLESS_NAME = re.compile(r"\w[\w.-]{0,99}\.(png|jpe?g|gif|webp|pdf|csv)", re.ASCII | re.I)


def conclude(result: Result, shared: Shared) -> int:
    """Print the output on stdout and the details on stderr. Return the exit code."""
    if shared.json:
        terminal.out_json(result)
    elif result.status == "completed":
        _blank_line()
        for_a_person = terminal.out_is_terminal()
        output = words.files_named(result.output) if for_a_person else result.output
        terminal.out_exact(words.in_full(output))
    _blank_line()
    headline(result, terminal.say)
    details(result, shared, terminal.say)
    field(terminal.say, "Timeline", shared.command("show", result.id), COMMAND)
    return exit_code(result.status)


def headline(result: Result, write: Write) -> None:
    ongoing = {"waiting": f"is waiting for {words.awaited(result)}", "running": "is running"}
    state = ongoing.get(result.status, result.status)
    write(terminal.mark(result.status), (f"Task {words.name(result.id)} {state}", "bold"))


def details(result: Result, shared: Shared, write: Write) -> None:
    findings(result, shared, write)
    field(write, "Usage", words.usage(result.usage))
    if result.wakes_at:
        field(write, "Sleeps until", words.due(result.wakes_at, time.time()))
    for question in result.waiting_for[:MAX_LISTED]:
        write()
        describe(question, write)
        offer_commands(question, shared, write)
    if rest := result.waiting_for[MAX_LISTED:]:
        noun, lists = "more question", shared.command("approvals")
        if any(each.signal for each in rest):
            noun, lists = "more wait", shared.command("show", result.id, "--json")
        write(f"\n… and {words.count(len(rest), noun)}: {lists}")
    if result.waiting_for:
        write()


def findings(result: Result, shared: Shared, write: Write) -> None:
    """Print what went wrong, what was done, and the output's files and sources."""
    if result.error:
        field(write, "Error", words.failure(result.error), "red")
    _list_field(write, "Degraded", [words.failure(note) for note in result.degraded], "yellow")
    _list_field(write, "Outage", [words.outage(o, time.time()) for o in result.outages], "yellow")
    actions = [
        f"{each.agent} → {each.tool} {words.brief(each.arguments, 200)}: {each.outcome}"
        + _UNDONE[each.undo]
        for each in result.actions
    ]
    _list_field(write, "Actions", actions)
    list_files(write, "File", result.output, result.id, shared)
    cited = {each.url: words.brief(each.title, 200) for each in result.citations}
    sources = [f"{words.brief(url, 2000)}  {title}".rstrip() for url, title in cited.items()]
    _list_field(write, "Citations", sources, LINK)


def list_files(write: Write, label: str, value: Json, task: str, shared: Shared) -> None:
    """Print each file in the value, with the command that saves it."""
    files = list({stored[KEY]["ref"]: stored for stored in stored_in(value)}.items())
    for ref, stored in files[:MAX_LISTED]:
        field(write, label, words.file(stored))
        # The name may come from a model or a web page, so only a harmless one is proposed.
        name = stored[KEY]["name"]
        target = name if _HARMLESS_NAME.fullmatch(name) and not os.path.lexists(name) else "FILE"
        field(write, "", f"{shared.command('export', task, '--file', ref)} > {target}", COMMAND)
    if len(files) > MAX_LISTED:
        field(write, "", f"… and {words.count(len(files) - MAX_LISTED, 'more file')}")


def describe(question: Question, write: Write) -> None:
    """Print a question in full. Arguments are never shortened, since they are what is approved."""
    write(terminal.mark("waiting"), (words.brief(question.question, 2000), "bold"))
    asker = question.agent or question.step
    kind = question.kind.replace("_", " ") + ", advisory" * question.advisory
    field(write, "From", f"{asker} in task {words.name(question.task)} ({kind})")
    if question.reason:
        field(write, "Why", question.reason)
    if question.tool:
        field(write, "Tool", question.tool)
    if question.arguments is not None:
        field(write, "Arguments", words.in_full(question.arguments))
    if question.input is not None:
        field(write, "Input", shortened(question.input))
    if question.confidence is not None:
        field(write, "Confidence", f"{question.confidence:g}")
    if question.alternatives:
        field(write, "Alternatives", shortened(question.alternatives))
    if question.expires_at is not None:
        field(write, "Expires", words.due(question.expires_at, time.time()))


def offer_commands(question: Question, shared: Shared, write: Write) -> None:
    if question.signal:
        # An id with a leading hyphen is given as an option, and then the name must be too.
        name = "--name=" * question.task.startswith("-") + question.signal
        field(write, "Send it", shared.command("signal", question.task, name), COMMAND)
        return
    list_files(write, "File", [question.arguments, question.input], question.task, shared)
    ways: dict[str, tuple[str, ...]] = {"Approve": ()}
    if question.kind == "question":
        ways = {"Answer": ("--value", '"..."')}
    elif question.kind == "unknown_outcome":
        retry = "It did not" if precedes_undo(question) else "Run again"
        is_send = question.tool == tool_name(question.agent or "", "send")
        value = '"its id there"' if is_send else '"its result"'
        ways = {"It happened": ("--value", value), retry: ("--retry",)}
    for label, options in ways.items():
        field(write, label, shared.command("approve", question.id, *options), COMMAND)
    field(write, "Reject", shared.command("reject", question.id), COMMAND)


def shortened(value: Json) -> str:
    whole = words.in_full(value)
    left_out = len(whole) - MAX_SHOWN_CHARACTERS
    if left_out <= 0:
        return whole
    return f"{whole[:MAX_SHOWN_CHARACTERS]}\n… and {left_out:,} more characters, which --json gives"


def field(write: Write, label: str, value: str, style: str = "") -> None:
    """Print a labelled value. Later lines are indented, so that a value cannot fake a field."""
    console = terminal.out_console() if write is terminal.out else terminal.err_console()
    fitted = console.is_terminal and style not in (COMMAND, LINK)
    lines = terminal.wrapped(value, console.width - INDENT) if fitted else value.split("\n")
    write((f"  {label}".ljust(INDENT), "dim"), (("\n" + " " * INDENT).join(lines), style))


def _list_field(write: Write, label: str, lines: list[str], style: str = "") -> None:
    if len(lines) > MAX_LISTED:
        lines = [*lines[:MAX_LISTED], f"… and {len(lines) - MAX_LISTED:,} more, which --json lists"]
    if lines:
        field(write, label, "\n".join(lines), style)


def problem(found: Problem, write: Write) -> None:
    write((words.brief(found.cause, 1000), "red"))
    now = time.time()
    if found.since is not None:
        field(
            write, "Since", f"{words.clock(found.since)}, {words.duration(now - found.since)} ago"
        )
    if found.until is not None:
        field(write, "Until", words.due(found.until, now))
    field(write, "Cure", found.cure)


def _blank_line() -> None:
    if terminal.err_console().is_terminal:
        terminal.say()


async def fetch(tasks: TaskService, task: TaskHandle, shared: Shared, *, wait: bool) -> Result:
    """Return the result of a task that other processes run. If none does, print how to start it."""
    await advise_if_unattended(tasks, [task], shared)
    return await (task.result() if wait else task.status())


async def advise_if_unattended(
    tasks: TaskService, submitted: list[TaskHandle], shared: Shared
) -> None:
    task, ids = submitted[0], [each.id for each in submitted]
    running = (await task.status()).status == "running"
    if running and (router := await task.router_state()) != "attending":
        _advise(tasks, ids, shared, has_router=router == "slow")


def _advise(tasks: TaskService, ids: list[str], shared: Shared, *, has_router: bool) -> None:
    if not is_nats(tasks.deployment.address):
        cause = f"No actors are running {'them' if ids[1:] else 'it'}. To carry on: "
        command = ["resume"] if ids[1:] else ["resume", *ids]
    elif has_router:
        # While NATS elects a leader, running actors can neither take work nor send heartbeats.
        cause = "It is stored, and not taken up yet: the router may be busy, or NATS electing a "
        cause, command = f"{cause}leader. To look: ", ["health"]
    else:
        cause = "No actors have been heard from lately. It is stored. If they are not running: "
        command = ["up"]
    terminal.say(cause, (shared.command(*command), "cyan"))
