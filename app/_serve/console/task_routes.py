"""What a task's page reads and does, beyond `/v1`."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from msgspec import UNSET

from callboard._operations.exports import record_file_of
from callboard._operations.health import holdups
from callboard._operations.watched import Snapshot, WatchedTasks
from callboard._serve.auth import Bearer, Caller
from callboard._serve.bodies import body_of
from callboard._serve.console.details import MAX_CHARACTERS, details
from callboard._serve.console.outline import outline
from callboard._serve.console.responses import DATA_HEADERS, data_response
from callboard._serve.errors import json_response
from callboard.contracts.base import Frozen, Json
from callboard.contracts.large import share
from callboard.contracts.plan import Plan, WaitStep
from callboard.contracts.team import TeamSpec

router = APIRouter(prefix="/console/api", include_in_schema=False)


class NewFork(Frozen, frozen=True, forbid_unknown_fields=True):
    id: str
    """The page chooses it, so that a request that is sent twice makes one task."""
    step: str
    output: Json = UNSET


@router.get("/task")
async def task(
    request: Request,
    caller: Caller,
    id: str,
    pages: Annotated[str, Query(pattern=r"^(\S+:[0-9]{1,9}( |$))*$", max_length=4000)] = "",
) -> Response:
    """`pages` has words such as `0-1:80`: a node, and the first of its children to list."""
    tasks, handle = caller.tasks, caller.tasks.task(id)
    snapshot = await _snapshot(request, caller, id)
    status = snapshot.status if snapshot else await handle.full_status()
    view: dict[str, object] = {"status": "queued"}
    if snapshot:
        firsts = {node: int(n) for node, _, n in (word.rpartition(":") for word in pages.split())}
        # Use a thread, since this event loop may be running the actors too.
        view = await asyncio.to_thread(outline, snapshot, firsts, tasks.access)
        view["problems"] = await holdups(tasks, snapshot.record)
    view["may_steer"] = tasks.access.may(tasks.access.right_to_steer(status))
    opened = snapshot.record.opened if snapshot else None
    plan = opened.plan if opened else tasks.deployment.plans.get(status.flow)
    view["takes_signals"] = plan is None or _may_wait(plan, tasks.deployment.definition.spec)
    view["cancel_pending"] = await handle.has_pending_cancel(status)
    return data_response(view | {"now": tasks.now()})


@router.get("/node")
async def node(
    request: Request, caller: Caller, task: str, node: str, whole: bool = False
) -> Response:
    snapshot = await _snapshot(request, caller, task)
    if not (snapshot and (path := await asyncio.to_thread(snapshot.root.path_to, node))):
        raise HTTPException(404)
    limit = None if whole else MAX_CHARACTERS
    view = await asyncio.to_thread(details, snapshot.record, path, limit, caller.tasks.access)
    return data_response(view)


@router.get("/record")
async def record(caller: Caller, task: str) -> Response:
    text = await record_file_of(caller.tasks, task)
    return Response(text, headers=DATA_HEADERS, media_type="application/json")


@router.post("/fork")
async def fork(request: Request, caller: Caller, task: str) -> Response:
    caller.tasks.access.require("fork")
    new = await body_of(request, NewFork)
    forked = await caller.fork(task, new.id, new.step, share(new.output))
    return json_response({"id": forked.id}, 202 if forked.submission else 200, DATA_HEADERS)


def _may_wait(plan: Plan, team: TeamSpec) -> bool:
    """Any function agent may call `context.wait`. One that has left the team may have been one."""
    return any(isinstance(step, WaitStep) for step in plan.steps) or any(
        name not in team.agents or team.agents[name].python is not None for name in plan.agents
    )


async def _snapshot(request: Request, caller: Bearer, id: str) -> Snapshot | None:
    watched: WatchedTasks = request.app.state.watched
    return await watched.snapshot(caller.tasks, caller.tasks.task(id))
