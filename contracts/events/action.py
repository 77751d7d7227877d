"""What the router records about a task's actions and their undos. Each is a `TaskEvent`."""

from typing import Annotated

from callboard.contracts.base import Frozen, Json
from callboard.contracts.conversation import ActionOutcome, UndoOutcome
from callboard.contracts.validated import Marks
from callboard.contracts.versions import IGNORABLE, Since


class ActionRequested(Frozen, frozen=True, tag="action.requested.v1"):
    assignment: str
    call: str
    tool: str
    source: str
    arguments: dict[str, Json]
    approvers: tuple[str, ...] = ()
    reason: str = ""
    written: Annotated[str | None, IGNORABLE] = None
    key: Annotated[str | None, Since(2)] = None


class ActionApproved(Frozen, frozen=True, tag="action.approved.v1"):
    assignment: str
    call: str
    by: str
    arguments: dict[str, Json]


class ActionGranted(Frozen, frozen=True, tag="action.granted.v1"):
    assignment: str
    call: str


class ActionSettled(Frozen, frozen=True, tag="action.settled.v1"):
    assignment: str
    call: str
    outcome: ActionOutcome


class ResultKept(Frozen, frozen=True, tag="action.result_kept.v1"):
    """The result of a call that has an `undo`."""

    __format_version__ = 2

    assignment: str
    call: str
    output: Json
    key: str | None = None
    """None if the result is a person's word."""
    validated: Marks = {}
    is_twin: bool = False
    """It is that of another start of the call, which becomes an action of its own."""
    may_be_known: bool = False
    """The twin may be the effect that a person has reported, so it is listed but not undone."""


class UndoStarted(Frozen, frozen=True, tag="undo.started.v1"):
    __format_version__ = 2

    step: str
    action: int
    """The call's place among the task's actions."""


class UndoEnded(Frozen, frozen=True, tag="undo.ended.v1"):
    __format_version__ = 2

    action: int
    outcome: UndoOutcome


class ResultCached(Frozen, frozen=True, tag="action.cached.v1"):
    work: str
    output: Json
