"""Runs in callboard's process: fills a store with finished tasks, and times the queries on it.

Running 100,000 tasks would take many minutes, and these queries read only statuses. So a few tasks
really run, and the rest are copies of their statuses, signed and stored as a router does it. That
needs callboard's internals.
"""

import json
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median

import uvloop
from msgspec.structs import replace

from benchmarks.harness import Figures, in_parallel, read_job
from benchmarks.scenarios import AT_ONCE, expect
from benchmarks.workloads import prompt
from callboard import Client, Team
from callboard._operations.health import health_of
from callboard._tasks.service import TaskService
from callboard.actors.index.builder import LONGEST_TAIL, keep_usage
from callboard.contracts.status import Status

TEAM = Path(__file__).with_name("team.yaml")
TENANTS = 100
SESSION_TASKS = 4
ONE_WAITS_IN = 10
DAY = 86_400
DEADLINE_SECONDS = 3.0


def service_of(client: Client) -> TaskService:
    return client._service  # noqa: SLF001


async def run_originals(overdue: str) -> Figures:
    """Run the tasks that are copied, the one that filters look for, and one that falls overdue."""
    async with Team.load(TEAM).start() as client:
        await (await client.submit(prompt("run-0"), id="completed", flow="ask")).result()
        await (await client.submit(0, id="waiting", flow="wait")).result()
        rare = await client.submit(0, id="t", flow="each", tenant="rare", session="s")
        expect(await rare.result(), "failed")
        late = await client.submit(0, id=overdue, flow="wait", deadline=DEADLINE_SECONDS)
        expect(await late.result(), "waiting")
    return {}


def copy_of(original: Status, number: int, at: float) -> Status:
    tenant = f"tenant-{number // SESSION_TASKS % TENANTS}"
    id = f"{tenant}/task-{number}"
    questions = [replace(each, task=id) for each in original.result.waiting_for]
    return replace(
        original,
        task=id,
        result=replace(original.result, id=id, waiting_for=questions),
        tenant=tenant,
        session=f"{tenant}/session-{number // SESSION_TASKS}",
        opened_at=at,
        updated_at=at,
        due=at + 60 * DAY if questions else None,
    )


async def fill(first: int, last: int, start: float, seconds_apart: float) -> Figures:
    """Store copies, and index all but as many as a router would leave to the readers."""
    async with Team.load(TEAM).connect() as client:
        tasks = service_of(client)
        completed, waiting = [await tasks.task(id).full_status() for id in ("completed", "waiting")]
        signed, tail = tasks.connection.signed, max(last - LONGEST_TAIL + 8, first)

        async def store(number: int) -> None:
            original = completed if number % ONE_WAITS_IN else waiting
            copy = copy_of(original, number, start + number * seconds_apart)
            blobs: dict[str, bytes] = {}
            status = signed.latest(copy, 1, blobs)
            await signed.put_blobs(copy.task, blobs)
            await signed.bus.put_status(status)

        await in_parallel(AT_ONCE, iter(range(first, tail)), store)
        began = time.perf_counter()
        await keep_usage(signed)
        seconds = time.perf_counter() - began
        await in_parallel(AT_ONCE, iter(range(tail, last)), store)
    return {"indexed_per_s": (tail - first) / seconds}


async def queries(repeats: int) -> Figures:
    """Time what each command asks of the store, without the start of a process."""
    async with Team.load(TEAM).connect() as client:
        tasks = service_of(client)
        asked: dict[str, Callable[[], Awaitable[object]]] = {
            "tenant": lambda: client.tasks(tenant="rare"),
            "session": lambda: client.tasks(session="rare/s"),
            "failed": lambda: client.tasks("failed", flow="each"),
            "usage": lambda: client.usage("tenant"),
            "health": lambda: health_of(tasks),
            "resume": tasks.listing.unfinished,
        }
        return {
            name: median([await milliseconds(ask) for _ in range(repeats)])
            for name, ask in asked.items()
        }


async def milliseconds(ask: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    await ask()
    return (time.perf_counter() - start) * 1000


JOBS: dict[str, Callable[..., Awaitable[Figures]]] = {
    job.__name__: job for job in (run_originals, fill, queries)
}


async def main() -> None:
    _, job, arguments = read_job()
    print(json.dumps(await JOBS[job](**arguments)), flush=True)


if __name__ == "__main__":
    uvloop.run(main())
