"""What the router records about a session."""

from typing import TypeAlias

from callboard.contracts.base import Frozen
from callboard.contracts.messages import Enqueue, Exchange, Leave


class SessionJoined(Frozen, frozen=True, tag="session.joined.v1"):
    request: Enqueue


class SessionTurnGiven(Frozen, frozen=True, tag="session.turn_given.v1"):
    task: str


class SessionLeft(Frozen, frozen=True, tag="session.left.v1"):
    notice: Leave


class SessionRestated(Frozen, frozen=True, tag="session.restated.v1"):
    """The whole state, as `SessionState` has it, without the exchanges of erased tasks."""

    __format_version__ = 2

    owner: str | None = None
    queue: tuple[Enqueue, ...] = ()
    current: str | None = None
    left: tuple[str, ...] = ()
    skipped: dict[str, str | None] = {}
    idle_since: float = 0
    history: tuple[Exchange, ...] = ()
    authors: tuple[str, ...] = ()
    erased: dict[str, float] = {}
    opened_at: float = 0


SessionEvent: TypeAlias = SessionJoined | SessionTurnGiven | SessionLeft | SessionRestated
