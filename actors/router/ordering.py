"""Holds back a client's request until those that were stored before it have taken effect.

Cancels and decisions travel on different lanes, and replicas handle messages side by side, so
requests that were stored while no router ran would otherwise be applied in any order.
"""

from callboard.actors.runtime.callers import NOBODY, Caller
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import BusError, Delivery
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import TASK, AgentMessage, Cancel, Decide, Overdue, SendSignal
from callboard.contracts.status import Status
from callboard.contracts.values import key_of

STEP_SECONDS = 0.02
MAX_WAITS = 60
"""About 35 s in all, longer than a lease on either bus. An earlier request is then stuck."""


async def admit_in_order(
    signed: SignedBus, delivery: Delivery, message: AgentMessage
) -> Caller | float:
    """Return the seconds by which to postpone the message, or `NOBODY` to handle it at once."""
    is_ordered = isinstance(message.body, Decide | Cancel | SendSignal | Overdue)
    if is_ordered and delivery.count <= MAX_WAITS and await _is_early(signed, delivery, message):
        return STEP_SECONDS * delivery.count
    return NOBODY


async def _is_early(signed: SignedBus, delivery: Delivery, message: AgentMessage) -> bool:
    task, topic = message.task, key_of(message.task)
    if isinstance(message.body, Overdue):
        # A signal or decision that was sent in time must win over its timeout.
        status = await _status(signed, task) if message.step == TASK else None
        expires = status and any(each.expires_at for each in status.full_result.waiting_for)
        return bool(expires) and await signed.bus.has_earlier(delivery, "resume", topic)
    status = await _status(signed, task) if message.cause else None
    if status and not status.purged and message.cause not in status.receipts:
        return True
    # Not every client names the request before its own, and a cancel must win all the same.
    return delivery.lane != "control" and await signed.bus.has_earlier(delivery, "control", topic)


async def _status(signed: SignedBus, task: str) -> Status | None:
    try:
        return await signed.status(task)
    except BusError:
        raise
    except CallboardError:
        return None  # A damaged status is no reason to hold up the task.
