"""For commands that rely on actors in other processes, which may not be running."""

import asyncio
from contextlib import suppress

from callboard._cli import terminal
from callboard._cli.options import Shared
from callboard._desk import Desk
from callboard._task import Task
from callboard._team import Team
from callboard.actors.runtime.presence import ALIVE_SECONDS
from callboard.bus.address import is_nats
from callboard.contracts.messages import ROUTER
from callboard.contracts.signals import Heartbeat
from callboard.contracts.status import ENDED
from callboard.contracts.values import key_of

TAKE_UP_SECONDS = 1.0


async def advise_if_unattended(team: Team, task: Task, shared: Shared) -> None:
    """Says how to get the task going, unless a router has it in hand."""
    desk = task._desk
    if (await task.status()).status in (*ENDED, "waiting"):
        return
    # A heartbeat alone is not enough: it outlives a crash, and `run` keeps to its own task.
    beats = await _router_beats(desk)
    if beats and await _is_taken_up(desk, task.id):
        return
    if is_nats(team._address(shared.bus)):
        terminal.say(*_advice_on_nats(shared, beats=beats))
    else:
        resume = shared.command("resume", task.id)
        terminal.say("No actors are running it. To carry on: ", (resume, "cyan"))


def _advice_on_nats(shared: Shared, *, beats: bool) -> tuple[terminal.Part, ...]:
    """While NATS elects a leader, running actors can neither take work nor be heard."""
    if beats:
        cause = "It is stored, and not taken up yet: the router may be busy, or NATS electing a "
        return f"{cause}leader. To look: ", (shared.command("health"), "cyan")
    cause = "No actors have been heard from lately. It is stored. If they are not running: "
    return cause, (shared.command("up"), "cyan")


async def _router_beats(desk: Desk) -> bool:
    heard: list[bytes] = []
    async with desk.bus.listen(f"beat.{ROUTER}", heard.append):
        signals = [desk.post.open_signal(sealed) for sealed in heard]
    return any(
        isinstance(signal.notice, Heartbeat) and not signal.notice.leaving
        for signal in signals
        if signal and signal.time > desk.bus.now() - ALIVE_SECONDS
    )


async def _is_taken_up(desk: Desk, id: str) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(TAKE_UP_SECONDS), desk.following(f"status.{key_of(id)}") as news:
            while await desk.pending(id, await desk.post.status(id)):
                await news.wait()
                news.clear()
            return True
    return False
