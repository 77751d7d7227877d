"""The table of commands, and the parsing and error handling that they share.

A command is a function that returns its exit code, or None for 0. It raises CallboardError for
anything that the user can fix. It writes with `terminal`, since `print` is redirected to stderr.
"""

import gc
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile

from cyclopts import App, CycloptsError, Group, Parameter, UnknownOptionError, UnusedCliTokensError

from callboard._cli import terminal
from callboard._cli.exits import USAGE, StoppedError
from callboard.contracts.errors import CallboardError

# Each module is imported only when its command is used, so the summaries have to be here.
COMMANDS = {
    "Build": [
        ("init", "init:init", "Write a working team."),
        ("check", "check:check", "Find the team's mistakes, with file and line."),
    ],
    "Run": [
        ("run", "run:run", "Run one task, with every actor in this process."),
        ("chat", "chat:chat", "Talk with the team, with every actor in this process."),
        ("resume", "run:resume", "Carry on with unfinished tasks, in this process."),
        ("submit", "submit:submit", "Publish a task for actors that run elsewhere."),
        ("up", "up:up", "Run one supervised process per actor."),
        ("actor", "services:actor", "Run the named actors in this process."),
    ],
    "Look": [
        ("tasks", "tasks:tasks", "List the tasks."),
        ("show", "show:show", "Show a task's result and timeline."),
        ("usage", "usage:usage", "Sum the tasks' model calls, tokens and cost."),
        ("schedules", "schedules:schedules", "List the schedules' next and last runs."),
        ("health", "operations:health", "Show actors, queues, breakers and dead letters."),
        ("verify", "records:verify", "Check the signatures and chains of what is stored."),
    ],
    "Improve": [
        ("replay", "records:replay", "Run today's team on a record's answers."),
        ("fork", "submit:fork", "Run a task again from one of its steps."),
        ("retry", "retry:retry", "Run failed tasks again."),
        ("eval", "eval:evaluate", "Measure the team on a file of cases."),
    ],
    "Operate": [
        ("export", "records:export", "Print a task's record or audit trail, or send its trace."),
        ("serve", "services:serve", "Serve the HTTP gateway and the console."),
        ("mcp", "mcp:mcp", "Serve the exposed flows as MCP tools, over stdio."),
        ("purge", "purge:purge", "Erase finished tasks, and free their space."),
        ("keys", "keys:keys", "Manage identities, and write NATS permissions."),
    ],
    "Decide": [
        ("approvals", "tasks:approvals", "List what people are asked."),
        ("approve", "tasks:approve", "Approve, edit or answer."),
        ("reject", "tasks:reject", "Say no, with a reason."),
        ("signal", "tasks:signal", "Send a signal that a task waits for."),
        ("cancel", "tasks:cancel", "Stop a task."),
    ],
}
_RUN_THE_TEAM = (
    "run",
    "chat",
    "resume",
    "submit",
    "up",
    "actor",
    "serve",
    "mcp",
    "fork",
    "retry",
    "eval",
    "replay",
)
GC_YOUNG_OBJECTS = 100_000
_HAVE_SUBCOMMANDS = ("keys",)
_SHARED_WITH_A_VALUE = ("-f", "--team", "--bus")
_SHARED_ALONE = re.compile(r"--json|(--team=|--bus=|-f).+", re.DOTALL)
_HYPHENATED_TEXT = re.compile(r"-\Z|-[^=\s]*\s")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. Without `argv`, assume that it owns the process."""
    tokens = _command_first(list(sys.argv[1:] if argv is None else argv))
    if argv is None:
        # Actors create few reference cycles, so collecting less often saves CPU.
        gc.set_threshold(GC_YOUNG_OBJECTS, *gc.get_threshold()[1:])
    with terminal.reserved_stdout(permanently=argv is None):
        try:
            return _dispatch(tokens)
        except CycloptsError as error:
            known = [name for commands in COMMANDS.values() for name, _, _ in commands]
            help = " ".join(["callboard", *(t for t in tokens[:1] if t in known), "--help"])
            return _print_error(
                tokens, CallboardError("usage", f"{_usage_message(error)} See `{help}`.")
            )
        except CallboardError as error:
            return _print_error(tokens, error)
        except OSError as error:
            return _print_error(tokens, CallboardError("os_error", str(error)))
        except KeyboardInterrupt:
            return _print_error(tokens, StoppedError(signal.SIGINT))


def _usage_message(error: CycloptsError) -> str:
    if isinstance(error, UnusedCliTokensError):
        words = " ".join(error.unused_tokens or ())
        return f"{words[:70]!r} is left over. Remove it, or put text that has spaces in quotes."
    return str(error)


def _command_first(tokens: list[str]) -> list[str]:
    """Move shared options after the command's name, where Cyclopts expects them."""
    names: list[str] = []
    options: list[str] = []
    while tokens and (not names or names[-1] in _HAVE_SUBCOMMANDS):
        taken = 2 if tokens[0] in _SHARED_WITH_A_VALUE else 1
        if taken == 2 or _SHARED_ALONE.fullmatch(tokens[0]):
            options += tokens[:taken]
        elif tokens[0].startswith("-"):
            break
        else:
            names.append(tokens[0])
        tokens = tokens[taken:]
    return [*names, *options, *tokens]


def _dispatch(tokens: list[str]) -> int:
    parse = partial(_app(tokens).parse_args, print_error=False, exit_on_error=False, verbose=False)
    try:
        command, bound, _ = parse(tokens)
    except UnknownOptionError:
        # Cyclopts takes `-`, and prose that starts with a hyphen, for options.
        text = next((token for token in tokens if _HYPHENATED_TEXT.match(token)), None)
        if text is None or "--" in tokens:
            raise
        at = tokens.index(text)
        command, bound, _ = parse([*tokens[:at], *tokens[at + 1 :], "--", text])
    if command.__module__.startswith("cyclopts"):
        with terminal.released_stdout():
            command(*bound.args, **bound.kwargs)
        return 0
    from callboard.observability.logs import configure_logs

    configure_logs("text", "WARNING")
    with _team_warnings(tokens[0]):
        return command(*bound.args, **bound.kwargs) or 0


@contextmanager
def _team_warnings(command: str) -> Iterator[None]:
    """Log the team's ignored settings only for commands that run it, and not in `up`'s children."""
    from callboard._cli.supervisor import SUPERVISED

    log = logging.getLogger("callboard.team")
    was_disabled = log.disabled
    log.disabled = command not in _RUN_THE_TEAM or SUPERVISED in os.environ
    try:
        yield
    finally:
        log.disabled = was_disabled


def _app(tokens: list[str]) -> App:
    app = App(
        name="callboard",
        help="Teams of LLM agents as isolated, event-sourced actors on a message bus.",
        version=_version,
        default_parameter=Parameter(negative=()),
    )
    for rank, (title, commands) in enumerate(COMMANDS.items()):
        group = Group(title, sort_key=rank)
        for place, (name, path, summary) in enumerate(commands):
            # A summary given here would replace the command's own, longer description.
            help = None if tokens[:1] == [name] else summary
            app.command(f"callboard._cli.{path}", name, help=help, group=group, sort_key=place)
    app["--help"].group = app["--version"].group = Group("Help", sort_key=len(COMMANDS))
    return app


def _version() -> str:
    from importlib.metadata import version

    return version("callboard")


def _print_error(tokens: list[str], error: CallboardError) -> int:
    stopped = isinstance(error, StoppedError)
    terminal.say("" if stopped else ("Error: ", "bold red"), error.message)
    if "--json" in takewhile(lambda token: token != "--", tokens):
        terminal.out_json({"error": {"code": error.code, "message": error.message}})
    return error.exit_code if isinstance(error, StoppedError) else USAGE
