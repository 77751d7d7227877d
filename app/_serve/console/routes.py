"""The console's page, and the data that it needs beyond `/v1`. The page itself holds no data."""

from pathlib import Path

import msgspec
from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from callboard._operations.health import health_of
from callboard._operations.schedules import schedules_of
from callboard._serve.auth import Caller
from callboard._serve.console.details import BRIEF_CHARACTERS
from callboard._serve.console.responses import data_response
from callboard._tasks.access import ROLES_WITH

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
    return data_response(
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


@router.get("/console/api/health")
async def health(caller: Caller) -> Response:
    found = await health_of(caller.tasks)
    letters = [
        msgspec.structs.replace(letter, message=letter.message[:BRIEF_CHARACTERS])
        for letter in found.dead_letters
    ]
    return data_response(msgspec.structs.replace(found, dead_letters=letters))


@router.get("/console/api/schedules")
async def schedules(caller: Caller) -> Response:
    return data_response(await schedules_of(caller.tasks))
