"""`health`."""

import time

from callboard import _words as words
from callboard._cli import results, terminal
from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Shared
from callboard._operations.health import health_of
from callboard.actors.watchdog.survey import ActorHealth, Health, QuotaUse

OVERDUE_SHOWN = 20


def health(*, shared: Shared = DEFAULTS) -> int:
    """Show actors, queues and dead letters, and name each problem with its cure.

    Exits 1 if there is a problem, such as work with no replica, a refused key or an outage.
    """
    found = shared.call(health_of)
    if shared.json:
        terminal.out_json(found)
    else:
        _print_health(found)
    return OK if found.ok else FAILED


def _print_health(found: Health) -> None:
    if found.actors:
        _print_actors(found.actors)
    if found.quota:
        _print_quota(found.quota)
    for problem in found.problems:
        results.problem(problem, terminal.out)
    for task in found.overdue[:OVERDUE_SHOWN]:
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
    if found.ok and not found.dead_letters:
        terminal.out("Every breaker is closed, no task is overdue, and there are no dead letters.")


def _print_quota(quota: QuotaUse) -> None:
    spent, limit = quota.spent, quota.limit
    parts = [f"{spent['tokens']:,} of {limit['tokens']:,} tokens"] if limit["tokens"] else []
    parts += [f"${spent['usd']:g} of ${limit['usd']:g}"] if limit["usd"] else []
    left = words.duration(quota.renews - time.time())
    terminal.out(
        f"The team has spent {' and '.join(parts)} this {quota.per}, which ends in {left}."
    )


def _print_actors(actors: list[ActorHealth]) -> None:
    width = max(len(actor.name) for actor in actors)
    terminal.out((f"{'ACTOR':<{width}}  REPLICAS  BUSY  QUEUED  DEAD LETTERS  LAST SEEN", "bold"))
    for actor in actors:
        counts = (
            f"{actor.replicas:>8}  {actor.busy:>4}  {actor.queued:>6}  {actor.dead_letters:>12}"
        )
        style = "" if actor.replicas else "red" if actor.is_stuck else "dim"
        terminal.out((f"{actor.name:<{width}}  {counts}  {_last_seen(actor)}", style))
    terminal.out()


def _last_seen(actor: ActorHealth) -> str:
    return (
        "-" if actor.last_seen is None else f"{words.duration(time.time() - actor.last_seen)} ago"
    )
