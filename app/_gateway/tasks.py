"""The routes of tasks and approvals."""

from collections.abc import AsyncGenerator
from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from msgspec import UNSET
from starlette.types import ASGIApp, Receive, Scope, Send

from callboard._events import follow_events
from callboard._gateway.auth import Caller
from callboard._gateway.errors import json_response
from callboard._gateway.intake import take
from callboard._gateway.listing import page_of
from callboard._gateway.shapes import (
    Cancellation,
    Decision,
    ListedTask,
    NewTask,
    body_of,
    described,
)
from callboard._gateway.sse import EventStream, frame
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Question, Result, Status, TaskState

router = APIRouter(prefix="/v1")
_TASK = {200: ("The task as it stands", Result)}


class EncodedIds:
    """Routes by the path as it was sent, so that the id `a%2Fevents` is not the events of `a`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith(("/v1/tasks/", "/v1/approvals/")):
            scope = {**scope, "path": scope["raw_path"].decode("latin-1")}
        await self._app(scope, receive, send)


async def _decoded(id: str) -> str:
    return unquote(id)


Id = Annotated[str, Depends(_decoded)]


@router.post(
    "/tasks",
    status_code=202,
    **described(
        {202: ("Stored", Result), 200: ("The id was known", Result)}, NewTask, header="Location"
    ),
)
async def submit(request: Request, caller: Caller) -> Response:
    """Submit a task. A `traceparent` header makes it part of the caller's trace."""
    caller.require("submit")
    task, is_new = await take(request, caller, await body_of(request, NewTask))
    location = {"Location": f"/v1/tasks/{quote(task.id, safe='')}"}
    return json_response(await task.status(), 202 if is_new else 200, location)


@router.get("/tasks", **described({200: ("One page", list[ListedTask])}, header="X-Next-Before"))
async def tasks(
    caller: Caller,
    status: TaskState | None = None,
    flow: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    before: Annotated[int | None, Query(gt=-(2**63), lt=2**63)] = None,
) -> Response:
    """List tasks. While there may be more, `X-Next-Before` has the next page's `before`."""

    def wanted(each: Status) -> bool:
        return caller.sees(each) and flow in (None, each.flow)

    found, cursor = await page_of(caller.client._desk, status, wanted, limit, before)
    headers = {} if cursor is None else {"X-Next-Before": str(cursor)}
    return json_response([ListedTask.of(each) for each in found], 200, headers)


@router.get(
    "/tasks/{id:path}/events",
    response_class=Response,
    **described({200: ("Events, until the task ends", None)}),
)
async def events(
    request: Request, caller: Caller, id: Id, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> Response:
    """Follow a task, from the start or from after `Last-Event-ID`."""
    await caller.visible_status(id)

    async def frames() -> AsyncGenerator[bytes]:
        async for event in follow_events(caller.client._desk, id, last_event_id):
            yield frame(event, id=event.seq, event=event.type)

    return EventStream(frames(), caller.confirm, request.app.state.closing)


@router.post("/tasks/{id:path}/cancel", **described(_TASK, Cancellation))
async def cancel(request: Request, caller: Caller, id: Id) -> Response:
    """Ask for a task to be stopped. One that has ended stays as it is."""
    caller.require("submit", "approve")
    if (await caller.visible_status(id)).submitter != caller.identity:
        caller.require("approve")
    task = await caller.client.cancel(id, (await body_of(request, Cancellation)).reason or "")
    return json_response(await task.status())


@router.get("/tasks/{id:path}", **described(_TASK))
async def task(caller: Caller, id: Id) -> Response:
    """Get a task. Its id may be any text, percent-encoded."""
    await caller.visible_status(id)
    return json_response(await caller.client.task(id).status())


@router.get("/approvals", **described({200: ("Oldest first", list[Question])}))
async def approvals(caller: Caller) -> Response:
    """List what people are asked."""
    caller.require("approve", "read")
    return json_response(await caller.client.approvals())


@router.post("/approvals/{id:path}", **described(_TASK, Decision))
async def decide(request: Request, caller: Caller, id: Id) -> Response:
    """Decide a question, or the only question of a task. The first decision stands."""
    caller.require("approve")
    body = await body_of(request, Decision)
    if body.decision != "approve" and body.value not in (UNSET, None):
        raise CallboardError("bad_decision", "A value goes only with the decision 'approve'.")
    value = body.value if body.decision == "approve" else UNSET
    decided = await caller.client._decide(id, body.decision, value, body.reason or "")
    return json_response(await decided.status())
