"""How a team is doing, read from the bus alone. `health`, the console and metrics all show this."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

import msgspec

from callboard.actors.definition import Definition
from callboard.actors.index.reader import Index
from callboard.actors.runtime.presence import live_replicas
from callboard.actors.runtime.signed_bus import BadMessageError, SignedBus
from callboard.actors.runtime.timetables import first_unhandled, stored_timetable
from callboard.actors.watchdog import problems
from callboard.actors.watchdog.absences import last_seen, removed_agents
from callboard.actors.watchdog.monitor import HeartbeatMonitor
from callboard.actors.watchdog.problems import Problem
from callboard.bus.base import Bus, BusError
from callboard.bus.concurrency import all_of
from callboard.contracts.base import Frozen
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, SYSTEM_ACTORS, WATCHDOG, Outage
from callboard.contracts.quotas import Period
from callboard.contracts.routing import LANES, dead_letters_subject
from callboard.contracts.schedules import Timing
from callboard.contracts.signals import Breakers, BreakerState, DeadLetter, Heartbeat, Signal
from callboard.contracts.status import Status
from callboard.contracts.versions import VERSION, TooNewError

LATEST_DEAD_LETTERS = 20
OVERDUE_LISTED = 1000
LATE_SECONDS = 5.0
OLDEST_EXAMINED = 20
"""How many messages of a lane are read. A postponed one keeps its place, so is soon oldest."""


class Upgrade(Frozen, frozen=True, omit_defaults=False):
    actor: str
    reads: int
    """The highest format version that a running replica reads; with none, this process."""
    needs: int
    message: str


class ActorHealth(Frozen, frozen=True, omit_defaults=False):
    name: str
    replicas: int
    busy: int
    queued: int
    """Messages that no replica has taken yet."""
    held: int
    """Messages that were taken and are not finished, even by a replica that has since died."""
    dead_letters: int
    last_seen: float | None

    @property
    def is_stuck(self) -> bool:
        """Whether work waits for it with no replica running. The watchdog's inbox can wait."""
        return bool(self.queued + self.held) and not self.replicas and self.name != WATCHDOG


class OverdueTask(Frozen, frozen=True, omit_defaults=False):
    id: str
    seconds: float
    reason: str


class QuotaUse(Frozen, frozen=True, omit_defaults=False):
    """The team's quota in the current period. A part with no limit is None."""

    per: Period
    renews: float
    limit: dict[str, float | None]
    spent: dict[str, float | None]
    """Tasks under way add theirs when they return a slice."""


class Health(Frozen, frozen=True, omit_defaults=False):
    ok: bool
    """Whether there is no problem."""
    problems: list[Problem]
    actors: list[ActorHealth] = []
    breakers: dict[str, BreakerState] = {}
    """The breakers that are not closed, besides tenants' own."""
    dead_letters: list[DeadLetter] = []
    overdue: list[OverdueTask] = []
    upgrades: list[Upgrade] = []
    quota: QuotaUse | None = None


class Survey(Frozen, frozen=True):
    health: Health
    signals: list[Signal]


@dataclass
class _Active:
    """What matters in the statuses of running and due tasks, which are too many to keep."""

    running: list[tuple[float, str]] = field(default_factory=list)
    overdue: list[OverdueTask] = field(default_factory=list)
    waits: dict[str, list[tuple[str, Outage]]] = field(default_factory=lambda: defaultdict(list))


async def survey(
    signed: SignedBus, definition: Definition, most_tasks: int | None, *, as_reader: bool = False
) -> Survey:
    """`as_reader` says that the caller has the `read` role, and is not the watchdog."""
    bus, spec, actors = signed.bus, definition.spec, [*SYSTEM_ACTORS, *definition.spec.agents]
    signals, now = await signed.current_signals("beat", "breakers"), bus.now()
    live = {actor: live_replicas(signals, actor, now) for actor in actors}
    absent = {actor for actor in actors if not live[actor]}
    letters: list[DeadLetter] = []
    seen = await all_of(*(_actor(bus, a, live[a], last_seen(signals, a), letters) for a in actors))
    rows = [row for row in seen if isinstance(row, ActorHealth)]
    needed = [await _upgrade(signed, actor, live[actor], as_reader) for actor in actors]
    upgrades = list(filter(None, needed))
    view = _breakers(definition, signals, now)
    tasks = await _active(signed, spec.silence, absent, most_tasks)
    late = [task.id for task in tasks.overdue]
    schedules = [
        await _schedule(signed, name, each.timing, has_router=ROUTER not in absent)
        for name, each in spec.schedules.items()
    ]
    replicas = [(actor, beat) for actor in actors for beat in live[actor]]
    found = [
        *(row for row in seen if isinstance(row, Problem)),
        *(problems.no_replica(r.name, r.last_seen, r.queued + r.held) for r in rows if r.is_stuck),
        *await removed_agents(signed, spec.agents, signals, tasks.running),
        *(problems.upgrade(each.actor, each.reads, each.needs) for each in upgrades),
        *problems.stalls(replicas),
        *problems.refused_keys(replicas),
        *problems.tripped_breakers(view, now),
        *(problems.outage(waits) for _, waits in sorted(tasks.waits.items())),
        *([problems.overdue(late, absent)] if late else []),
        *filter(None, schedules),
    ]
    letters = sorted(letters, key=lambda letter: -letter.time)[:LATEST_DEAD_LETTERS]
    overdue = tasks.overdue[:OVERDUE_LISTED]
    breakers = problems.shared_states(view)
    health = Health(not found, found, rows, breakers, letters, overdue, upgrades)
    return Survey(health, signals)


async def _actor(
    bus: Bus, name: str, alive: list[Heartbeat], seen: float | None, letters: list[DeadLetter]
) -> ActorHealth | Problem:
    """Measure the actor's inbox, and add its latest dead letters to `letters`."""
    try:
        depths = [await bus.depth(name, lane) for lane in LANES]
    except BusError as error:
        if error.code not in ("bus_forbidden", "not_provisioned"):
            raise
        return Problem("inbox_unreadable", name, f"{name}'s inbox cannot be read.", error.message)
    records = await bus.read(dead_letters_subject(name))
    letters += (
        msgspec.json.decode(r.data, type=DeadLetter) for r in records[-LATEST_DEAD_LETTERS:]
    )
    queued, held = map(sum, zip(*depths, strict=True))
    busy = sum(beat.busy for beat in alive)
    return ActorHealth(name, len(alive), busy, queued, held, len(records), seen)


async def _schedule(
    signed: SignedBus, name: str, timing: Timing, *, has_router: bool
) -> Problem | None:
    late_before = signed.bus.now() - LATE_SECONDS
    try:
        table = await stored_timetable(signed, name)
    except BusError:
        raise
    except CallboardError as error:  # The journal is damaged, or of a later release.
        return problems.schedule_unreadable(name, error.message)
    due = first_unhandled(table, timing, late_before)
    return problems.schedule_overdue(name, due, has_router=has_router) if due else None


def _breakers(definition: Definition, signals: list[Signal], now: float) -> Breakers:
    """Return the watchdog's view or, if none is running, derive it from heartbeats."""
    for signal in reversed(signals):
        if signal.sender == WATCHDOG and isinstance(signal.notice, Breakers):
            return signal.notice
    monitor = HeartbeatMonitor(definition, now)
    for signal in signals:
        monitor.record(signal, now)
    return monitor.view(now, now)


async def _active(signed: SignedBus, silence: float, absent: set[str], most: int | None) -> _Active:
    found, now, examined = _Active(), signed.bus.now(), 0
    async with aclosing(Index(signed).active(now)) as statuses:
        async for status in statuses:
            if status.result.status == "running" and not status.behind:
                found.running.append((status.opened_at, status.task))
            if task := _as_overdue(status, silence, absent, now):
                found.overdue.append(task)
            for outage in status.outages:
                found.waits[outage.service].append((status.task, outage))
            if (examined := examined + 1) == most:
                break
    return found


def _as_overdue(status: Status, silence: float, absent: set[str], now: float) -> OverdueTask | None:
    """A task is overdue if nothing can advance it, and not if it is merely slow."""
    if status.due is not None and now - status.due > LATE_SECONDS:
        return OverdueTask(status.task, now - status.due, "Its deadline or a timeout has passed.")
    idle = now - status.updated_at
    if status.result.status == "running" and not status.behind and idle > silence and absent:
        reason = f"No progress, and no replica of {', '.join(sorted(absent))}."
        return OverdueTask(status.task, idle, reason)
    return None


async def _upgrade(
    signed: SignedBus, actor: str, replicas: Sequence[Heartbeat], as_reader: bool
) -> Upgrade | None:
    reads = max((replica.reads for replica in replicas), default=VERSION)
    needs = max((replica.needs for replica in replicas), default=0)
    # The first release's heartbeats do not say what it has postponed, so look in its inbox.
    may_look = not signed.bus.has_exported_permissions or (as_reader and actor == ROUTER)
    if may_look and (reads < VERSION or (actor == ROUTER and not replicas)):
        with suppress(BusError):
            needs = max(needs, await _highest_waiting(signed, actor))
    if needs <= reads:
        return None
    problem = problems.upgrade(actor, reads, needs)
    return Upgrade(actor, reads, needs, f"{problem.cause} {problem.cure}")


async def _highest_waiting(signed: SignedBus, actor: str) -> int:
    versions = [0]
    for lane in LANES:
        for sealed in await signed.bus.peek(actor, lane, OLDEST_EXAMINED):
            try:
                versions.append((await signed.open_message(sealed, actor)).version)
            except TooNewError as error:
                versions.append(error.needs)
            except BadMessageError:
                continue
    return max(versions)
