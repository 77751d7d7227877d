"""Traces a difference in a replay back to the step where it began.

A step that gives another output often shows only later, in the prompt of the step after it.
"""

from collections.abc import Iterable
from typing import NamedTuple

from callboard.contracts.base import Json
from callboard.contracts.entries import Event
from callboard.contracts.events.task import StepEnded, StepStarted


class Divergence(NamedTuple):
    step: StepStarted
    message: str
    recorded: Json
    today: Json


class Steps:
    """The steps of one run, by id."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.started: dict[str, StepStarted] = {}
        self.ended: dict[str, StepEnded] = {}
        self.events: list[StepStarted | StepEnded] = []
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        if isinstance(event, StepStarted):
            self.started[event.step] = event
            self.events.append(event)
        elif isinstance(event, StepEnded):
            self.ended[event.step] = event
            self.events.append(event)


def cause_of(step: str | None, recorded: Steps, today: Steps) -> Divergence | None:
    """Return an earlier step that explains the difference at this one, if there is any.

    With no `step`, the difference is in how the task ends.
    """
    found = [each for event in today.events if (each := _divergence(event, recorded, today))]
    then, now = recorded.started.get(step or ""), today.started.get(step or "")
    if then and now and then.input == now.input:
        # It was given the same, so only one of its own delegates can be the cause.
        found = [each for each in found if each.step.step.startswith(f"{step}-")]
    found = [each for each in found if each.step.step != step]
    # A branch beside it cannot have changed its input.
    return next((each for each in found if not _is_beside(each.step, step, today)), None)


def _divergence(event: StepStarted | StepEnded, recorded: Steps, today: Steps) -> Divergence | None:
    then, now = recorded.started.get(event.step), today.started[event.step]
    if then is None:
        return None
    if isinstance(event, StepStarted):
        if then.kind == now.kind and (then.name == now.name or now.kind != "agent"):
            return None
        return Divergence(now, f"It runs where {then.name} did.", None, None)
    ended = recorded.ended.get(event.step)
    # These two only pass on what a step inside them gave.
    if ended is None or "cancelled" in (ended.status, event.status) or now.kind in ("do", "flow"):
        return None
    if _ending(ended) == _ending(event):
        return None
    why = f" {event.failure.message}" if event.failure else ""
    return Divergence(now, f"It ends differently.{why}", _ending(ended), _ending(event))


def _ending(ended: StepEnded) -> Json:
    return {"error": ended.failure.code} if ended.failure else ended.output


def _is_beside(other: StepStarted, step: str | None, today: Steps) -> bool:
    """Whether the two are in different branches of one `parallel` or `map`."""
    branch: StepStarted | None = other
    while step and branch and (parent := today.started.get(branch.parent or "")):
        if step.startswith(f"{parent.step}-"):
            place = step.removeprefix(f"{parent.step}-").partition("-")[0]
            in_other_branch = place.isdigit() and f"{parent.step}-{place}" != branch.step
            return parent.kind in ("parallel", "map") and in_other_branch
        branch = parent
    return False
