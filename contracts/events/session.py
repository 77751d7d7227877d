"""What the router records about a session."""

from typing import Annotated, TypeAlias

from callboard.contracts.base import Frozen
from callboard.contracts.conversation import Exchange, Summary
from callboard.contracts.session_messages import Enqueue, Holders, Leave, StepAside
from callboard.contracts.versions import IGNORABLE, Since


class SessionSnapshot(Frozen, frozen=True, kw_only=True):
    """The whole state, as `SessionState` has it."""

    owner: str | None = None
    members: tuple[Enqueue, ...] = ()
    current: str | None = None
    asked_to_make_way: Annotated[bool, Since(2)] = False
    aside: Annotated[dict[str, bool], Since(2)] = {}
    yields: Annotated[dict[str, int], Since(2)] = {}
    interrupted: Annotated[tuple[str, ...], Since(2)] = ()
    left: tuple[str, ...] = ()
    skipped: dict[str, str | None] = {}
    idle_since: float = 0
    history: tuple[Exchange, ...] = ()
    authors: tuple[str, ...] = ()
    summary: Annotated[Summary | None, Since(2)] = None
    holders: Holders = {}
    erased: dict[str, float] = {}
    opened_at: float = 0
    has_forgotten: bool = False


class SessionJoined(Frozen, frozen=True, tag="session.joined.v1"):
    request: Enqueue
    checkpoint: Annotated[SessionSnapshot | None, IGNORABLE] = None
    """The state before this event. The first release replays the whole journal instead."""


class SessionTurnGiven(Frozen, frozen=True, tag="session.turn_given.v1"):
    task: str


class SessionWayAsked(Frozen, frozen=True, tag="session.way_asked.v1"):
    """The task that holds the turn has been sent `MakeWay`."""

    __format_version__ = 2


class SessionSteppedAside(Frozen, frozen=True, tag="session.stepped_aside.v1"):
    __format_version__ = 2

    notice: StepAside


class SessionInterrupted(Frozen, frozen=True, tag="session.interrupted.v1"):
    __format_version__ = 2

    tasks: tuple[str, ...]


class SessionLeft(Frozen, frozen=True, tag="session.left.v1"):
    notice: Leave


class SessionRestated(SessionSnapshot, frozen=True, tag="session.restated.v1"):
    """The state without the exchanges of erased tasks."""

    __format_version__ = 2


SessionEvent: TypeAlias = (
    SessionJoined
    | SessionTurnGiven
    | SessionWayAsked
    | SessionSteppedAside
    | SessionInterrupted
    | SessionLeft
    | SessionRestated
)
