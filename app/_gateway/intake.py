"""What stands between a request and a new task: ownership, and room in the queues."""

from collections.abc import Sequence
from typing import Any

from fastapi import Request

from callboard._client import Client, checked_id
from callboard._gateway.auth import Bearer
from callboard._gateway.limits import QueueLimit, queue_full
from callboard._gateway.shapes import NewTask
from callboard._task import Task, id_conflict
from callboard.contracts import routing
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.session import SessionJoined
from callboard.contracts.messages import ROUTER, SESSION


async def take(
    request: Request, caller: Bearer, new: NewTask, history: Sequence[tuple[Any, Any]] = ()
) -> tuple[Task, bool]:
    """The task, and whether this request has started it."""
    client = caller.client
    queue: QueueLimit = request.app.state.queue
    if new.session is not None and "approve" not in caller.roles:
        await _check_session(caller, checked_id(new.session, "A session's name"))
    async with queue.place() as has_room:
        if not has_room and not (new.id and await client.task(new.id)._standing(search=False)):
            raise queue_full(queue.limit)
        task = await client.submit(
            new.input,
            id=new.id,
            flow="main" if new.flow is None else new.flow,
            session=new.session,
            metadata=new.metadata,
            history=history,
            deadline=new.deadline,
            traceparent=request.headers.get("traceparent", ""),
        )
    if task._submitted:
        return task, True
    known = await task._standing()
    if not known or not caller.sees(known):
        # The same words as for another input, or they would confirm a guess at this one.
        raise id_conflict(task.id)
    return task, False


async def _check_session(caller: Bearer, session: str) -> None:
    """The router has the last word. This spares the caller a task that is bound to fail."""
    client = caller.client
    last = await client._desk.bus.read_last(routing.session_log_subject(session))
    if last and await _submitter(client, last.data) == caller.identity:
        return
    if await _owner(client, session) not in (None, caller.identity):
        raise CallboardError("forbidden", "That session belongs to someone else. Use another name.")


async def _owner(client: Client, session: str) -> str | None:
    post = client._desk.post
    journal = routing.journal_subject(ROUTER, routing.session_task(session), SESSION)
    for record in await post.bus.read(journal):
        for event in (await post.open_entry(record.data, ROUTER)).events:
            if isinstance(event, SessionJoined):
                return event.request.submitter
    submitted = await post.bus.read(routing.session_log_subject(session))
    return await _submitter(client, submitted[0].data) if submitted else None


async def _submitter(client: Client, task_id: bytes) -> str | None:
    status = await client.task(task_id.decode(errors="replace"))._standing(search=False)
    return status.submitter if status else None
