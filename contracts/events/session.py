"""What the router records about a session."""

from typing import TypeAlias

from callboard.contracts.base import Frozen
from callboard.contracts.messages import Enqueue, Leave


class SessionJoined(Frozen, frozen=True, tag="session.joined.v1"):
    request: Enqueue


class SessionTurnGiven(Frozen, frozen=True, tag="session.turn_given.v1"):
    task: str


class SessionLeft(Frozen, frozen=True, tag="session.left.v1"):
    notice: Leave


SessionEvent: TypeAlias = SessionJoined | SessionTurnGiven | SessionLeft
