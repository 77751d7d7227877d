"""What can be wrong with a team, each with its cause and cure. Nothing here does I/O."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal

from callboard.contracts.base import Frozen
from callboard.contracts.messages import QUOTA, Outage
from callboard.contracts.quotas import Account
from callboard.contracts.schedules import in_utc
from callboard.contracts.signals import Breakers, BreakerState, Heartbeat, tenant_breaker

Kind = Literal[
    "bus_down",
    "inbox_unreadable",
    "store_full",
    "damaged",
    "no_replica",
    "agent_removed",
    "upgrade",
    "key_refused",
    "breaker",
    "tenant_breaker",
    "outage",
    "quota_spent",
    "overdue",
    "schedule",
]
NAMES_SHOWN = 3
TENANT_BREAKER_SECONDS = 300.0
"""How long a tenant's half-open breaker is a problem. The tenant may never make another call."""


class Problem(Frozen, frozen=True, omit_defaults=False):
    kind: Kind
    subject: str
    """An actor, breaker, service or schedule. It is empty if the problem is the whole team's.

    Metrics show it with no token, so it never names a tenant or a task.
    """
    cause: str
    cure: str
    since: float | None = None
    until: float | None = None
    """When the first of the work that waits will fail."""


def bus_down(seconds: float) -> Problem:
    return Problem(
        "bus_down",
        "",
        f"NATS has not answered for {seconds:g} s, so no task can start or move.",
        "Start it, or most of its cluster, and check the network. What is stored then carries on.",
    )


def no_replica(actor: str, last_seen: float | None, messages: int = 0) -> Problem:
    waiting = f" It has {_count(messages, 'message')} to handle." if messages else ""
    cause = f"Work waits for {actor}, which is not running.{waiting}"
    cure = f"Start it with `callboard actor {actor}`, or all actors with `callboard up`."
    return Problem("no_replica", actor, cause, cure, last_seen)


def agent_removed(agent: str, last_seen: float | None, tasks: Sequence[str]) -> Problem:
    return Problem(
        "agent_removed",
        agent,
        f"{agent} is not running and is no longer in the team file, but has work from "
        f"{_some(tasks)}. A task keeps the flow that it opened with, even if an agent is renamed.",
        f"Run `callboard actor {agent}` with the earlier team file until that work ends, "
        "or cancel it and submit it again.",
        last_seen,
    )


def quota_spent(account: Account, since: float) -> Problem:
    cause = f"Too little is left of {account.title}, so model calls fail as `quota_exhausted`."
    cure = (
        f"Raise `quotas.team` and restart the router, or wait until {account.renewal}. "
        "Then run `callboard retry --failed --code quota_exhausted`."
    )
    return Problem("quota_spent", "", cause, cure, since)


def upgrade(actor: str, reads: int, needs: int) -> Problem:
    return Problem(
        "upgrade",
        actor,
        f"Work for {actor} has format version {needs}, and {actor} reads up to {reads}.",
        f"Upgrade callboard where {actor} runs. Nothing is lost: the work waits until then.",
    )


def refused_keys(replicas: Iterable[tuple[str, Heartbeat]]) -> Iterator[Problem]:
    """Yield a problem for each model that has refused the key of one of these actors' replicas."""
    refused: dict[str, dict[str, str]] = {}
    for actor, beat in replicas:
        for service, error in beat.denied.items():
            refused.setdefault(service, {})[actor] = error
    for service, errors in sorted(refused.items()):
        actors = ", ".join(sorted(errors))
        yield Problem(
            "key_refused",
            service,
            f"{service} refuses the key of {actors}. {errors[min(errors)]}",
            f"Correct the key and restart {actors}, or mend it at the provider. "
            "This clears with the next call that is answered.",
        )


def stalls(replicas: Sequence[tuple[str, Heartbeat]]) -> Iterator[Problem]:
    """Yield what stops these running replicas from writing to the store, or reading from it."""
    if error := next((beat.full for _, beat in replicas if beat.full), None):
        cure = "Free some with `callboard purge`, or give it more. Work then carries on by itself."
        yield Problem("store_full", "", f"Actors are waiting for room in the store. {error}", cure)
    for actor in dict.fromkeys(actor for actor, beat in replicas if beat.damaged):
        keys = sorted({key for name, beat in replicas if name == actor for key in beat.damaged})
        yield Problem(
            "damaged",
            actor,
            f"{actor} cannot use its journal of {_some(keys)}, so that work does not move.",
            "`callboard verify` names the damaged entry. Restore the store from a backup.",
        )


def shared_states(view: Breakers) -> dict[str, BreakerState]:
    """Leave out tenants' own breakers, whose names have the tenants' in them."""
    return {name: state for name, state in view.states.items() if "@" not in name}


def tripped_breakers(view: Breakers, now: float) -> Iterator[Problem]:
    for name, state in sorted((shared := shared_states(view)).items()):
        if state == "open":
            cause = "open: calls fail, wait or take a fallback"
            trial = "After its cooldown, the"
        else:
            cause, trial = "half-open: no call has succeeded since it opened", "The"
        yield Problem(
            "breaker",
            name,
            f"Breaker {name} is {cause}. {view.reasons.get(name, '')}".strip(),
            f"Mend {name}. {trial} next call is a trial, and closes the breaker if it succeeds. "
            "If no work waits, submit a task that uses it.",
        )
    tenants: dict[str, list[str]] = {}
    for name in sorted(view.states):
        service, _, tenant = name.partition("@")
        is_recent = now < view.retry_at.get(name, now) + TENANT_BREAKER_SECONDS
        if service not in shared and is_recent:
            tenants.setdefault(service, []).append(tenant)
    for service, keys in tenants.items():
        reason = view.reasons.get(tenant_breaker(service, keys[0]), "")
        yield Problem(
            "tenant_breaker",
            service,
            f"{service} keeps failing for {_some(keys, 'tenant')}, whose calls fail, wait or "
            f"take a fallback. {reason}".strip(),
            "Look at their tasks' errors with `callboard tasks --tenant`, and mend the inputs or "
            f"{service}. A tenant's next call that succeeds closes its breaker.",
        )


def outage(waits: Sequence[tuple[str, Outage]]) -> Problem:
    """Sum up the waits for one service, each given with its task."""
    latest = max((wait for _, wait in waits), key=lambda wait: wait.since)
    tasks = list(dict.fromkeys(task for task, _ in waits))
    setting = "To wait longer, raise `breaker.max_wait`."
    if latest.service.startswith(f"{QUOTA}:"):
        setting = "To run more at once, raise the quota, or lower `max_output_tokens`."
    return Problem(
        "outage",
        latest.service,
        f"{latest.service} is awaited by {_some(tasks)}. {latest.reason}",
        f"Work carries on by itself once that is back. {setting}",
        min(wait.since for _, wait in waits),
        min(wait.until for _, wait in waits),
    )


def overdue(tasks: Sequence[str], absent: Collection[str]) -> Problem:
    cure = "Look in the logs of the router and the watchdog."
    if absent:
        cure = f"Start what is not running: `callboard actor {' '.join(sorted(absent))}`."
    return Problem("overdue", "", f"Nothing is moving {_some(tasks)}.", cure)


def schedule_overdue(name: str, due: float, *, has_router: bool) -> Problem:
    cure = "Start a router, with `callboard actor router` or `callboard up`."
    if has_router:
        cure = (
            "Look in the router's log, and check that it runs as a service, with this team file. "
            "`run` and `resume` keep no schedule."
        )
    cause = f"The schedule {name} was due at {in_utc(due)}, and no router has started that run."
    return Problem("schedule", name, cause, cure, due)


def schedule_unreadable(name: str, reason: str) -> Problem:
    cause = f"The journal of the schedule {name} cannot be read. {reason}"
    cure = "If it is damaged, restore the store from a backup, or rename the schedule."
    return Problem("schedule", name, cause, cure)


def _some(names: Sequence[str], noun: str = "task") -> str:
    named = ", ".join(repr(name[:100]) for name in names[:NAMES_SHOWN])
    if len(names) == 1:
        return f"{noun} {named}"
    return f"{_count(len(names), noun)} ({named}{', …' * (len(names) > NAMES_SHOWN)})"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
