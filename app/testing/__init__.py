"""Tests a whole team in milliseconds: scripted models, tools and people, in virtual time."""

from callboard._simulation.replay import Difference
from callboard.testing._script import approve, call, handoff, outage, reject, retry
from callboard.testing._stage import Stage, replay

__all__ = [
    "Difference",
    "Stage",
    "approve",
    "call",
    "handoff",
    "outage",
    "reject",
    "replay",
    "retry",
]
