"""For commands that rely on actors in other processes, which may not be running."""

import asyncio
from contextlib import suppress

from callboard._cli import terminal
from callboard._cli.options import Shared
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService
from callboard.actors.runtime.presence import live_replicas
from callboard.bus.address import is_nats
from callboard.contracts.messages import ROUTER
from callboard.contracts.status import Result

TAKE_UP_SECONDS = 1.0


async def result_from_elsewhere(
    tasks: TaskService, task: TaskHandle, shared: Shared, *, wait: bool
) -> Result:
    """Return the task's result. If no router has it in hand, first say how to get it going."""
    if (await task.status()).status == "running":
        await _advise_if_unattended(tasks, task, shared)
    return await (task.result() if wait else task.status())


async def _advise_if_unattended(tasks: TaskService, task: TaskHandle, shared: Shared) -> None:
    signals = await tasks.connection.signed.current_signals(f"beat.{ROUTER}")
    # A heartbeat alone is not enough: it outlives a crash, and `run` keeps to its own task.
    if routers := live_replicas(signals, ROUTER, tasks.connection.bus.now()):
        with suppress(TimeoutError):
            return await asyncio.wait_for(task.taken_up(), TAKE_UP_SECONDS)
    if not is_nats(tasks.deployment.address):
        cause, command = "No actors are running it. To carry on: ", ["resume", task.id]
    elif routers:
        # While NATS elects a leader, running actors can neither take work nor be heard.
        cause = "It is stored, and not taken up yet: the router may be busy, or NATS electing a "
        cause, command = f"{cause}leader. To look: ", ["health"]
    else:
        cause = "No actors have been heard from lately. It is stored. If they are not running: "
        command = ["up"]
    return terminal.say(cause, (shared.command(*command), "cyan"))
