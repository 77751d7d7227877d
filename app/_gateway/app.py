"""Puts the gateway together."""

import asyncio

from fastapi import FastAPI

from callboard._client import Client
from callboard._gateway.errors import handle_errors
from callboard._gateway.limits import BodyLimit, RateLimit
from callboard._team import Team


def create_app(team: Team, client: Client) -> FastAPI:
    limits = team._definition.spec.limits
    app = FastAPI(title=f"callboard: {team.name}", docs_url=None, redoc_url=None)
    app.state.team, app.state.client = team, client
    app.state.rate = RateLimit(limits.requests_per_minute)
    app.state.closing, app.state.closed = asyncio.Event(), asyncio.Event()
    handle_errors(app)
    app.add_middleware(BodyLimit, limit=limits.body_bytes)
    return app
