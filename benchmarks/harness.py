"""Runs inside a peer's process: does one job on it, and prints the figures as one line of JSON."""

import asyncio
import itertools
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import uvloop

from benchmarks.meters import cpu_seconds, memory_mb, stored_bytes
from benchmarks.workloads import check, model_calls

Figures = dict[str, Any]
Run = Callable[[str], Awaitable[str]]


@dataclass(frozen=True)
class Setup:
    workload: str
    folder: str
    address: str
    """The address of the peer's server, if it has one."""
    server_pids: list[int]
    options: dict[str, Any]

    @property
    def database(self) -> Path:
        return Path(self.folder, "state.sqlite")


@dataclass(frozen=True)
class Peer:
    run: Run
    """Takes a run's id, and returns its final text."""
    finish: Callable[[str], Awaitable[str | None]] | None = None
    """Like `run`, for a run that a crash interrupted. Returns None if it waits for a person."""
    counters: Callable[[], Figures] = dict


class Driver:
    """Each public method is a job that can be run on a peer."""

    def __init__(self, peer: Peer, setup: Setup) -> None:
        self._peer, self._setup = peer, setup
        self._runs = 0

    async def first(self) -> Figures:
        await self._run()
        return {"done_at": time.monotonic()}

    async def speed(self, levels: list[int], seconds: float, windows: int) -> Figures:
        """Return the median window at each level of concurrency, after one run to warm up."""
        await self._run()
        figures: Figures = {}
        for level in levels:
            rows = [await self._window(level, seconds) for _ in range(windows)]
            rates = [row["runs_per_s"] for row in rows]
            figures[f"at_{level}"] = {key: median(row[key] for row in rows) for key in rows[0]}
            figures[f"at_{level}"] |= {"slowest_window": min(rates), "fastest_window": max(rates)}
        pids = [os.getpid(), *self._setup.server_pids]
        peak = sum(memory_mb(pid, peak=True) for pid in pids)
        return figures | {"peak_mb": peak, "runs": self._runs}

    async def batch(self, count: int, at_once: int) -> Figures:
        await self._run()
        start = time.perf_counter()
        await in_parallel(at_once, iter(range(count)), lambda _: self._run())
        seconds = time.perf_counter() - start
        return {"seconds": seconds, "runs": self._runs, **self._peer.counters()}

    async def storage(self) -> Figures:
        before, start = stored_bytes(self._setup.database), time.perf_counter()
        cpu_before = time.process_time()
        await self._run()
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_before
        grown = stored_bytes(self._setup.database) - before
        return {"bytes": grown, "seconds": seconds, "cpu_seconds": cpu, "runs": self._runs}

    async def begin(self, count: int) -> Figures:
        """Start runs, and wait to be killed."""
        await asyncio.gather(*(self._peer.run(f"run-{index}") for index in range(count)))
        if count:
            raise RuntimeError("The runs ended before the kill.")
        return await asyncio.Future[Figures]()

    async def finish(self, count: int) -> Figures:
        assert self._peer.finish, "This peer is not durable."
        ids = [f"run-{index}" for index in range(count)]
        outputs = await asyncio.gather(*map(self._peer.finish, ids))
        for run, output in zip(ids, outputs, strict=True):
            if output is not None:
                check(self._setup.workload, run, output)
        return {
            "done_at": time.monotonic(),
            "waiting": outputs.count(None),
            **self._peer.counters(),
        }

    async def _run(self) -> None:
        self._runs += 1
        run = f"run-{os.getpid()}-{self._runs}"
        check(self._setup.workload, run, await self._peer.run(run))

    async def _window(self, level: int, seconds: float) -> dict[str, float]:
        """Each of `level` callers starts runs until the time is up, and finishes the last."""
        latencies: list[float] = []

        async def timed(_: int) -> None:
            began = time.perf_counter()
            await self._run()
            latencies.append(time.perf_counter() - began)

        own, servers, start = time.process_time(), self._servers_cpu(), time.perf_counter()
        turns = itertools.takewhile(
            lambda turn: turn < level or time.perf_counter() < start + seconds, itertools.count()
        )
        await in_parallel(level, turns, timed)
        elapsed = time.perf_counter() - start
        own, servers = time.process_time() - own, self._servers_cpu() - servers
        steps = len(latencies) * model_calls(self._setup.workload)
        return {
            "runs_per_s": len(latencies) / elapsed,
            "median_ms": median(latencies) * 1000,
            "cpu_ms_per_step": (own + servers) * 1000 / steps,
            "server_cpu_ms_per_step": servers * 1000 / steps,
        }

    def _servers_cpu(self) -> float:
        return sum(map(cpu_seconds, self._setup.server_pids))


async def in_parallel(
    callers: int, items: Iterator[int], action: Callable[[int], Awaitable[None]]
) -> None:
    async def caller() -> None:
        for item in items:
            await action(item)

    await asyncio.gather(*(caller() for _ in range(callers)))


def read_job() -> tuple[Setup, str, dict[str, Any]]:
    """Return the setup, job and arguments that `Site.command` put on the command line."""
    setup, job, arguments = json.loads(sys.argv[1])
    return Setup(**setup), job, arguments


def main(open_peer: Callable[[Setup], AbstractAsyncContextManager[Peer]]) -> None:
    setup, job, arguments = read_job()

    async def work() -> None:
        async with open_peer(setup) as peer:
            print(json.dumps(await getattr(Driver(peer, setup), job)(**arguments)), flush=True)

    uvloop.run(work())
