"""Builds the gateway's FastAPI app, with the probes that need no token."""

import asyncio
from collections.abc import Collection
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from callboard._operations.health import BUS_DOWN, bus_answers
from callboard._operations.metrics import CONTENT_TYPE, exposition
from callboard._operations.watched import WatchedTasks
from callboard._serve.a2a.routes import router as a2a
from callboard._serve.agui.routes import router as agui
from callboard._serve.bodies import SCHEMAS, described
from callboard._serve.console.conversation import router as conversation
from callboard._serve.console.inbox import router as inbox
from callboard._serve.console.routes import router as console
from callboard._serve.console.task_routes import router as task_page
from callboard._serve.console.usage import router as console_usage
from callboard._serve.errors import RefusalError, handle_errors, json_response
from callboard._serve.http import chat, tasks
from callboard._serve.limits import BodyLimit, QueueLimit, RateLimit
from callboard._serve.mcp.routes import router as mcp
from callboard._serve.origins import AllowOrigins
from callboard._serve.sse import FrameBuffer
from callboard._tasks.service import TaskService

probes = APIRouter()


class _Gateway(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(SCHEMAS)
        return document


def create_app(service: TaskService, origins: Collection[str] = ()) -> FastAPI:
    """Pages from `origins` may call it. Each is as `checked_origin` returns it."""
    service.access.require("monitor")  # The gateway reads the bus as itself, for every caller.
    limits = service.deployment.definition.spec.limits
    # FastAPI's pages of documentation load their scripts from a CDN.
    app = _Gateway(title="callboard", version=version("callboard"), docs_url=None, redoc_url=None)
    app.state.tasks = service
    app.state.origins = origins
    app.state.rate = RateLimit(limits.requests_per_minute)
    app.state.queue = QueueLimit(service.queue_depth, limits.queue_depth)
    app.state.watched = WatchedTasks(service.connection.signed)
    app.state.frames = FrameBuffer()
    # `closing` is set when the gateway starts to stop, and `closed` when its grace period ends.
    app.state.closing, app.state.closed = asyncio.Event(), asyncio.Event()
    handle_errors(app)
    app.add_middleware(tasks.EncodedIds)
    app.add_middleware(BodyLimit, limit=limits.body_bytes)
    if origins:  # Added last, so that a page can read the refusals of the others too.
        app.add_middleware(AllowOrigins, origins=origins)
    pages = (console, task_page, console_usage, inbox, conversation)
    for router in (tasks.router, chat.router, agui, a2a, mcp, probes, *pages):
        app.include_router(router)
    return app


@probes.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """The team's metrics, for Prometheus."""
    text = await exposition(request.app.state.tasks)
    return Response(text, media_type=CONTENT_TYPE)


@probes.get("/healthz", **described({200: ("It can serve", dict[str, str])}))
async def healthz(request: Request) -> Response:
    """Whether the bus answers, and any actors in this process still run."""
    if request.app.state.tasks.actors_failure.done():
        raise RefusalError(503, "actors_stopped", "The actors have stopped. The log says why.")
    if not await bus_answers(request.app.state.tasks):
        raise RefusalError(503, "bus_unreachable", BUS_DOWN)
    return json_response({"status": "ok"})
