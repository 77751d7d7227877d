"""The route. The rest of this folder needs `ag-ui-protocol`, which is loaded by the first call."""

import asyncio
from functools import cache
from importlib import import_module
from typing import Any

from fastapi import APIRouter, Request, Response

from callboard._serve.auth import Caller
from callboard._serve.bodies import body_of, described
from callboard._serve.errors import RefusalError
from callboard.contracts.errors import CallboardError, missing_extra

router = APIRouter(prefix="/v1")


@router.post(
    "/ag-ui/{flow}",
    response_class=Response,
    **described({200: ("AG-UI's events, until the task ends or waits", None)}, dict[str, Any]),
)
async def run(request: Request, caller: Caller, flow: str) -> Response:
    """Run a flow on a thread's last message, or resume it. The body is AG-UI's `RunAgentInput`."""
    try:
        caller.tasks.deployment.plan_of(flow)
    except CallboardError as error:
        raise RefusalError(404, error.code, error.message) from None
    body = await body_of(request, dict[str, Any])
    if not _load_protocol.cache_info().currsize:
        await asyncio.to_thread(_load_protocol)  # It is slow, and actors may share this loop.
    from callboard._serve.agui.run import start

    return await start(request, caller, flow, body)


@cache
def _load_protocol() -> None:
    try:
        import_module("ag_ui.core")
    except ImportError:
        raise missing_extra("serve", "AG-UI") from None
