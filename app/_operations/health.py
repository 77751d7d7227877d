"""What is wrong with a team, or holds up one task. The answer comes even if the bus is down."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from callboard._operations.quotas import standing_of
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService
from callboard.actors.watchdog import problems
from callboard.actors.watchdog.absences import absent_from_task, router_events
from callboard.actors.watchdog.problems import Problem
from callboard.actors.watchdog.survey import Health, survey
from callboard.bus.base import BusError
from callboard.bus.concurrency import first_of
from callboard.contracts.entries import Event
from callboard.contracts.errors import CallboardError
from callboard.observability.record import TaskRecord

T = TypeVar("T")
PROBE_SECONDS = 3.0
DOWN_SECONDS = 5.0
BUS_DOWN = "The bus does not answer. Start NATS, or most of its cluster, and check the network."


async def health_of(tasks: TaskService) -> Health:
    tasks.access.require_if_remote("monitor")
    found = await unless_bus_down(tasks, _health(tasks))
    return found or Health(False, [problems.bus_down(DOWN_SECONDS)])


async def _health(tasks: TaskService) -> Health:
    signed, definition = tasks.connection.signed, tasks.deployment.definition
    health = (await survey(signed, definition, None, as_reader=True)).health
    if not (quota := definition.quotas().team):
        return health
    account = quota.account(None, signed.bus.now())
    standing, found = await standing_of(tasks, account), health.problems
    if standing.refused_at:
        found = [*found, problems.quota_spent(account, standing.refused_at)]
    return replace(health, ok=not found, problems=found, quota=standing.use)


async def holdups(tasks: TaskService, record: TaskRecord) -> list[Problem]:
    """Return what a running task waits for: agents that are absent, and services that are down."""
    if not (status := record.status) or status.result.status != "running":
        return []
    name = tasks.access.own_name(status.task)
    found = await _absent(tasks, name, record.router_events())
    for service in sorted({outage.service for outage in status.outages}):
        found.append(problems.outage([(name, o) for o in status.outages if o.service == service]))
    return found


async def absent_agents(tasks: TaskService, task: TaskHandle) -> list[Problem]:
    if (await task.full_status()).result.status == "running":
        # A status can be shown even if the journal is of a later release, or is not ours to read.
        with suppress(CallboardError):
            events = await router_events(tasks.connection.signed, task.full_id)
            return await _absent(tasks, task.id, events)
    return []


async def _absent(tasks: TaskService, name: str, events: Iterable[Event]) -> list[Problem]:
    team = tasks.deployment.definition.spec.agents
    return await absent_from_task(tasks.connection.signed, team, name, events)


async def bus_answers(tasks: TaskService) -> bool:
    with suppress(BusError):
        return await _answers(tasks, PROBE_SECONDS)
    return False


async def unless_bus_down(tasks: TaskService, work: Coroutine[Any, Any, T]) -> T | None:
    """Return None once the bus stops answering, since a service's requests wait for ever."""

    async def watch() -> None:
        await asyncio.sleep(1)
        while await _answers(tasks, DOWN_SECONDS):
            await asyncio.sleep(1)

    result: T | None = (await first_of(work, watch()))[1]
    return result


async def _answers(tasks: TaskService, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await tasks.connection.bus.get_status("_probe")
        return True
    return False
