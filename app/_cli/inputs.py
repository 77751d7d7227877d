"""The inputs of `run` and `submit`: one task's options, or with `--each`, a batch of rows."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cyclopts import Group, Parameter

from callboard import _words as words
from callboard._batch.attachments import is_unreadable_text, read_attachment, with_attachments
from callboard._batch.running import guarded_rows, row_ids, run_row
from callboard._cli import terminal
from callboard._cli.exits import exit_code
from callboard._cli.options import Flag, Shared, checked_encoding, parse_json
from callboard._cli.progress import Outages, Sleeps
from callboard._cli.stopping import run_until_stopped
from callboard._hosting.runs import Runs
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission
from callboard.actors.rows import Row, read_rows
from callboard.actors.text_files import MIB, BadFileError, TooLargeError, read_input
from callboard.bus.concurrency import in_order
from callboard.contracts.conversation import IfBusy
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.files import File
from callboard.contracts.messages import Priority
from callboard.contracts.status import Result
from callboard.contracts.usage import Usage
from callboard.contracts.values import MAX_VALUE_BYTES

DEFAULT_CONCURRENCY = 16


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    input_file: Path | None = None
    """Read the input from this file: parsed if it ends in .json, and otherwise as text."""
    attach: list[Path] | None = None
    """An image or a document, which makes the input {"text": TEXT, "files": [...]}. Repeatable."""
    encoding: str | None = None
    """Of the input files and standard input, such as cp1252, utf-16 or gbk, in place of UTF-8."""
    flow: str = "main"
    """The flow to run."""
    id: str | None = None
    """The task's id. A known id carries on with that task, and never starts it twice."""
    session: str | None = None
    """Tasks that share a session run in order."""
    if_busy: IfBusy | None = None
    """What to do if the session has unfinished tasks. The default is queue."""
    metadata: str | None = None
    """A JSON object for tools and function agents. No model sees it."""
    tenant: str | None = None
    """Whose task this is. Its id and session become TENANT/ID."""
    priority: Priority | None = None
    """The default is normal, and low for the rows of a batch."""
    budget: str | None = None
    """JSON, such as {"tokens": 20000, "usd": 0.5}. It can only lower the team's budget."""

    def read(self, text: str | None) -> Submission:
        only_files = self.attach and text is None and self.input_file is None
        encoding = checked_encoding(self.encoding)
        input = "" if only_files else _input(text, self.input_file, encoding)
        if encoding and not (self.attach or self.input_file or text == "-"):
            terminal.warn("No file is read, so --encoding has no effect. Drop it.")
        return self.request(with_attachments(input, self.files()), self.id)

    def files(self) -> list[File]:
        files = [read_attachment(path, self.encoding) for path in self.attach or ()]
        for file in filter(is_unreadable_text, files):
            terminal.warn(f"{file.name} is not UTF-8, so no model can read it. Give --encoding.")
        return files

    def request(self, input: Any, id: str | None) -> Submission:
        metadata = None if self.metadata is None else parse_json(self.metadata, "--metadata")
        if not isinstance(metadata, dict | None):
            raise CallboardError("usage", '--metadata is a JSON object, such as {"user": 17}.')
        budget = None if self.budget is None else parse_json(self.budget, "--budget")
        chosen = Submission(input, id, self.flow, self.session, metadata, if_busy=self.if_busy)
        return chosen._replace(tenant=self.tenant, priority=self.priority, budget=budget)


NO_OPTIONS = TaskOptions()


def _input(text: str | None, file: Path | None, encoding: str | None) -> Any:
    if (text is None) == (file is None):
        raise CallboardError(
            "usage", "Give one input: text in quotes, - for standard input, or --input-file FILE."
        )
    if file is None:
        return _read(None, encoding) if text == "-" else text
    text = _read(file, encoding)
    return parse_json(text, str(file)) if file.suffix.lower() == ".json" else text


def _read(file: Path | None, encoding: str | None) -> str:
    what, limit = file or "Standard input", MAX_VALUE_BYTES // MIB
    try:
        return read_input(file or sys.stdin.buffer, limit, encoding)
    except TooLargeError:
        cure = "Pass a file's name, and let a tool read it."
        message = f"{what} is over the limit of {limit} MiB. {cure}"
        raise CallboardError("too_large", message) from None
    except BadFileError as error:
        raise CallboardError("bad_input", error.about(what)) from None


@Parameter(name="*", group=Group("Batches", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    each: Path | None = None
    """One task for each row of this CSV, JSON Lines or JSON file. Prints a JSON line for each."""
    concurrency: int | None = None
    """How many rows at once. The default is 16."""
    key: str | None = None
    """The column that names a row. Without it, a row is known by its content."""
    retry_failed: Flag = False
    """Run the rows that failed again, keeping the steps that they finished."""

    def is_given(self, text: str | None, task: TaskOptions) -> bool:
        if self.each is None and self != NO_BATCH:
            raise CallboardError("usage", "--concurrency, --key and --retry-failed go with --each.")
        if self.each and (text is not None or task.input_file):
            raise CallboardError("usage", "With --each, the rows are the inputs. Give no other.")
        if self.concurrency is not None and self.concurrency < 1:
            raise CallboardError("usage", "--concurrency is 1 or more.")
        if task.session and (self.concurrency or 1) > 1:
            terminal.warn("A session runs one task at a time. Drop --concurrency or --session.")
        return self.each is not None


NO_BATCH = BatchOptions()


class _Totals:
    def __init__(self) -> None:
        self.states: Counter[str] = Counter()
        self.degraded = 0
        self.usage = Usage()

    def add(self, result: Result) -> None:
        self.states[result.status] += 1
        self.degraded += bool(result.degraded)
        self.usage += result.usage

    def __str__(self) -> str:
        counts = [f"{count:,} {state}" for state, count in sorted(self.states.items())]
        counts += [f"{self.degraded:,} degraded"] if self.degraded else []
        return f"{', '.join(counts)}; {words.usage(self.usage)}"


def run_batch(
    batch: BatchOptions, task: TaskOptions, shared: Shared, *, here: bool, wait: bool
) -> int:
    assert batch.each
    team, rows = shared.load(), read_rows(batch.each, checked_encoding(task.encoding))
    path, prefix = batch.each, task.id or batch.each.name
    ids = [] if team.input_guard else row_ids(path, rows, prefix, batch.key)
    template, totals = task.request(None, None), _Totals()
    files = task.files()
    inputs = [with_attachments(r.value, files, f"{batch.each}:{r.line}: The row") for r in rows]
    team.plan_of(task.flow)
    runs, bound = Runs(), team.tenant()
    at_once = 1 if task.session else batch.concurrency or DEFAULT_CONCURRENCY
    refusals: dict[int, Failure] = {}
    awaiting_signals: set[int] = set()
    way_on = "Nothing is lost. Run the same command to do the rest."
    sleeps = Sleeps(way_on)

    def hold_all() -> None:
        for id in ids:
            runs.hold(template._replace(id=id).full_id(bound))

    async def name_guarded_rows(tasks: TaskService) -> None:
        whole = [Row(row.line, input) for row, input in zip(rows, inputs, strict=True)]
        passed, refused = await guarded_rows(tasks, template, whole, at_once)
        named = iter(row_ids(path, passed, prefix, batch.key))
        for index, row in enumerate(rows):
            ids.append(f"{prefix}:{row.line}" if index in refused else next(named))
        refusals.update(refused)
        hold_all()

    hold_all()

    async def do_all() -> None:
        expected = team.agents_for(task.flow, task.session)
        actors = team.start(runs=runs, expected=expected) if here else None
        async with TaskService.over(team, actors) as tasks:
            if team.input_guard:
                await name_guarded_rows(tasks)
            with _progress(len(rows), totals) as (advance, outages):

                def note(result: Result) -> None:
                    outages.note(result)
                    sleeps.note(result)

                async def work(index: int) -> Result:
                    row = template._replace(input=inputs[index], id=ids[index], batch=True)
                    if refusal := refusals.get(index):
                        result: Result = Result(id=ids[index], status="failed", error=refusal)
                    else:
                        result = await run_row(
                            tasks, runs, row, note, retry=batch.retry_failed, wait=wait
                        )
                    totals.add(result)
                    if any(each.signal for each in result.waiting_for):
                        awaiting_signals.add(index)
                    advance()
                    return result

                await in_order(len(rows), at_once, work, _print)

    run_until_stopped(do_all(), lambda: way_on)
    terminal.say((words.count(len(rows), "row"), "bold"), f": {totals}")
    if totals.states["waiting"]:
        waiting = f"{shared.command('tasks')} --status waiting"
        listing = waiting if awaiting_signals else shared.command("approvals")
        terminal.say(f"See what they wait for: {listing}")
    if totals.states["failed"] and not batch.retry_failed:
        terminal.say("To run the failures again, add --retry-failed.")
    return exit_code(*+totals.states)


def _print(result: Result) -> None:
    line = terminal.json_text(result)
    if terminal.out_console().is_terminal and terminal.err_console().is_terminal:
        terminal.say(line)  # Print through the progress bar's console, or the bar would be garbled.
    else:
        terminal.out_exact(line)


@contextmanager
def _progress(count: int, totals: _Totals) -> Iterator[tuple[Callable[[], None], Outages]]:
    """Give a function to call when a row has ended, and the tracker of what rows wait for."""

    def description() -> str:
        return "; ".join(filter(None, [str(totals).removeprefix("; "), outages.summary]))

    if not (console := terminal.err_console()).is_terminal:
        outages = Outages()
        yield (
            terminal.say_occasionally(
                lambda: f"{totals.states.total():,} of {count:,}: {description()}"
            ),
            outages,
        )
        return
    from rich import progress

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    with progress.Progress(*columns, "{task.description}", console=console, transient=True) as bar:
        row = bar.add_task("", total=count)
        outages = Outages(lambda: bar.update(row, description=description()))
        yield lambda: bar.update(row, advance=1, description=description()), outages
