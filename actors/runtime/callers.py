"""On whose behalf users' code runs: the `deps` and context variables that a task's work gets."""

from collections.abc import Callable
from contextvars import Context
from typing import NamedTuple, TypeAlias

from callboard.bus.base import Delivery
from callboard.contracts.messages import AgentMessage
from callboard.contracts.routing import lane_of

FIRST_PASS_SECONDS = 0.001
LONGEST_PASS_SECONDS = 1.0


class Caller(NamedTuple):
    deps: object
    variables: Context
    """Each effect runs in a copy of these."""


CallerOf: TypeAlias = Callable[[str], Caller | None]
"""Takes a task's id. None means that this process must leave the task's work to another."""

NOBODY = Caller(None, Context())


async def admit_all(delivery: Delivery, message: AgentMessage) -> Caller:
    """For an actor that runs no users' code."""
    return NOBODY


async def admit_own(
    caller_of: CallerOf, delivery: Delivery, message: AgentMessage
) -> Caller | float:
    """For an agent. A cancel starts nothing, so whoever meets one may handle it."""
    if caller := caller_of(message.task):
        return caller
    if lane_of(message) == "control":
        return NOBODY
    # At first the right process is a few deliveries away. Later, it is probably not running.
    return min(FIRST_PASS_SECONDS * 1.2 ** min(delivery.count, 100), LONGEST_PASS_SECONDS)
