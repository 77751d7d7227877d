"""Runs in callboard's process: one job against a failing or crowded model, printed as JSON.

The model is served from this process, since these jobs count calls and failures, and not CPU.
"""

import asyncio
import json
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import uvloop
from aiohttp import web

from benchmarks.harness import Figures, in_parallel
from callboard import Client, Result, Team

AT_ONCE = 64
BAD = "bad"
USAGE = {"prompt_tokens": 20, "completion_tokens": 5}
WAITING = {"breaker": {"max_wait": "5m", "cooldown": "2s"}}
"""As for the rows of a batch, with a cooldown that suits an outage of seconds."""


class Model:
    """`refusal` gets each call's input, and returns the error to answer with, if any."""

    def __init__(
        self, refusal: Callable[[str], web.Response | None] = lambda _: None, seconds: float = 0.05
    ) -> None:
        self._refusal, self._seconds = refusal, seconds
        self.inputs: list[str] = []
        self.refused = 0
        self.is_open = asyncio.Event()
        self.is_open.set()

    async def answer(self, request: web.Request) -> web.Response:
        body = await request.json()
        self.inputs.append(input := body["messages"][1]["content"])
        if (error := self._refusal(input)) is not None:
            self.refused += 1
            return error
        await self.is_open.wait()
        await asyncio.sleep(self._seconds)
        message: dict[str, Any] = {"role": "assistant", "content": "ok"}
        if body.get("tools") and (last := body["messages"][-1])["role"] == "tool":
            message["content"] = last["content"]
        elif body.get("tools"):
            call = {"name": "look", "arguments": json.dumps({"key": input})}
            message["tool_calls"] = [{"id": "1", "type": "function", "function": call}]
        return web.json_response({"choices": [{"message": message}], "usage": USAGE})


def error(status: int, **headers: str) -> web.Response:
    return web.json_response({"error": {"message": "Not now."}}, status=status, headers=headers)


async def look(key: str) -> str:
    await asyncio.sleep(0.05)
    if key.startswith(BAD):
        raise ConnectionError("The service broke.")
    return "ok"


@asynccontextmanager
async def team_on(model: Model, agent: Figures, **keys: Any) -> AsyncIterator[Client]:
    app = web.Application()
    app.router.add_post("/{path:.*}", model.answer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as port:
        await web.SockSite(runner, port).start()
        models = {
            "default": {"name": "stub", "base_url": f"http://127.0.0.1:{port.getsockname()[1]}"}
        }
        agents = {"clerk": {"instructions": "Answer.", **agent}}
        data = {"team": "outages", "models": models, "agents": agents, **keys}
        Path("team.yaml").write_text(json.dumps(data))
        async with Team.load("team.yaml").start() as client:
            yield client
        await runner.cleanup()


async def run_rows(client: Client, inputs: list[str], *, has_tenants: bool = False) -> Figures:
    """Count the rows that went wrong, apart from those that had to."""
    results: dict[str, Result] = {}

    async def run(number: int) -> None:
        input = inputs[number]
        tenant = input.split()[0] if has_tenants else None
        results[input] = await (await client.submit(input, priority="low", tenant=tenant)).result()

    start = time.perf_counter()
    await in_parallel(AT_ONCE, iter(range(len(inputs))), run)
    failed = [input for input, result in results.items() if result.output != "ok"]
    bad = sum(input.startswith(BAD) for input in inputs)
    if sum(input.startswith(BAD) for input in failed) != bad:
        raise RuntimeError("A row succeeded that the model or tool always refuses.")
    seconds = time.perf_counter() - start
    return {"rows": len(inputs), "bad": bad, "failed": len(failed) - bad, "seconds": seconds}


def numbered(rows: int, is_bad: Callable[[int], bool] = lambda _: False) -> list[str]:
    return [f"{BAD if is_bad(number) else 'row'} {number}" for number in range(rows)]


async def down(rows: int, seconds: float) -> Figures:
    began: list[float] = []

    def refusal(_: str) -> web.Response | None:
        began[:] = began or [time.monotonic()]
        return error(503) if time.monotonic() < began[0] + seconds else None

    async with team_on(model := Model(refusal), {}, **WAITING) as client:
        return await run_rows(client, numbered(rows)) | _calls(model)


async def throttled(rows: int, per_second: int, retry_after: bool) -> Figures:
    served: deque[float] = deque(maxlen=per_second)

    def refusal(_: str) -> web.Response | None:
        if len(served) == per_second and served[0] > time.monotonic() - 1:
            return error(429, **({"Retry-After": "1"} if retry_after else {}))
        served.append(time.monotonic())
        return None

    async with team_on(model := Model(refusal), {}, **WAITING) as client:
        least = {"least_seconds": (rows - 1) // per_second}
        return await run_rows(client, numbered(rows)) | _calls(model) | least


async def poisoned(rows: int, where: str) -> Figures:
    """Five inputs close together fail in the `model` or `tool`, or all those of one `tenant`."""
    model = Model(lambda input: error(500) if input.startswith(BAD) and where != "tool" else None)
    inputs = numbered(rows, lambda n: n % 3 == 0 if where == "tenant" else n in range(8, 18, 2))
    tools = {"look": {"python": f"{__spec__.name}:look", "effect": "read"}}
    agent, keys = ({"tools": ["look"]}, {"tools": tools}) if where == "tool" else ({}, {})
    async with team_on(model, agent, breaker={"cooldown": "2s"}, **keys) as client:
        return await run_rows(client, inputs, has_tenants=where == "tenant") | _calls(model)


async def overtake(rows: int, slots: int) -> Figures:
    """Queue a batch behind full slots, and then see when later tasks get their calls."""
    (model := Model(seconds=0.2)).is_open.clear()
    async with team_on(model, {"concurrency": slots}) as client:
        for input in numbered(rows):
            await client.submit(input, priority="low")
        single = await client.submit("single")
        await asyncio.sleep(2)
        model.is_open.set()
        await single.result()
        place = model.inputs.index("single") + 1 - slots

        async def run(number: int) -> None:
            await (await client.submit(f"urgent {number}", priority="high")).result()

        before = len(model.inputs)
        await in_parallel(4 * slots, iter(range(25 * slots)), run)
        during = model.inputs[before:]
    low = sum(input.startswith("row") for input in during)
    return {"rows": rows, "place": place, "low_percent": 100 * low / len(during)}


async def backlog(messages: int) -> Figures:
    (model := Model(seconds=0)).is_open.clear()
    async with team_on(model, {}) as client:
        tasks = [await client.submit(input, session="chat") for input in numbered(messages)]
        await asyncio.sleep(1)
        model.is_open.set()
        for task in tasks:
            await task.result()
    command = [str(Path(sys.executable).with_name("callboard")), "verify", "--json"]
    checked = json.loads(await asyncio.to_thread(lambda: subprocess.check_output(command)))["tasks"]
    return {"messages": messages, "entries": sum(task["entries"] for task in checked)}


async def limited(rows: int, quota: bool) -> Figures:
    quotas = {"quotas": {"team": {"tokens": 10**10, "per": "month"}}} if quota else {}
    async with team_on(Model(seconds=0), {}, **quotas) as client:
        await run_rows(client, numbered(AT_ONCE))
        return {"tasks_per_s": rows / (await run_rows(client, numbered(rows)))["seconds"]}


def _calls(model: Model) -> Figures:
    return {"calls": len(model.inputs), "refused": model.refused}


if __name__ == "__main__":
    print(json.dumps(uvloop.run(globals()[sys.argv[1]](**json.loads(sys.argv[2])))), flush=True)
