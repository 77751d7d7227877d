"""Messages that the router sends outside any turn, so that no journal has said them."""

import secrets

from callboard.contracts.entries import span_id
from callboard.contracts.messages import ROUTER, AgentMessage, Body


def own_message(
    task: str, step: str, body: Body, now: float, *, to: str = ROUTER, id: str | None = None
) -> AgentMessage:
    """`id` names both the message and its trace. It is random unless it is given."""
    id = id or secrets.token_hex(16)
    return AgentMessage(
        id=f"{ROUTER}/{id}",
        task=task,
        step=step,
        sender=ROUTER,
        receiver=to,
        body=body,
        trace_id=id,
        span_id=span_id(task, step),
        time=now,
    )
