"""Runs in callboard's process: one job on the team in team.yaml, printed as one line of JSON."""

import asyncio
import itertools
import json
import os
import time
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.harness import Figures, Setup, in_parallel, read_job
from benchmarks.meters import cpu_seconds, memory_mb
from benchmarks.servers import START_SECONDS, model_stats
from benchmarks.workloads import check, prompt
from callboard import Client, Result, Team

AT_ONCE = 64
# `capped` runs in other processes. Importing its SDK here would add a constant to every figure of
# memory and start-up time, which would make their ratios look better than they are.
ACTORS = ["router", "synthesizer", "watchdog", "doubler"]


def expect(result: Result, status: str, output: object = None) -> None:
    if (result.status, result.output) != (status, output):
        raise RuntimeError(f"Expected a task that is {status}, but got {repr(result)[:500]}")


class Scenarios:
    """Each public method is a job that can be run on the team."""

    def __init__(self, client: Client, setup: Setup) -> None:
        self._client, self._setup = client, setup

    async def finished(self, sizes: list[int]) -> Figures:
        """Measure this process's memory after each number of finished tasks."""

        async def run(number: int) -> None:
            expect(await self._run(number, "main"), "completed", 2 * number)

        figures = {}
        for name, done, size in zip(("small", "large"), [0, *sizes], sizes, strict=False):
            start = time.perf_counter()
            await in_parallel(AT_ONCE, iter(range(done, size)), run)
            rate = (size - done) / (time.perf_counter() - start)
            figures[name] = {"tasks": size, "mb": memory_mb(os.getpid()), "tasks_per_s": rate}
        return figures

    async def map(self, sizes: list[int]) -> Figures:
        async def ms_per_item(size: int) -> float:
            start = time.perf_counter()
            result = await self._run(list(range(size)), "each")
            expect(result, "completed", list(range(0, 2 * size, 2)))
            return (time.perf_counter() - start) * 1000 / size

        small, large = sizes
        await ms_per_item(min(small, 100))
        # The short map runs on both sides of the long one, so that drift favours neither.
        times = [await ms_per_item(size) for size in (small, small, large, small)]
        return {
            "large": {"items": large, "ms_per_item": times.pop(2)},
            "small": {"items": small, "ms_per_item": median(times)},
        }

    async def park(self, first: int, last: int, idle_seconds: float) -> Figures:
        """Leave tasks waiting at a gate, and then measure the idle process."""

        async def run(number: int) -> None:
            expect(await self._run(number, "wait", f"task-{number}"), "waiting")

        start = time.perf_counter()
        await in_parallel(AT_ONCE, iter(range(first, last)), run)
        rate = (last - first) / (time.perf_counter() - start)
        await asyncio.sleep(idle_seconds / 2)  # Let the last acknowledgements finish first.
        before = self._cpu_seconds()
        await asyncio.sleep(idle_seconds)
        return {
            "tasks_per_s": rate,
            "idle_cpu_percent": (self._cpu_seconds() - before) * 100 / idle_seconds,
            "mb": memory_mb(os.getpid()),
            "server_mb": sum(map(memory_mb, self._setup.server_pids)),
        }

    async def approve(self, number: int) -> Figures:
        task = await self._client.approve(f"task-{number}")
        expect(await task.result(), "completed", number)
        return {"done_at": time.monotonic()}

    async def saturate(self, slots: int, seconds: float) -> Figures:
        """Keep `capped` supplied with work, and time it once its replicas have all started."""
        ended: list[float] = []
        deadline = float("inf")

        async def run(number: int) -> None:
            id = f"run-{number}"
            check("chain1", id, (await self._run(prompt(id), "ask")).output)
            ended.append(time.monotonic())

        turns = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count())
        load = asyncio.ensure_future(in_parallel(3 * slots, turns, run))
        patience = time.monotonic() + START_SECONDS
        while not load.done() and time.monotonic() < patience:
            if model_stats(os.environ["OPENAI_BASE_URL"])["most_in_flight"] >= slots:
                break
            await asyncio.sleep(0.2)
        start = time.monotonic() + seconds / 5
        deadline = start + seconds
        await load
        return {"tasks_per_s": sum(start <= at < deadline for at in ended) / seconds}

    async def _run(self, input: object, flow: str, id: str | None = None) -> Result:
        return await (await self._client.submit(input, flow=flow, id=id)).result()

    def _cpu_seconds(self) -> float:
        return time.process_time() + sum(map(cpu_seconds, self._setup.server_pids))


async def main() -> None:
    setup, job, arguments = read_job()
    async with Team.load(Path(__file__).with_name("team.yaml")).start(actors=ACTORS) as client:
        print(json.dumps(await getattr(Scenarios(client, setup), job)(**arguments)), flush=True)


if __name__ == "__main__":
    uvloop.run(main())
