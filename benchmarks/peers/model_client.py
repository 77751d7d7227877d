"""The model calls of peers that bring no client: the openai SDK, on callboard's transport."""

from functools import cache
from typing import Any, cast

from openai import AsyncOpenAI, DefaultAioHttpClient

from benchmarks.workloads import TOOLS, Message, messages


@cache
def client() -> AsyncOpenAI:
    return AsyncOpenAI(http_client=DefaultAioHttpClient())


async def ask(name: str, inputs: list[str]) -> str:
    completion = await client().chat.completions.create(
        model="stub", messages=cast(Any, messages(name, inputs))
    )
    return completion.choices[0].message.content or ""


async def think(history: list[Message]) -> Message:
    completion = await client().chat.completions.create(
        model="stub", messages=cast(Any, history), tools=TOOLS
    )
    return completion.choices[0].message.model_dump(exclude_none=True)
