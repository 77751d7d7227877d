"""The routes of tasks, approvals and usage."""

from contextlib import aclosing
from functools import partial
from typing import Annotated
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from msgspec import UNSET
from starlette.types import ASGIApp, Receive, Scope, Send

from callboard._operations.erasure import erase
from callboard._operations.usage import Grouping, UsageTotal, usage_by
from callboard._serve.auth import Caller
from callboard._serve.bodies import body_of, described
from callboard._serve.errors import json_response
from callboard._serve.http.downloads import OPAQUE_TYPE, RASTER_TYPES, download
from callboard._serve.http.shapes import (
    Cancellation,
    Decision,
    ListedTask,
    NewSignal,
    NewTask,
)
from callboard._serve.paths import name_in, task_path
from callboard._serve.sse import EventStream, Write, frame
from callboard._tasks.events import Batch
from callboard._tasks.handle import TaskHandle
from callboard._tasks.listing import TaskFilter
from callboard._tasks.submissions import Submission
from callboard.contracts.errors import CallboardError
from callboard.contracts.large import share
from callboard.contracts.status import Purged, Question, Result, TaskState

router = APIRouter(prefix="/v1")
_TASK = {200: ("The task as it stands", Result)}


class EncodedIds:
    """Routes on the undecoded path, so that the id `a%2Fevents` does not mean the events of `a`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith(("/v1/tasks/", "/v1/approvals/")):
            scope = {**scope, "path": scope["raw_path"].decode("latin-1")}
        await self._app(scope, receive, send)


async def _decoded(id: str) -> str:
    return name_in(id)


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
    caller.tasks.access.require("submit")
    new, trace = await body_of(request, NewTask), request.headers.get("traceparent", "")
    flow, history = "main" if new.flow is None else new.flow, new.history or ()
    asked = Submission(
        share(new.input), new.id, flow, new.session, new.metadata, history, new.deadline, trace
    )
    return await _accepted(await caller.submit(new.applied_to(asked._replace(if_busy=new.if_busy))))


async def _accepted(task: TaskHandle) -> Response:
    location = {"Location": task_path(task.id)}
    return json_response(await task.status(), 202 if task.submission else 200, location)


@router.get("/tasks", **described({200: ("One page", list[ListedTask])}, header="X-Next-Before"))
async def tasks(
    caller: Caller,
    status: TaskState | None = None,
    flow: str | None = None,
    session: str | None = None,
    tenant: str | None = None,
    since: str | None = None,
    code: str | None = None,
    updated_from: Annotated[float | None, Query(allow_inf_nan=False)] = None,
    updated_to: Annotated[float | None, Query(allow_inf_nan=False)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    before: Annotated[int | None, Query(gt=-(2**63), lt=2**63)] = None,
) -> Response:
    """List tasks. While there may be more, `X-Next-Before` has the next page's `before`."""
    wanted = TaskFilter(
        status, flow or None, session, tenant, since, code, updated_from, updated_to
    )
    found, cursor = await caller.tasks.listing.page(wanted, limit, before)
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
    await (task := caller.tasks.task(id)).full_status()  # Raise any error before the stream starts.

    async def relay(write: Write) -> None:
        async with aclosing(task.event_batches(last_event_id)) as batches:
            async for batch in batches:
                await write(partial(_frames, batch))

    return EventStream(relay, caller.confirm, request.app.state.closing)


async def _frames(batch: Batch) -> bytes:
    return b"".join(frame(event, id=event.seq, event=event.type) for event in await batch())


@router.get(
    "/tasks/{id:path}/files/{ref}",
    response_class=Response,
    **described(
        {200: ("The file, as an attachment", (OPAQUE_TYPE, *RASTER_TYPES))},
        header="Content-Disposition",
    ),
)
async def file(caller: Caller, id: Id, ref: str) -> Response:
    """Download a file of a task, by the `ref` in its `$file`."""
    return download(await caller.tasks.task(id).file(unquote(ref)))


# Before the routes that end in a word, since a signal may be called `cancel` or `retry`.
@router.post(
    "/tasks/{id:path}/signals/{name}",
    status_code=202,
    **described(
        {202: ("Stored", Result), 200: ("The task had ended, so it has no effect", Result)},
        NewSignal,
        required=False,
    ),
)
async def signal(request: Request, caller: Caller, id: Id, name: str) -> Response:
    """Send a signal to a task's `wait`. One that comes early is kept."""
    caller.tasks.access.require("cancel")
    task, body = caller.tasks.task(id), await body_of(request, NewSignal)
    delivery = await task.signal(unquote(name), share(body.value), body.key)
    result = await task.status_once_signalled(delivery)
    return json_response(result, 200 if delivery == "ended" else 202)


@router.post("/tasks/{id:path}/cancel", **described(_TASK, Cancellation, required=False))
async def cancel(request: Request, caller: Caller, id: Id) -> Response:
    """Ask for a task to be stopped. One that has ended stays as it is."""
    caller.tasks.access.require("cancel")
    task, body = caller.tasks.task(id), await body_of(request, Cancellation)
    await task.cancel(body.reason or "")
    return json_response(await task.status())


@router.post(
    "/tasks/{id:path}/retry",
    status_code=202,
    **described(
        {202: ("The new task", Result), 200: ("An earlier retry", Result)}, header="Location"
    ),
)
async def retry(caller: Caller, id: Id) -> Response:
    """Fork a failed task, unless a retry of it is under way or has completed."""
    return await _accepted(await caller.retry(id))


@router.get("/tasks/{id:path}", **described(_TASK))
async def task(caller: Caller, id: Id) -> Response:
    """Get a task. Its id may be any text, percent-encoded."""
    return json_response(await caller.tasks.task(id).status())


@router.get("/usage", **described({200: ("In the keys' order", list[UsageTotal])}))
async def usage(caller: Caller, by: Grouping | None = None, since: str | None = None) -> Response:
    """Sum what tasks have used, purged ones too. `since` is an age, such as `30d`."""
    return json_response(await usage_by(caller.tasks, by, since))


@router.delete("/tasks", **described({200: ("Their data is gone", Purged)}))
async def purge_matching(
    caller: Caller, request: Request, session: str | None = None, tenant: str | None = None
) -> Response:
    """Erase a session's or a tenant's finished tasks. `kept` counts those that are not."""
    _refuse_other_parameters(request, "session", "tenant")
    return json_response(await erase(caller.tasks, (), session, tenant))


@router.delete("/tasks/{id:path}", **described({200: ("Its data is gone", Purged)}))
async def purge(caller: Caller, request: Request, id: Id) -> Response:
    """Erase a finished task. One that is already erased counts as no task removed."""
    _refuse_other_parameters(request)
    return json_response(await erase(caller.tasks, [id]))


def _refuse_other_parameters(request: Request, *known: str) -> None:
    """A filter that was ignored would erase more than was meant."""
    if others := sorted(request.query_params.keys() - known):
        message = f"This route has no parameter {others[0]!r}, so nothing was purged. Leave it out."
        raise CallboardError("bad_request", message)


@router.get("/approvals", **described({200: ("Oldest first", list[Question])}))
async def approvals(caller: Caller) -> Response:
    """List what people are asked."""
    return json_response(await caller.tasks.listing.questions())


@router.post("/approvals/{id:path}", **described(_TASK, Decision))
async def decide(request: Request, caller: Caller, id: Id) -> Response:
    """Decide a question, or the only question of a task. The first decision stands."""
    caller.tasks.access.require("decide")
    body = await body_of(request, Decision)
    if body.decision != "approve" and body.value not in (UNSET, None):
        raise CallboardError("bad_decision", "A value goes only with the decision 'approve'.")
    value = body.value if body.decision == "approve" else UNSET
    decided = await caller.tasks.decide(id, body.decision, value, body.reason or "")
    return json_response(await decided.status())
