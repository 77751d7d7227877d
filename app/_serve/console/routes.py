"""The console's page, and the data that it needs beyond `/v1`. The page itself holds no data."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import FileResponse

from callboard._operations.health import health_of, holdups
from callboard._operations.schedules import schedules_of
from callboard._serve.auth import Bearer, Caller
from callboard._serve.console.outline import (
    BRIEF_CHARACTERS,
    MAX_CHARACTERS,
    MAX_ROWS,
    detail,
    outline,
)
from callboard._serve.errors import json_response
from callboard._tasks.access import ROLES_WITH
from callboard.observability.record import TaskRecord, open_record

T = TypeVar("T")
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_STATIC = Path(__file__).with_name("static")
_FILES = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}
_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to turn any string into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> Response:
    return FileResponse(_STATIC / "index.html", headers=_HEADERS)


@router.get("/console/static/{name}")
async def static(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return FileResponse(_FILES[name], headers=_HEADERS, media_type=_TYPES[_FILES[name].suffix])


@router.get("/console/api/me")
async def me(caller: Caller) -> Response:
    team, access = caller.tasks.deployment, caller.tasks.access
    jaeger = team.definition.env.get("CALLBOARD_JAEGER_URL", "").rstrip("/")
    has_jaeger = jaeger.startswith(("http://", "https://")) and access.tenant is None
    return _json(
        {
            "team": team.name,
            "identity": access.identity,
            "roles": access.roles,
            "may": {right: access.may(right) for right in ROLES_WITH},
            "tenant": access.tenant,
            "flows": list(team.plans),
            "has_schedules": bool(team.definition.spec.schedules) and access.may("monitor"),
            "jaeger": jaeger if has_jaeger else None,  # It has every tenant's traces.
        }
    )


@router.get("/console/api/task")
async def task(
    caller: Caller, id: str, width: Annotated[int, Query(ge=1, le=MAX_ROWS)] = 40
) -> Response:
    tasks, own_name = caller.tasks, caller.tasks.access.own_name
    drawn = await _view(caller, id, lambda record: (outline(record, width, own_name), record))
    if drawn is None:
        return _json({"status": "queued", "now": tasks.now()})
    view, record = drawn
    return _json(view | {"now": tasks.now(), "problems": await holdups(tasks, record)})


@router.get("/console/api/node")
async def node(caller: Caller, task: str, node: str, whole: bool = False) -> Response:
    limit = None if whole else MAX_CHARACTERS
    with_prompts, own_name = caller.tasks.access.may("see_prompts"), caller.tasks.access.own_name
    view = await _view(caller, task, lambda each: detail(each, node, limit, with_prompts, own_name))
    if view is None:
        raise HTTPException(404)
    return _json(view)


@router.get("/console/api/health")
async def health(caller: Caller) -> Response:
    found = await health_of(caller.tasks)
    letters = [
        msgspec.structs.replace(letter, message=letter.message[:BRIEF_CHARACTERS])
        for letter in found.dead_letters
    ]
    return _json(msgspec.structs.replace(found, dead_letters=letters))


@router.get("/console/api/schedules")
async def schedules(caller: Caller) -> Response:
    return _json(await schedules_of(caller.tasks))


async def _view(caller: Bearer, task: str, draw: Callable[[TaskRecord], T]) -> T | None:
    """Return what `draw` makes of the task's record, or None until a router has opened it."""
    sealed = await caller.tasks.task(task).record()
    if not any(sealed.journals.values()):
        return None
    # Use a thread, since this event loop may be running the actors too.
    return await asyncio.to_thread(lambda: draw(open_record(sealed)))


def _json(value: object) -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return json_response(value, headers=headers)
