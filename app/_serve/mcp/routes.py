"""The route. The rest of this folder needs the `mcp` package, which is loaded by the first call."""

import asyncio
from functools import cache
from importlib import import_module
from typing import Any

from fastapi import APIRouter, Depends, Request, Response

from callboard._serve.auth import Caller
from callboard._serve.bodies import described
from callboard._serve.errors import RefusalError
from callboard._serve.origins import check_origin
from callboard.contracts.errors import missing_extra

router = APIRouter()


@router.post(
    "/mcp",
    response_class=Response,
    dependencies=[Depends(check_origin)],
    **described({200: ("MCP's reply, as JSON or as events", None)}, dict[str, Any]),
)
async def mcp(request: Request, caller: Caller) -> Response:
    """MCP's streamable HTTP. Each flow in `expose` is a tool."""
    if not caller.tasks.deployment.definition.spec.expose:
        message = "This team offers nothing over MCP. Name a flow under `expose` in the team file."
        raise RefusalError(404, "not_found", message)
    if not _load_sdk.cache_info().currsize:
        await asyncio.to_thread(_load_sdk)  # It is slow, and actors may share this loop.
    from callboard._serve.mcp.http import respond

    return await respond(request, caller)


@cache
def _load_sdk() -> None:
    try:
        import_module("mcp.server")
    except ImportError:
        raise missing_extra("mcp", "/mcp") from None
