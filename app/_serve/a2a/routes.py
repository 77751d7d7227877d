"""The routes. The rest of this folder needs `a2a-sdk`, which is loaded by the first call."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import cache
from importlib import import_module
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from callboard._serve.auth import Caller
from callboard._serve.bodies import described
from callboard._serve.errors import RefusalError
from callboard._serve.exposed import exposed_flows
from callboard.contracts.errors import missing_extra

_NOTHING_EXPOSED = "This team offers nothing over A2A. List its flows under `expose`."
_ANSWER = {200: ("As A2A 1.0 has it: JSON, or server-sent events", dict[str, Any])}


class _Route(APIRoute):
    """Loads the protocol, and gives every refusal its form, that of a token included."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            state = request.app.state
            if not state.tasks.deployment.definition.spec.expose:
                raise RefusalError(404, "not_found", _NOTHING_EXPOSED)
            if not hasattr(state, "skills"):
                # It is slow, and actors may share this loop.
                await asyncio.to_thread(_load_protocol)
                state.skills = exposed_flows(state.tasks.deployment)
            from callboard._serve.a2a.bindings import REFUSALS, binding_of

            request.state.binding = binding = binding_of(request)
            try:
                return await handle(request)
            except REFUSALS as error:
                return binding.refuse(error)

        return guarded


router = APIRouter(route_class=_Route)


@router.get("/.well-known/agent-card.json", **described({200: ("The card", dict[str, Any])}))
async def agent_card(request: Request) -> Response:
    """Describe the exposed flows to other agents."""
    from callboard._serve.a2a.card import card_response

    return card_response(request)


@router.post("/a2a", **described(_ANSWER, dict[str, Any]))
async def json_rpc(request: Request, caller: Caller) -> Response:
    """Call a method of A2A over JSON-RPC."""
    from callboard._serve.a2a.operations import perform

    return await perform(request, caller)


@router.get("/a2a/{operation:path}", **described(_ANSWER))
@router.post("/a2a/{operation:path}", **described(_ANSWER, dict[str, Any], required=False))
@router.delete("/a2a/{operation:path}", include_in_schema=False)
async def rest(request: Request, caller: Caller, operation: str) -> Response:
    """Call an operation of A2A over HTTP+JSON, such as `message:send` or `tasks/ID`."""
    return await json_rpc(request, caller)


@cache
def _load_protocol() -> None:
    try:
        import_module("a2a.types")
    except ImportError:
        raise missing_extra("a2a", "Serving A2A") from None
    import_module("callboard._serve.a2a.operations")
