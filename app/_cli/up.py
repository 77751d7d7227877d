"""`up`."""

import logging
import os
import sys
from contextlib import AsyncExitStack

from callboard._cli import terminal
from callboard._cli.local_nats import server_needed
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.service import StopSignals, start_logs
from callboard._cli.supervisor import SUPERVISED, Child, Supervisor
from callboard._hosting.deployment import Deployment, run_loop
from callboard.actors.models.address import address_of, bad_url, missing_key

log = logging.getLogger("callboard.up")


def up(*, shared: Shared = DEFAULTS) -> int:
    """Run every actor in a process of its own, and restart any that dies.

    If the bus is a NATS URL on this machine and nothing listens there, nats-server is started too,
    from PATH. Ctrl-C gives the work in hand 25 s to finish, and a second one stops at once.
    """
    start_logs(shared)
    team = shared.load()
    _check_keys(team)
    return run_loop(_supervise(team, shared))


def _check_keys(team: Deployment) -> None:
    keys, definition = team.keys(), team.definition
    for name in team.actors:
        keys.signer(name)
    for model in filter(None, map(definition.model_of, definition.spec.agents)):
        spec, env = definition.spec.models[model], definition.env
        if not spec.local and (
            mistake := missing_key(model, spec, env) or bad_url(model, address_of(spec, env))
        ):
            raise definition.blame(mistake, "models", model)


async def _supervise(team: Deployment, shared: Shared) -> int:
    supervisor, address = Supervisor(), team.address
    signals = StopSignals(hurry=supervisor.hurry)

    # The stack unwinds backwards, so the actors drain while their bus is still there.
    async with AsyncExitStack() as stack:

        async def started(*children: Child) -> bool:
            await stack.enter_async_context(supervisor.running(children))
            return await signals.outlasted_by(_all_ready(children), supervisor.failure)

        server = await stack.enter_async_context(server_needed(address, team.definition.home))
        if server is None or await started(server):
            async with team.connect():
                pass  # A bus that is unreachable or too old is reported here, and only once.
            if await started(*(_child(name, address, shared) for name in team.actors)):
                _announce(team, shared)
                await signals.wait(supervisor.failure)
        log.info("Stopping. Work in hand may finish; Ctrl-C again stops at once")
    log.info("Every process has stopped")
    return signals.exit_code


async def _all_ready(children: tuple[Child, ...]) -> None:
    for child in children:
        await child.ready.wait()


def _child(name: str, address: str, shared: Shared) -> Child:
    # -P, or a file in the team's folder could stand in for a module, as it cannot for `callboard`.
    command = [sys.executable, "-P", "-m", "callboard._cli", "actor", name, f"--team={shared.team}"]
    # The address may hold a password, which any user could read in a command line.
    env = {**os.environ, "CALLBOARD_BUS": address, SUPERVISED: "1"}
    return Child(name, [*command, *(["--json"] if shared.json else [])], env)


def _announce(team: Deployment, shared: Shared) -> None:
    log.info("All actors are ready", extra={"facts": {"team": team.name}})
    if shared.json:
        terminal.out_json({"team": team.name, "status": "ready", "actors": team.actors})
        return
    terminal.out(f"Team {team.name} is up: {', '.join(team.actors)}. Ctrl-C stops it.")
    submit = shared.command("submit", "Your text", "--wait")
    terminal.out("In another terminal: ", (submit, "cyan"))
