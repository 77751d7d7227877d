"""Lets pages from other origins call the API (CORS). They still need a token: no cookie counts."""

import re
from collections.abc import Collection

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from callboard.contracts.errors import CallboardError

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?")
_EXPOSED = ("Content-Disposition", "Location", "Retry-After", "X-Next-Before", "Mcp-Session-Id")
_API = ("/v1/", "/mcp", "/a2a", "/.well-known/agent-card.json")
_IMPLIED_PORTS = {"http": 80, "https": 443}


def checked_origin(url: str) -> str:
    """Return the origin as a browser writes it, since the two are compared as text."""
    match = _ORIGIN.fullmatch(url.lower())
    if not match or int(match[3] or 0) > 65535:
        raise CallboardError(
            "bad_request",
            f"--allow-origin {url[:200]!r} is not an origin. Give a scheme, a host in ASCII and "
            "any port, as in http://localhost:3000, with no path and no wildcard.",
        )
    scheme, host, port = match.groups()
    is_implied = port is None or int(port) == _IMPLIED_PORTS.get(scheme)
    return f"{scheme}://{host}" if is_implied else f"{scheme}://{host}:{int(port)}"


async def check_origin(request: Request) -> None:
    """Refuse a page whose origin is neither allowed nor the gateway's own on loopback.

    A page whose name has been pointed at this machine has an `Origin` that matches `Host`, so that
    alone proves nothing. `Host` itself is not checked, since a proxy may pass on any name.
    """
    host = request.headers.get("host", "")
    own = [f"http://{host}"] if _LOOPBACK.fullmatch(host) else []
    for origin in request.headers.getlist("origin"):
        if origin not in (*request.app.state.origins, *own):
            cure = "Start the gateway with --allow-origin for it."
            raise CallboardError("forbidden", f"Pages from {origin[:200]!r} may not call. {cure}")


class AllowOrigins:
    """Covers the API alone, so that a page cannot read the probes, which need no token."""

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._app = app
        self._shared = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=_EXPOSED,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_api = scope["type"] == "http" and scope["path"].startswith(_API)
        await (self._shared if is_api else self._app)(scope, receive, send)
