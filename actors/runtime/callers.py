"""The caller of a task: the `deps` and context variables with which its user code runs."""

from collections.abc import Callable
from contextvars import Context
from typing import NamedTuple, TypeAlias

from callboard.actors.runtime.breakers import BreakerClient
from callboard.bus.base import Delivery
from callboard.contracts.messages import AgentMessage, Wake
from callboard.contracts.routing import lane_of

FIRST_RETRY_SECONDS = 0.001
LONGEST_RETRY_SECONDS = 1.0


class Caller(NamedTuple):
    deps: object
    variables: Context
    """Each effect runs in a copy of these."""


CallerOf: TypeAlias = Callable[[str], Caller | None]
"""Takes a task's id. None means that this process must leave the task's work to another."""

NOBODY = Caller(None, Context())


async def admit_all(delivery: Delivery, message: AgentMessage) -> Caller:
    """Admit every message, for an actor that runs no user code."""
    return NOBODY


async def admit_own(
    caller_of: CallerOf, breakers: BreakerClient, delivery: Delivery, message: AgentMessage
) -> Caller | float:
    """Admit an agent's message if its caller is here. A control message needs no caller."""
    if isinstance(wake := message.body, Wake) and (
        seconds := breakers.postponement(wake, message.task, delivery.count, message.time)
    ):
        return seconds
    if caller := caller_of(message.task):
        return caller
    if lane_of(message) == "control":
        return NOBODY
    # Back off: the right process should get it within a few deliveries, if it is running.
    return min(FIRST_RETRY_SECONDS * 1.2 ** min(delivery.count, 100), LONGEST_RETRY_SECONDS)
