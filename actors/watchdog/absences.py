"""Finds the agents that tasks have given work to, and that are not running."""

import heapq
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from callboard.actors.runtime.presence import live_replicas
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.watchdog import problems
from callboard.actors.watchdog.problems import Problem
from callboard.bus.base import BusError
from callboard.bus.concurrency import all_of
from callboard.contracts.entries import Event
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import task as e
from callboard.contracts.messages import ROUTER, TASK
from callboard.contracts.routing import AGENT, LANES, journal_subject
from callboard.contracts.signals import Signal

OLDEST_EXAMINED = 200
"""How many running tasks are searched for a removed agent. Those that know it are the oldest."""


def assigned_agents(events: Iterable[Event]) -> set[str]:
    """Return the agents whose results a task waits for, given its router's events."""
    agents: dict[str, str] = {}
    for event in events:
        if isinstance(event, e.Dispatched):
            agents[event.assignment] = event.agent
        elif isinstance(event, e.AssignmentClosed | e.Recalled):
            agents.pop(event.assignment, None)
    return set(agents.values())


async def router_events(signed: SignedBus, task: str) -> list[Event]:
    events: list[Event] = []
    for _, sealed in await signed.bus.read(journal_subject(ROUTER, task, TASK)):
        events += (await signed.open_entry(sealed, ROUTER)).events
    return events


def last_seen(signals: Iterable[Signal], actor: str) -> float | None:
    return max((signal.time for signal in signals if signal.sender == actor), default=None)


async def absent_from_task(
    signed: SignedBus, team: Collection[str], task: str, events: Iterable[Event]
) -> list[Problem]:
    """Return a problem for each agent that the task waits for in vain. `team` is today's agents."""
    found = []
    for agent in sorted(assigned_agents(events)):
        beats = await signed.current_signals(f"beat.{agent}")
        if not live_replicas(beats, agent, signed.bus.now()):
            seen = last_seen(beats, agent)
            found.append(
                problems.no_replica(agent, seen)
                if agent in team
                else problems.agent_removed(agent, seen, [task])
            )
    return found


async def removed_agents(
    signed: SignedBus,
    team: Collection[str],
    signals: Sequence[Signal],
    running: Sequence[tuple[float, str]],
) -> list[Problem]:
    """Return a problem for each agent that has left the team with work still assigned to it.

    `running` has each running task's opening time and id. The roster remembers former agents.
    Their inboxes are never emptied, so only a task's journal shows whether the work still matters.
    """
    roster, now = signed.keys.roster, signed.bus.now()
    former = [
        name
        for name in (roster.identities if running else ())
        if AGENT in roster.roles(name) and name not in team
        if not live_replicas(signals, name, now)
    ]
    has_work = await all_of(*(_may_have_work(signed, name) for name in former))
    waiting: dict[str, list[str]] = {n: [] for n, has in zip(former, has_work, strict=True) if has}
    for _, task in heapq.nsmallest(OLDEST_EXAMINED, running) if waiting else ():
        for agent in await _awaited(signed, task, set(waiting)):
            waiting[agent].append(task)
    return [
        problems.agent_removed(agent, last_seen(signals, agent), tasks)
        for agent, tasks in waiting.items()
        if tasks
    ]


async def _may_have_work(signed: SignedBus, agent: str) -> bool:
    if not signed.bus.has_exported_permissions:
        with suppress(BusError):  # Permissions of the user's own may leave its inbox out too.
            return any([any(await signed.bus.depth(agent, lane)) for lane in LANES])
    return True


async def _awaited(signed: SignedBus, task: str, agents: set[str]) -> set[str]:
    try:
        opened = await signed.first_event(task, TASK, e.TaskOpened)
        if not (opened and opened.plan and agents & opened.plan.agents.keys()):
            return set()
        return agents & assigned_agents(await router_events(signed, task))
    except BusError:
        raise
    except CallboardError:
        return set()  # A damaged or later journal must not hide what else is wrong.
