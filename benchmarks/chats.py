"""Runs in callboard's process: one job of tables/chats.py, printed as one line of JSON."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.harness import Figures, Setup, read_job
from benchmarks.meters import stored_bytes
from benchmarks.model_stub import CHAT_REPLY
from benchmarks.scenarios import expect
from benchmarks.servers import model_stats, nats_streams
from callboard import Agent, Result, Team, Tool

KEPT_TURNS = 10
SETTLE_SECONDS = 0.3
Say = Callable[[str], Awaitable[Result]]


async def listen(setup: Setup, replies: int) -> Figures:
    """The actors are in another process. A reply starts with the time at which it was sent."""
    delays = []
    async with Team.load(Path(__file__).with_name("memory.yaml")).connect() as client:
        for _ in range(replies):
            events = (await client.submit("Hello.", flow="chat")).events()
            texts = [(time.monotonic(), e.data["text"]) async for e in events if e.type == "text"]
            delays.append(texts[0][0] - float(texts[0][1].split()[0]))
    return {"delays": delays}


async def lookup(key: str) -> str:
    """Look up an order."""
    return "x" * 500


async def turns(setup: Setup, long: int, timed: int, monitors: list[str]) -> Figures:
    """Measure a short session and a long one in turn, so that drift favours neither."""
    clerk = Agent(
        "clerk",
        instructions="You are a clerk.",
        tools=[Tool("lookup", python=lookup, effect="read")],
        history={"turns": KEPT_TURNS, "tools": True, "summary": True},
    )
    model = {"name": "stub", "base_url": os.environ["OPENAI_BASE_URL"]}
    team = Team("chats", agents=[clerk], models={"default": model})

    def stored() -> int:
        if not monitors:
            return stored_bytes(Path(os.environ["CALLBOARD_BUS"]))
        return sum(stream["state"]["bytes"] for stream in nats_streams(monitors[0]))

    async def talk(say: Say, session: str, count: int) -> list[float]:
        times = []
        for _ in range(count):
            start = time.perf_counter()
            expect(result := await say(session), "completed", CHAT_REPLY)
            times.append(time.perf_counter() - start)
            if result.degraded:
                raise RuntimeError(f"A turn was degraded: {result.degraded}")
        return times

    async def meters() -> tuple[int, int]:
        await asyncio.sleep(SETTLE_SECONDS)
        return stored(), model_stats(model["base_url"])["prompt_bytes"]

    async def compare(say: Say, short: str) -> Figures:
        await talk(say, short, KEPT_TURNS)
        sessions = {"small": short, "large": "long"}
        figures: Figures = {"small": {"turns": KEPT_TURNS}, "large": {"turns": long}}
        before = await meters()
        for size, session in sessions.items():
            await talk(say, session, KEPT_TURNS)  # So many turns have one summary.
            after = await meters()
            for name, old, new in zip(("stored_kb", "prompt_kb"), before, after, strict=True):
                figures[size][name] = (new - old) / KEPT_TURNS / 1000
            before = after
        times: dict[str, list[float]] = {size: [] for size in sessions}
        for size in [*sessions] * timed:
            times[size] += await talk(say, sessions[size], 1)
        return {size: figures[size] | {"ms": median(times[size]) * 1000} for size in sessions}

    message, bus = "Where is my order?", os.environ["CALLBOARD_BUS"]
    async with team.start(bus) as client:

        async def say(session: str) -> Result:
            return await (await client.submit(message, session=session)).result()

        await talk(say, "long", long)
        service = await compare(say, "one")
    fresh = await compare(lambda session: team.run(message, session=session, bus=bus), "two")
    return {"service": service, "fresh": fresh}


if __name__ == "__main__":
    setup, job, arguments = read_job()
    jobs: dict[str, Callable[..., Awaitable[Figures]]] = {"listen": listen, "turns": turns}

    async def main() -> None:
        print(json.dumps(await jobs[job](setup, **arguments)), flush=True)

    uvloop.run(main())
