"""The console's page, and the data that it needs beyond `/v1`. The page itself holds no data."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse

from callboard._console.outline import BRIEF_CHARACTERS, MAX_CHARACTERS, MAX_ROWS, detail, outline
from callboard._console.spend import periods_until, tally
from callboard._gateway.auth import Bearer, Caller
from callboard._gateway.errors import json_response
from callboard._health import health_of
from callboard._listing import examine
from callboard.actors.runtime.records import read_record
from callboard.contracts.status import labels_of
from callboard.observability.record import TaskRecord, open_record

SPEND_TASKS_EXAMINED = 10_000
_PERIODS = {"hour": (60, 60), "day": (1800, 48), "month": (86_400, 30)}
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_STATIC = Path(__file__).with_name("static")
_FILES = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}
_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to turn any string into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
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
async def me(caller: Caller, request: Request) -> Response:
    team = request.app.state.team
    jaeger = team._definition.env.get("CALLBOARD_JAEGER_URL", "").rstrip("/")
    return _json(
        {
            "team": team.name,
            "identity": caller.identity,
            "roles": caller.roles,
            "flows": list(caller.client._flows),
            "jaeger": jaeger if jaeger.startswith(("http://", "https://")) else None,
        }
    )


@router.get("/console/api/task")
async def task(
    caller: Caller, id: str, width: Annotated[int, Query(ge=1, le=MAX_ROWS)] = 40
) -> Response:
    view = await _view(caller, id, lambda record: outline(record, width))
    return _json((view or {"status": "queued"}) | {"now": caller.client._desk.bus.now()})


@router.get("/console/api/node")
async def node(caller: Caller, task: str, node: str, whole: bool = False) -> Response:
    limit = None if whole else MAX_CHARACTERS
    # The team's prompts are not for those who may only submit.
    view = await _view(caller, task, lambda record: detail(record, node, limit, caller.sees_all))
    if view is None:
        raise HTTPException(404)
    return _json(view)


@router.get("/console/api/health")
async def health(caller: Caller, request: Request) -> Response:
    caller.require("read")
    team = request.app.state.team
    found = await health_of(caller.client, team._definition, team._actors)
    letters = [
        msgspec.structs.replace(letter, message=letter.message[:BRIEF_CHARACTERS])
        for letter in found.dead_letters
    ]
    return _json(msgspec.structs.replace(found, dead_letters=letters))


@router.get("/console/api/spend")
async def spend(caller: Caller, range: Literal["hour", "day", "month"] = "day") -> Response:
    caller.require("read")
    seconds, count = _PERIODS[range]
    periods, examined = periods_until(caller.client._desk.bus.now(), seconds, count), 0
    async for _, status in examine(caller.client._desk.post, labels_of(), SPEND_TASKS_EXAMINED):
        if status and status.updated_at < periods[0].start:
            break
        if status:
            tally(periods, seconds, status)
        examined += 1
    return _json({"periods": periods, "partial": examined == SPEND_TASKS_EXAMINED})


async def _view(
    caller: Bearer, task: str, draw: Callable[[TaskRecord], dict[str, object] | None]
) -> dict[str, object] | None:
    """None until a router has opened the task."""
    await caller.visible_status(task)
    sealed = await read_record(caller.client._desk.post, task)
    if not any(sealed.journals.values()):
        return None
    # Off the loop, which may be running the actors too.
    return await asyncio.to_thread(lambda: draw(open_record(sealed)))


def _json(value: object) -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return json_response(value, headers=headers)
