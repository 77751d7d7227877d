"""Runs in callboard's process: one job of tables/long_work.py, printed as one line of JSON.

A crowd of sleeping or waiting tasks is made as in archive.py: one task really runs, and the rest
are copies of its status. Each sleeper also gets a signed alarm, which the watchdog really takes.
"""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import Literal
from unittest.mock import patch

import uvloop
from msgspec.structs import replace

from benchmarks.archive import DAY, TEAM, copy_of, milliseconds, service_of
from benchmarks.harness import Figures, Setup, in_parallel, read_job
from benchmarks.meters import cpu_seconds, memory_mb
from benchmarks.scenarios import ACTORS, AT_ONCE, expect
from callboard import Agent, Client, Context, Team, Tool
from callboard._operations.health import health_of
from callboard.actors.index.builder import LONGEST_TAIL
from callboard.actors.index.pages import Pages
from callboard.actors.index.reader import TASK_LABELS
from callboard.contracts import routing
from callboard.contracts.messages import ROUTER, TASK, WATCHDOG, AgentMessage, Alarm
from callboard.contracts.status import Status

TIMER_SECONDS = 0.5
LISTED = 20


def _cpu_seconds(setup: Setup) -> float:
    return time.process_time() + sum(map(cpu_seconds, setup.server_pids))


async def _until(condition: Callable[[], Awaitable[bool]]) -> None:
    while not await condition():
        await asyncio.sleep(0.2)


async def _lateness_ms(client: Client) -> float:
    """Run a short sleep, and return how long after its end the task's result came."""
    due = time.time() + TIMER_SECONDS
    expect(await (await client.submit(due, flow="sleep")).result(), "completed", due)
    return (time.time() - due) * 1000


async def _original(client: Client, asleep: bool) -> Status:
    task = await client.submit(time.time() + 60 * DAY, flow="sleep" if asleep else "wait")
    handle = service_of(client).task(task.id)

    async def is_idle() -> bool:
        status = await handle.full_status()
        return status.is_asleep if asleep else status.result.status == "waiting"

    await _until(is_idle)
    return await handle.full_status()


async def _fill(client: Client, original: Status, count: int) -> None:
    signed = service_of(client).connection.signed

    async def store(number: int) -> None:
        copy, alarms = replace(copy_of(original, number, now := time.time()), due=None), []
        if original.due:
            due = original.due + number
            copy = replace(copy, due=due, result=replace(copy.result, wakes_at=due))
            alarm = AgentMessage(
                id=f"{ROUTER}/{number}",
                task=copy.task,
                step=TASK,
                sender=ROUTER,
                receiver=WATCHDOG,
                body=Alarm(due),
                trace_id=copy.result.trace_id,
                span_id=copy.result.trace_id[:16],
                time=now,
            )
            alarms.append(signed.outgoing(alarm, {}))
        blobs: dict[str, bytes] = {}
        status = signed.latest(copy, 1, blobs)
        await signed.put_blobs(copy.task, blobs)
        await signed.bus.announce(alarms, status, None)

    async def is_taken_in() -> bool:
        end = (await Pages(signed).root()).end
        if await signed.bus.statuses_after(TASK_LABELS, end + LONGEST_TAIL, 1):
            return False
        alarms = await signed.bus.depth(WATCHDOG, "control")
        return not alarms.ready and alarms.held >= (count if original.due else 0)

    await in_parallel(AT_ONCE, iter(range(count - 1)), store)
    await _until(is_taken_in)


async def _queries(client: Client, asleep: bool, repeats: int) -> Figures:
    tasks, state = service_of(client), "running" if asleep else "waiting"
    asked: dict[str, Callable[[], Awaitable[object]]] = {
        "tasks": lambda: client.tasks("running" if asleep else "waiting", limit=LISTED),
        "health": lambda: health_of(tasks),
        "resume": tasks.listing.unfinished,
    }
    listed = [each.status for each in await client.tasks(limit=LISTED)]
    if listed != [state] * LISTED or await tasks.listing.unfinished():
        raise RuntimeError(f"The crowd is listed as {listed}, or `resume` would take it up.")
    if not (health := await health_of(tasks)).ok:
        raise RuntimeError(f"The team is not healthy: {health.problems}")
    return {
        k: median([await milliseconds(ask) for _ in range(repeats)]) for k, ask in asked.items()
    }


async def crowd(setup: Setup, asleep: bool, count: int, idle: float, repeats: int) -> Figures:
    """Measure a service that has just taken in this many sleeping or waiting tasks."""
    async with Team.load(TEAM).start(actors=ACTORS) as client:
        await _fill(client, await _original(client, asleep), count)
        await asyncio.sleep(idle / 2)  # Let the last acknowledgements finish first.
        before = _cpu_seconds(setup)
        await asyncio.sleep(idle)
        figures: Figures = {
            "tasks": count,
            "idle_cpu_percent": (_cpu_seconds(setup) - before) * 100 / idle,
            "mb": memory_mb(os.getpid()),
            "server_mb": sum(map(memory_mb, setup.server_pids), 0.0),
            "query_ms": await _queries(client, asleep, repeats),
            "late_ms": median([await _lateness_ms(client) for _ in range(repeats)]),
        }
        with patch.object(routing, "LONG_ALARM_SECONDS", 0):
            late = median([await _lateness_ms(client) for _ in range(repeats)])
    return figures | {"long_late_ms": late}


async def waking(setup: Setup, count: int) -> Figures:
    """Real tasks fall due while no watchdog runs, so that all wake at the moment it starts."""
    team = Team.load(TEAM)
    async with team.start(actors=[ROUTER]) as client:
        bus = service_of(client).connection.bus

        async def submit(number: int) -> None:
            await client.submit(0, flow="nap", id=f"task-{number}")

        async def all_sleep() -> bool:
            return (await bus.depth(WATCHDOG, "control")).ready == count

        with patch.object(routing, "LONG_ALARM_SECONDS", 0):
            await in_parallel(AT_ONCE, iter(range(count)), submit)
            await _until(all_sleep)
    await asyncio.sleep(2 * TIMER_SECONDS)
    async with team.start(actors=ACTORS) as client:
        bus, late = service_of(client).connection.bus, list[float]()
        before, start = _cpu_seconds(setup), time.perf_counter()
        while any([any(await bus.depth(actor, "control")) for actor in (WATCHDOG, ROUTER)]):
            late.append(await _lateness_ms(client))
        cpu, seconds = _cpu_seconds(setup) - before, time.perf_counter() - start
        done = sum(each.tasks for each in await client.usage())
        if done != count + len(late) or await client.tasks("running"):
            raise RuntimeError("Some tasks did not wake.")
    figures = {"tasks": count, "seconds": seconds, "cpu_ms": cpu * 1000 / count}
    return figures | {"late_ms": max(late), "peak_mb": memory_mb(os.getpid(), peak=True)}


async def double(number: int) -> int:
    """Double a number."""
    return 2 * number


async def call_in_turn(count: int, context: Context) -> int:
    return sum([await context.call("double", number=number) for number in range(count)])


async def calls(setup: Setup, effect: Literal["read", "once"], sizes: list[int]) -> Figures:
    tool = Tool("double", python=double, effect=effect)
    team = Team("calls", agents=[Agent("caller", python=call_in_turn, tools=[tool])])
    async with team.start() as client:

        async def cost(count: int) -> tuple[float, float]:
            before, start = _cpu_seconds(setup), time.perf_counter()
            expect(await (await client.submit(count)).result(), "completed", count * (count - 1))
            return _cpu_seconds(setup) - before, time.perf_counter() - start

        small, large = sizes
        await cost(small)
        # The short task runs on both sides of the long one, so that drift favours neither.
        costs = [await cost(count) for count in (small, small, large, small, small)]
    (cpu, seconds), (cpus, times) = costs.pop(2), zip(*costs, strict=True)
    return {
        "small": {"calls": small, "cpu_seconds": median(cpus), "seconds": median(times)},
        "large": {"calls": large, "cpu_seconds": cpu, "seconds": seconds},
    }


JOBS: dict[str, Callable[..., Awaitable[Figures]]] = {
    job.__name__: job for job in (crowd, waking, calls)
}


async def main() -> None:
    setup, job, arguments = read_job()
    print(json.dumps(await JOBS[job](setup, **arguments)), flush=True)


if __name__ == "__main__":
    uvloop.run(main())
