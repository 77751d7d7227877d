"""Each check runs one task. It returns what it saw, or raises Failed or Skipped."""

import asyncio
import math
import os
import re
import secrets
import struct
import subprocess
import sys
import time
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from callboard import Agent, Budget, File, Model, Result, Team

TASK_TOKENS = 12_000
CANCEL_SECONDS = 10
WRONG_KEY_ENV = "CALLBOARD_LIVE_WRONG_KEY"
ESTIMATED = re.compile(r'"estimated": ?true')
COLOURS = {"red": b"\xff\0\0", "blue": b"\0\0\xff"}


class Failed(Exception):  # noqa: N818
    pass


class Skipped(Exception):  # noqa: N818
    pass


@dataclass(frozen=True)
class Target:
    model: Model
    store: Path

    def with_model(self, **settings: Any) -> "Target":
        return replace(self, model=replace(self.model, **settings))

    def team(self, **settings: Any) -> Team:
        agent = Agent("probe", model=self.model, retries=0, max_steps=4, **settings)
        return Team("live", agents=[agent], budget=Budget(tokens=TASK_TOKENS))

    async def run(self, input: Any, **settings: Any) -> Result:
        return await self.team(**settings).run(input, bus=self.new_bus())

    def new_bus(self) -> str:
        """So that no check inherits another's open breaker or unfinished task."""
        return str(self.store / f"{secrets.token_hex(8)}.db")


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def output_of(result: Result) -> Any:
    if result.error:
        raise Failed(f"{result.error.code}: {result.error.message}")
    expect(result.status == "completed", f"the task is {result.status}")
    return result.output


async def tools(target: Target) -> str:
    guests = []

    def get_door_code(guest: str) -> str:
        """Look up a guest's door code."""
        guests.append(guest)
        return "4729"

    result = await target.run("What is the door code for the guest Ada?", tools=[get_door_code])
    answer = output_of(result)
    expect(guests, f"no tool was called, and the answer was {answer!r:.100}")
    expect(guests[0].lower() == "ada", f"the tool was called for {guests[0]!r:.100}, not for Ada")
    expect("4729" in answer, f"the tool's result is not in the answer {answer!r:.100}")
    return "the tool got its argument, and its result is in the answer"


class Person(BaseModel):
    name: str
    age: int


async def schema(target: Target) -> str:
    person = output_of(result := await target.run("Ada is 36 years old.", output=Person))
    expect(person == {"name": "Ada", "age": 36}, f"the output was {person!r:.100}")
    return f"the output fits and is right, at call {result.usage.model_calls}"


async def stream(target: Target) -> str:
    pieces: list[str] = []
    async with target.with_model(stream=True).team().start(target.new_bus()) as client:
        task = await client.submit("List the twelve months, separated by commas.")
        async for event in task.events():
            if event.type == "text":
                pieces.append(event.data["text"])
            elif event.type == "text.reset":
                pieces.clear()
        answer = output_of(await task.result())
    expect(pieces, "no text arrived before the result")
    expect("".join(pieces).strip() == answer.strip(), "the pieces do not add up to the answer")
    if len(pieces) == 1:
        raise Skipped("the text came in one piece: the server is very fast, or does not stream")
    return f"{len(pieces)} pieces add up to the answer"


def square(colour: bytes, side: int = 128) -> File:
    """A PNG of one colour."""

    def chunk(content: bytes) -> bytes:
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    rows = zlib.compress((b"\0" + colour * side) * side)
    chunks = map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND"))
    return File(b"\x89PNG\r\n\x1a\n" + b"".join(chunks), name="picture.png")


async def image(target: Target) -> str:
    for name, colour in COLOURS.items():
        question = "What colour is this picture? Answer in one word."
        result = await target.run({"text": question, "files": [square(colour)]})
        if result.error and "cannot take 'picture.png'" in result.error.message:
            raise Skipped(result.error.message)
        answer = output_of(result)
        named = [each for each in COLOURS if each in answer.lower()]
        expect(named == [name], f"a {name} picture was called {answer!r:.100}")
    return "it told a red picture from a blue one"


async def cancel(target: Target) -> str:
    async with target.with_model(stream=True).team().start(target.new_bus()) as client:
        task = await client.submit("Write a story of 800 words about a lighthouse.")
        async for event in task.events():
            if event.type == "text":
                break
        started = time.monotonic()
        try:
            async with asyncio.timeout(CANCEL_SECONDS):
                if (await task.status()).status == "running":
                    await task.cancel()
                result = await task.result()
        except TimeoutError:
            raise Failed(f"the task had not ended {CANCEL_SECONDS} s after its cancel") from None
        seconds = time.monotonic() - started
    if result.status != "cancelled":
        output_of(result)
    if result.usage.model_calls and not result.usage.unreported_calls:
        raise Skipped("the reply ended before it could be cancelled")
    expect(result.usage.unreported_calls == 1, f"the cut call is not counted: {result.usage}")
    return f"it ended in {seconds:.2f} s, with one unreported call"


async def key(target: Target) -> str:
    if not target.model.api_key_env:
        raise Skipped("no --api-key-env was given")
    os.environ[WRONG_KEY_ENV] = wrong = "not-a-key-" + secrets.token_hex(8)
    try:
        result = await target.with_model(api_key_env=WRONG_KEY_ENV).run("Say hello.")
    finally:
        del os.environ[WRONG_KEY_ENV]
    if (error := result.error) is None:
        raise Failed("the server accepted a wrong key")
    expect(wrong not in error.message, "the error shows the key")
    blames_key = error.code == "model_rejected" and WRONG_KEY_ENV in error.message
    expect(blames_key, f"the error does not point to the key: {error.code}: {error.message}")
    usage = result.usage
    expect(not (usage.model_calls or usage.unreported_calls), f"it counts as a call: {usage}")
    return "a wrong key is model_rejected, and costs nothing"


def record_of(task: str, bus: Path) -> str:
    """Only the record tells reported usage from an estimate. The command needs a team's name."""
    team = bus.with_name("team.yaml")
    team.write_text("{team: live, agents: {probe: {}}, models: {default: {name: unused}}}")
    command = [Path(sys.executable).with_name("callboard"), "export", task, "--format", "record"]
    ran = subprocess.run([*command, "-f", team, "--bus", bus], capture_output=True, text=True)
    expect(ran.returncode == 0, f"the task's record cannot be read: {ran.stderr}")
    return ran.stdout


async def usage(target: Target) -> str:
    bus = target.new_bus()
    result = await target.team().run("What is the capital of France? Answer in one word.", bus=bus)
    output_of(result)
    record = await asyncio.to_thread(record_of, result.id, Path(bus))
    expect(not ESTIMATED.search(record), "the server reported no usage, so it was estimated")
    used = result.usage
    expect(used.input_tokens and used.output_tokens, f"tokens are missing: {used}")
    expect(not used.unreported_calls, f"a call is unreported: {used}")
    if price := target.model.price:
        cached = used.cached_tokens * price.get("cached_input", price["input"])
        fresh = (used.input_tokens - used.cached_tokens) * price["input"]
        due = (fresh + cached + used.output_tokens * price["output"]) / 1e6
        agrees = used.usd is not None and math.isclose(used.usd, due, abs_tol=2e-9)
        expect(agrees, f"the price makes it ${due:.9f}, not what is reported: {used}")
    cost = "no known price" if used.usd is None else f"${used.usd:.6f}"
    return (
        f"{used.input_tokens} tokens in ({used.cached_tokens} cached), "
        f"{used.output_tokens} out ({used.reasoning_tokens} reasoning), {cost}"
    )


CHECKS: dict[str, Callable[[Target], Awaitable[str]]] = {
    check.__name__: check for check in (tools, schema, stream, image, cancel, key, usage)
}
