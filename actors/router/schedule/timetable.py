"""Decides which of a schedule's due times start a task, and which are skipped."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from msgspec.structs import replace

from callboard.actors.runtime.turn import Behaviour, Input, Turn
from callboard.contracts.events.schedule import ScheduleAdvanced, Timetable
from callboard.contracts.messages import ROUTER, TASK, AgentMessage, Submit
from callboard.contracts.schedules import SCHEDULE_PREFIX, Tick, Timing, scheduled_id
from callboard.contracts.team import ScheduleSpec
from callboard.contracts.values import digest, plain

LATE_SECONDS = 60
"""A due time that is noticed later than this was missed, even if a router was running."""
MOST_CAUGHT_UP = 1000
TASKS_PER_ENTRY = 50
CHECKPOINT_ENTRIES = 512
"""A redelivered tick must find its entry, and a journal remembers at least this many."""


@dataclass(slots=True)
class ScheduleState:
    timetable: Timetable
    entries: int = 0
    """How many there have been since the last checkpoint."""


class Scheduler(Behaviour[ScheduleState]):
    has_checkpoints = True

    def __init__(self, schedules: Mapping[str, ScheduleSpec], started: float) -> None:
        self.schedules = schedules
        self.started = started
        """When this process began to keep them."""

    def initial(self) -> ScheduleState:
        return ScheduleState(Timetable())

    def is_checkpoint(self, event: Any) -> bool:
        return isinstance(event, ScheduleAdvanced) and event.is_checkpoint

    def task_to_check(self, task: str, input: Input, entries: int) -> None:
        return None

    def finish_message(self, message: AgentMessage) -> AgentMessage:
        """Give each task its own trace.

        The first release would refuse a router's submission, so the version has it postpone that.
        """
        trace_id = digest(message.trace_id, message.task)
        return replace(message, version=Tick.__format_version__, trace_id=trace_id)

    def evolve(self, state: ScheduleState, event: Any, time: float) -> None:
        state.timetable = event.timetable
        state.entries = 1 if event.is_checkpoint else state.entries + 1

    def decide(self, turn: Turn[ScheduleState], input: Input) -> None:
        name = turn.task.removeprefix(SCHEDULE_PREFIX)
        spec = self.schedules.get(name)
        if not (isinstance(input, AgentMessage) and isinstance(input.body, Tick)):
            return
        table = self.adopted(turn.state.timetable, spec.timing) if spec else turn.state.timetable
        first = self.next_due(table, spec.timing) if spec else None
        skipped, starts = None, list[int]()
        if spec and first is not None and first <= turn.now:
            # The ticking router may have been running for longer than this one.
            was_running = input.body.running_since if first <= input.time else self.started
            on_time_from = max(min(self.started, was_running, turn.now), turn.now - LATE_SECONDS)
            skipped, starts = _choose(spec, first, on_time_from, turn.now, TASKS_PER_ENTRY)
            table = _advanced(table, skipped, starts)
            for due in starts:
                turn.say(ROUTER, TASK, request_of(spec), task=scheduled_id(name, due))
        # Recorded even if nothing is due, or a stalled router that holds this tick could start a
        # later due time with it, and crash, when there is no tick left to deliver again.
        is_checkpoint = turn.state.entries >= CHECKPOINT_ENTRIES
        turn.record(ScheduleAdvanced(table, skipped is not None, is_checkpoint))

    def adopted(self, table: Timetable, timing: Timing) -> Timetable:
        """The timing of the newest process is stored, so two team files do not take turns."""
        if table.timing != timing and self.started > table.since:
            return replace(table, timing=timing, since=self.started)
        return table

    def next_due(self, table: Timetable, timing: Timing) -> int | None:
        """A new or edited schedule has missed nothing from before its first process started."""
        since = min(table.since, self.started) if table.timing == timing else self.started
        return timing.next_after(max(table.through, since))


def request_of(spec: ScheduleSpec) -> Submit:
    return Submit(plain(spec.input, "The input"), spec.flow)


def caught_up(spec: ScheduleSpec, through: float, now: float) -> list[int]:
    """Return the due times after `through` that a router would start, if it came back now."""
    first = spec.timing.next_after(through)
    if first is None or first > now:
        return []
    return _choose(spec, first, now, now, MOST_CAUGHT_UP)[1]


def _choose(
    spec: ScheduleSpec, first: int, on_time_from: float, now: float, most: int
) -> tuple[tuple[int, int] | None, list[int]]:
    """Of the due times from `first` until now, return the stretch to skip and those to start."""
    timing = spec.timing
    if spec.missed == "all":
        after = _leaving(MOST_CAUGHT_UP, timing, first, now)
    else:
        after = max(on_time_from, first) - 0.001
        if spec.missed == "latest" and not _due_between(timing, after, now, 1):
            after = _leaving(1, timing, first, now)
    skipped = None
    if after >= first:
        skipped = first, _due_between(timing, _leaving(1, timing, first, after), after, 1)[0]
    return skipped, _due_between(timing, after, now, most)


def _due_between(timing: Timing, after: float, until: float, most: int) -> list[int]:
    return list(islice(takewhile(lambda due: due <= until, timing.due_after(after)), most))


def _leaving(count: int, timing: Timing, first: int, until: float) -> float:
    """Return the earliest time that only `count` of the due times follow.

    It is found by bisection, since a long outage can hold millions of them.
    """

    def leaves_few(time: int) -> bool:
        return len(_due_between(timing, time, until, count + 1)) <= count

    times = range(first - 1, int(until) + 1)
    return times[0 if leaves_few(times[0]) else bisect_left(times, True, key=leaves_few)]


def _advanced(table: Timetable, skipped: tuple[int, int] | None, starts: list[int]) -> Timetable:
    if skipped:
        table = replace(table, through=skipped[1], skipped=skipped)
    return replace(table, through=starts[-1], last_run=starts[-1]) if starts else table
