"""Messages between a task's journal and its session's. `actors/router/session/` explains them."""

from typing import Annotated, TypeAlias

from callboard.contracts.base import Frozen
from callboard.contracts.conversation import Exchange, IfBusy, Summary
from callboard.contracts.errors import Failure
from callboard.contracts.versions import IGNORABLE, Since

Holders: TypeAlias = Annotated[dict[str, str], Since(2)]
"""For each step that has been handed off, the agent that has it now."""


# From a task to its session.


class Enqueue(Frozen, frozen=True, tag="enqueue"):
    task: str
    submitter: str
    trusted: bool
    """The submitter may join anyone's session."""
    after: str | None = None
    if_busy: Annotated[IfBusy, Since(2)] = "queue"
    seen_ended: Annotated[tuple[str, ...], Since(2)] = ()
    """As in `Submit`."""


class StepAside(Frozen, frozen=True, tag="step_aside"):
    """The task waits for a person, and gives up the turn; or, later, wants it back."""

    __format_version__ = 2

    task: str
    count: int
    """How often it has given up the turn. The two messages of one count may come in any order."""
    returning: bool = False
    holders: Holders = {}
    """They count only in the first of the two to arrive, as later turns may have changed them."""


class Leave(Frozen, frozen=True, tag="leave"):
    task: str
    keep: int
    """How many completed turns the session must keep."""
    exchange: Exchange | None = None
    keep_any: Annotated[int, Since(2)] = 0
    """How many it must keep however they ended."""
    summarises: Annotated[bool, Since(2)] = False
    summary: Annotated[Summary | None, Since(2)] = None
    """The one that the task was admitted with, with new text that covers its `pending` too."""
    holders: Holders = {}
    aside: Annotated[int, Since(2)] = 0
    """If it ended while aside, that `StepAside`'s count. `holders` then only repeats that one's."""
    after: Annotated[str | None, IGNORABLE] = None
    """As in `Enqueue`, for a task that never started, since this may arrive first or alone."""


# From a session to one of its tasks.


class Queued(Frozen, frozen=True, tag="queued"):
    behind: str
    serial: int = 0
    """Orders these messages: the highest is the newest."""


class Admit(Frozen, frozen=True, tag="admit"):
    history: tuple[Exchange, ...] = ()
    refusal: Failure | None = None
    summary: Annotated[Summary | None, Since(2)] = None
    holders: Holders = {}


class MakeWay(Frozen, frozen=True, tag="make_way"):
    """Step aside as soon as only a person can move the task on."""

    __format_version__ = 2


class Readmit(Frozen, frozen=True, tag="readmit"):
    __format_version__ = 2

    count: int


class Interrupt(Frozen, frozen=True, tag="interrupt"):
    __format_version__ = 2


SessionMessage: TypeAlias = (
    Enqueue | StepAside | Leave | Queued | Admit | MakeWay | Readmit | Interrupt
)
