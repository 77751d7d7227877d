"""`health`."""

import time

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Shared
from callboard._operations.health import ActorHealth, Health, health_of


def health(*, shared: Shared = DEFAULTS) -> int:
    """Show actors, queues, breakers, dead letters and overdue tasks.

    Exits 1 if work waits for a replica or an upgrade, a breaker is open or a task is overdue.
    """
    found = shared.call(health_of)
    if shared.json:
        terminal.out_json(found)
    else:
        _print_health(found)
    return OK if found.ok else FAILED


def _print_health(found: Health) -> None:
    width = max(len(actor.name) for actor in found.actors)
    terminal.out((f"{'ACTOR':<{width}}  REPLICAS  BUSY  QUEUED  DEAD LETTERS  LAST SEEN", "bold"))
    for actor in found.actors:
        counts = (
            f"{actor.replicas:>8}  {actor.busy:>4}  {actor.queued:>6}  {actor.dead_letters:>12}"
        )
        style = "" if actor.replicas else "red" if actor.queued else "dim"
        terminal.out((f"{actor.name:<{width}}  {counts}  {_last_seen(actor)}", style))
    terminal.out()
    for actor in found.actors:
        if actor.is_stuck:
            terminal.out((f"Work waits for {actor.name}, which is not running.", "red"))
    for upgrade in found.upgrades:
        terminal.out((upgrade.message, "red"))
    for name, state in sorted(found.breakers.items()):
        terminal.out(
            (
                f"Breaker {name} is {state.replace('_', '-')}.",
                "red" if state == "open" else "yellow",
            )
        )
    for task in found.overdue:
        terminal.out(
            (f"Task {words.name(task.id)} is overdue by {words.duration(task.seconds)}. ", "red"),
            task.reason,
        )
    for letter in found.dead_letters:
        age = words.duration(time.time() - letter.time)
        terminal.out(
            (f"Dead letter for {letter.actor}, {age} ago: ", "yellow"),
            words.brief(f"{letter.code}: {letter.reason}", 200),
        )
    if not (found.breakers or found.overdue or found.dead_letters):
        terminal.out("Every breaker is closed, no task is overdue, and there are no dead letters.")


def _last_seen(actor: ActorHealth) -> str:
    return (
        "-" if actor.last_seen is None else f"{words.duration(time.time() - actor.last_seen)} ago"
    )
