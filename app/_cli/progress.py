"""Shows a task's progress on stderr."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

from rich.console import Group
from rich.live import Live
from rich.text import Text

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.terminal import Part
from callboard._tasks.events import Event
from callboard._tasks.handle import TaskHandle
from callboard.actors.router.step_ids import is_in_summary
from callboard.bus.concurrency import background
from callboard.contracts.status import ENDED, Result

MAX_ROWS = 8
MAX_LISTED_STEPS = 20
"""Past this many completed steps, as in a large map, an agent's steps are only counted."""
COUNT_EVERY = 100
TAIL_LINES = 4
TAIL_CHARACTERS = 2000
NOTE_CHARACTERS = 200
CATCH_UP_SECONDS = 2.0
LONG_SLEEP_SECONDS = 10
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


@dataclass
class _Work:
    agent: str
    since: float
    text: str = ""
    note: str = ""
    handed_to: str = ""


class Outages:
    """Says once when tasks start to wait for a model or tool, and once when none waits any more."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        self._waiting: dict[str, set[str]] = {}
        """The tasks that wait for each service."""
        self.summary = ""

    def note(self, result: Result) -> None:
        if not (result.outages or self._waiting):
            return
        for outage in result.outages:
            if outage.service not in self._waiting:
                terminal.say((f"! {words.outage(outage, time.time())}", "yellow"))
            self._waiting.setdefault(outage.service, set()).add(result.id)
        for service in self._waiting.keys() - {outage.service for outage in result.outages}:
            self._waiting[service].discard(result.id)
            if not self._waiting[service]:
                del self._waiting[service]
                terminal.say((f"  No longer waiting for {words.service(service)}", "dim"))
        counts = (
            f"{len(ids):,} waiting for {words.service(s)}" for s, ids in self._waiting.items()
        )
        self.summary = ", ".join(counts)
        self._on_change()


class Sleeps:
    """Says when a task starts a long sleep, and the first time that it is safe to stop."""

    def __init__(self, way_on: str, write: Callable[..., None] = terminal.say) -> None:
        self._write = write
        self._advice = f"  It is safe to stop this process. {way_on}" if way_on else ""
        self._told: dict[str, float] = {}

    def note(self, result: Result) -> None:
        due, now = result.wakes_at, time.time()
        if not due or due - now < LONG_SLEEP_SECONDS or self._told.get(result.id) == due:
            return
        if result.status == "running" and (result.id in self._told or len(self._told) < MAX_ROWS):
            self._told[result.id] = due
            self._write(f"  Task {words.name(result.id)} sleeps until {words.due(due, now)}")
            if self._advice:
                self._write((self._advice, "dim"))
            self._advice = ""


class Progress:
    """Prints a line for each past event. On a terminal, also animates the steps in progress."""

    def __init__(self, since: float, way_on: str = "") -> None:
        self._sleeps = Sleeps(way_on)
        self._since = since
        """Events before this time belong to an earlier run, and are not printed again."""
        self._working: dict[str, _Work] = {}
        self._outages = Outages()
        self._asked: set[str] = set()
        self._undos: set[str] = set()
        self._finished: Counter[str] = Counter()
        self._console = terminal.err_console()
        self._animated = self._console.is_terminal and not self._console.is_dumb_terminal
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def following(self, task: TaskHandle) -> AsyncIterator[None]:
        # If the task is stuck, the error may reach only this follower, so it must fail the block.
        async with background(self._follow(task)) as [self._following]:
            self._following.add_done_callback(lambda _: self._changed.set())
            yield

    async def result(self, task: TaskHandle) -> Result:
        """Wait for the result, and for the events that led to it to be printed."""
        with self._drawing():
            result = await task.result(self._note)
            with suppress(TimeoutError):
                async with asyncio.timeout(CATCH_UP_SECONDS):
                    while not self._has_shown(result):
                        self._changed.clear()
                        await self._changed.wait()
        return result

    def _note(self, result: Result) -> None:
        self._outages.note(result)
        self._sleeps.note(result)

    def _has_shown(self, result: Result) -> bool:
        if self._following.done():
            return True
        own = {each.id for each in result.waiting_for if each.task == result.id}
        return result.status not in ENDED and own <= self._asked

    async def _follow(self, task: TaskHandle) -> None:
        async for event in task.events():
            line = self.apply(event)
            if line and event.data.get("time", self._since) >= self._since:
                terminal.say(*line)
            self._changed.set()

    def apply(self, event: Event) -> list[Part]:
        """Update the display's state with the event, and return the line to print, if any."""
        data, work = event.data, self._working.get(event.data.get("id", ""))
        match event.type:
            case "step.started" if data["kind"] == "undo":
                self._undos.add(data["id"])
                call = f"{event.step} {words.brief(data['input']['arguments'])}"
                return [(f"↶ {call}", "yellow")]
            case "step.dispatched" if data["id"] not in self._undos:
                # Under its writer's name, a session's summary would pass for that agent's answer.
                name = "summary" if is_in_summary(data["id"]) else data["agent"]
                return self._started(data["id"], _Work(name, data["time"]), work)
            case "step.ended" if work:
                return self._ended(self._working.pop(data["id"]), event)
            case "text" if work:
                return self._wrote(work, data["text"])
            case "text.reset" if work:
                last, work.text = work.text, ""
                if data.get("preamble") and not self._animated:
                    return [f"  {work.agent} | {last}"] if last else []
                return [] if self._animated else [(f"  {work.agent} writes afresh", "dim")]
            case "progress" if work:
                work.note = words.brief(data["text"], NOTE_CHARACTERS)
                return [] if self._animated else [(f"  {work.agent}: {work.note}", "dim")]
            case "tool.ended" if work:
                work.note = ""
            case "handoff" if work:
                work.handed_to = data["to"]
            case "question.asked":
                self._asked.add(data["question"]["id"])
                if data["question"].get("advisory"):
                    return [terminal.mark("waiting"), f"{event.step} is set aside for review"]
        return _notice_line(event)

    def _started(self, step: str, work: _Work, before: _Work | None) -> list[Part]:
        self._working[step] = work
        if before and before.handed_to == work.agent:
            return [(f"→ {before.agent} hands off to {work.agent}", "cyan")]
        if before and before.agent != work.agent:
            return [(f"↳ {work.agent} stands in for {before.agent}", "yellow")]
        if self._animated or self._finished[work.agent] >= MAX_LISTED_STEPS:
            return []
        return [terminal.mark("running"), f"{work.agent} started"]

    def _ended(self, work: _Work, event: Event) -> list[Part]:
        data, name = event.data, (work.agent, "bold")
        summary = data["error"]["code"] if data["error"] else data["status"]
        if data["status"] == "completed":
            self._finished[work.agent] += 1
            if (done := self._finished[work.agent]) > MAX_LISTED_STEPS:
                tally = [terminal.mark("completed"), name, (f"  {done:,} so far", "dim")]
                return [] if done % COUNT_EVERY else tally
            summary = words.brief(data["output"], 60)
        took = words.duration(data["time"] - work.since)
        return [terminal.mark(data["status"]), name, (f"  {took}  {summary}", "dim")]

    def _wrote(self, work: _Work, piece: str) -> list[Part]:
        if self._animated:
            work.text = (work.text + piece)[-TAIL_CHARACTERS:]
            return []
        *lines, work.text = (work.text + piece).split("\n")
        return ["\n".join(f"  {work.agent} | {line}" for line in lines)] if lines else []

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        if not self._animated:
            yield
            return
        with Live(
            console=self._console,
            get_renderable=self.drawing,
            transient=True,
            refresh_per_second=10,
        ):
            yield

    def drawing(self) -> Group:
        """Render the steps in progress.

        Rich calls this from its own thread, so the state is copied.
        """
        now, working = time.time(), self._working.copy()
        rows: list[Text] = []
        for work in islice(working.values(), MAX_ROWS):
            elapsed = f"  {max(now - max(work.since, self._since), 0):.0f}s"
            label = terminal.text(" ", (work.agent, "bold"), (elapsed, "dim"))
            label.append_text(terminal.text(f"  {work.note}" if work.note else ""))
            rows.append(Text.assemble((_SPINNER[int(now * 10) % len(_SPINNER)], "cyan"), label))
            lines = terminal.text(work.text).wrap(self._console, max(self._console.width - 4, 1))
            tail = list(lines)[-(TAIL_LINES if len(working) <= 2 else 1) :] if work.text else []
            rows += [Text(f"  {line.plain}", "dim") for line in tail]
        if len(working) > MAX_ROWS:
            rows.append(Text(f"  and {len(working) - MAX_ROWS:,} more", "dim"))
        if summary := self._outages.summary:
            rows.append(terminal.text((f"  {summary}", "yellow")))
        return Group(*rows)


def _notice_line(event: Event) -> list[Part]:
    data = event.data
    match event.type:
        case "task.queued":
            return [f"  Queued behind task {words.name(data['behind'])}, in the same session"]
        case "action.ended":
            return [(f"  {event.step} called {data['tool']}: {data['outcome']}", "dim")]
        case "step.degraded":
            return [(f"! {event.step or 'The task'} is degraded: {data['note']['code']}", "yellow")]
        case "budget.warning":
            return [("! The budget is nearly spent", "yellow")]
    return []
