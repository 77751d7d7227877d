"""Holds back a client's request until those that were stored before it have taken effect.

Cancels and decisions travel on different lanes, and replicas handle messages side by side, so
requests that were stored while no router ran would otherwise be applied in any order.
"""

from callboard.actors.runtime.callers import NOBODY, Caller
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import BusError, Delivery
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import AgentMessage, Cancel, Decide
from callboard.contracts.values import key_of

STEP_SECONDS = 0.02
MAX_WAITS = 60
"""About 35 s in all, longer than a lease on either bus. An earlier request is then stuck."""


async def admit_in_order(
    signed: SignedBus, delivery: Delivery, message: AgentMessage
) -> Caller | float:
    """Return the seconds by which to postpone the message, or `NOBODY` to handle it at once."""
    is_request = isinstance(message.body, Decide | Cancel)
    if is_request and delivery.count <= MAX_WAITS and await _is_early(signed, delivery, message):
        return STEP_SECONDS * delivery.count
    return NOBODY


async def _is_early(signed: SignedBus, delivery: Delivery, message: AgentMessage) -> bool:
    if message.cause and await _is_unapplied(signed, message.task, message.cause):
        return True
    # Not every client names the request before its own, and a cancel must win all the same.
    return delivery.lane != "control" and await signed.bus.has_earlier(
        delivery, "control", key_of(message.task)
    )


async def _is_unapplied(signed: SignedBus, task: str, request: str) -> bool:
    try:
        status = await signed.status(task)
    except BusError:
        raise
    except CallboardError:
        return False  # A damaged status is no reason to hold up the task.
    return status is not None and not status.purged and request not in status.receipts
