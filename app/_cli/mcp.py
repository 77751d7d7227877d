"""`mcp`, which serves the team to the MCP client that started this process."""

import asyncio
import os
import sys
from importlib.util import find_spec
from typing import TextIO

from callboard._cli import terminal
from callboard._cli.options import DEFAULTS, Flag, Shared
from callboard._cli.services import Service, start_logs
from callboard._hosting.deployment import Deployment, run_loop
from callboard._tasks.service import TaskService
from callboard.bus.address import is_nats
from callboard.bus.concurrency import background
from callboard.contracts.errors import CallboardError, missing_extra

LAST_REPLIES_SECONDS = 10


def mcp(*, no_actors: Flag = False, shared: Shared = DEFAULTS) -> int:
    """Serve the flows in `expose` as MCP tools, over stdin and stdout.

    Unless the bus is NATS, run the actors too. It acts as CALLBOARD_IDENTITY, or else as operator,
    and stops when stdin is closed. Unfinished tasks go on at the next start.

    Parameters
    ----------
    no_actors
        Leave the work to actors that run elsewhere.
    """
    if not find_spec("mcp"):
        raise missing_extra("mcp", "`callboard mcp`")
    incoming = _reserved_stdin()
    with terminal.released_stdout():
        outgoing = sys.stdout
    start_logs(shared)
    if not (team := shared.load()).definition.spec.expose:
        message = "This team offers nothing over MCP. Name a flow under `expose` in the team file."
        raise CallboardError("usage", message)
    service = Service("mcp", "The MCP server had to stop. No task is lost.")
    has_actors = not (no_actors or is_nats(team.address))
    return run_loop(service.run(_serve(service, team, has_actors, incoming, outgoing)))


def _reserved_stdin() -> TextIO:
    """Take stdin for the protocol, so that users' code and its children find theirs empty."""
    incoming = os.fdopen(os.dup(0), encoding="utf-8", errors="replace")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return incoming


async def _serve(
    service: Service, team: Deployment, has_actors: bool, incoming: TextIO, outgoing: TextIO
) -> None:
    from callboard._serve.mcp.stdio import serve_pipes

    closing = asyncio.Event()
    async with (
        TaskService.over(team, team.start() if has_actors else None) as tasks,
        background(serve_pipes(tasks, incoming, outgoing, closing)) as serving,
    ):
        service.ready = True
        service.log.info("Serving over stdio", extra={"facts": {"as": tasks.access.identity}})
        try:
            await service.signals.wait_for(closing.wait(), tasks.actors_failure)
        finally:
            closing.set()
        await asyncio.wait(serving, timeout=LAST_REPLIES_SECONDS)
