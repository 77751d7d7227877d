"""The workloads, as plain async code that any peer can wrap.

chainN  N agents in sequence; each sees the previous output
fanN    N agents in parallel, then one that sees all their outputs
toolN   one agent that calls a tool N times, and then answers

Every text starts with a mark, `[run:count]`. The model's reply counts one more than all the marks
that it was sent, so a final answer is right only if it descends from every call of its own run.
"""

import asyncio
import json
import os
import random
from collections.abc import Awaitable, Callable
from typing import Any

Message = dict[str, Any]
Ask = Callable[[str, list[str]], Awaitable[str]]

RESULT_BYTES = 1800
TOOLS: list[Any] = [
    {
        "type": "function",
        "function": {
            "name": "lookup",
            "description": "Look up a record.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string"}},
                "required": ["key"],
            },
        },
    }
]


def parse(workload: str) -> tuple[str, int]:
    kind = workload.rstrip("0123456789")
    return kind, int(workload.removeprefix(kind))


def model_calls(workload: str) -> int:
    kind, size = parse(workload)
    return size if kind == "chain" else size + 1


def agent_names(workload: str) -> list[str]:
    count = 1 if parse(workload)[0] == "tool" else model_calls(workload)
    return [f"agent{index}" for index in range(count)]


def instructions(name: str) -> str:
    return f"You are {name}."


def prompt(run: str) -> str:
    return f"[{run}:0] Summarise the quarterly report."


def check(workload: str, run: str, output: object) -> None:
    if not str(output).startswith(f"[{run}:{model_calls(workload)}]"):
        raise RuntimeError(f"{workload} gave {run} a wrong answer: {str(output)[:300]!r}")


def messages(name: str, inputs: list[str]) -> list[Message]:
    system = {"role": "system", "content": instructions(name)}
    return [system, *({"role": "user", "content": text} for text in inputs)]


async def lookup(key: str) -> str:
    """Look up a record."""
    return await act(key, key)


async def act(key: str, receipt: str) -> str:
    """In the kill test, each call leaves its receipt in a file, and the first process hangs."""
    if effects := os.environ.get("BENCHMARK_EFFECTS"):
        with open(effects, "a") as file:
            print(receipt, file=file)
    if os.environ.get("BENCHMARK_TOOL_HANGS"):
        await asyncio.Event().wait()
    mark = f"[{key.partition('/')[0]}:1] "
    return mark + random.Random(key).randbytes(RESULT_BYTES // 2).hex()[len(mark) :]


def tool_key(reply: Message) -> str:
    return str(json.loads(reply["tool_calls"][0]["function"]["arguments"])["key"])


def tool_result(reply: Message, result: str) -> Message:
    return {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": result}


async def tool_loop(
    think: Callable[[list[Message]], Awaitable[Message]],
    tool: Callable[[str], Awaitable[str]],
    text: str,
) -> str:
    history = messages("agent0", [text])
    while (reply := await think(history)).get("tool_calls"):
        history = [*history, reply, tool_result(reply, await tool(tool_key(reply)))]
    return str(reply["content"])


async def orchestrate(
    workload: str, run: str, ask: Ask, tool_agent: Callable[[str], Awaitable[str]]
) -> str:
    kind, names, text = parse(workload)[0], agent_names(workload), prompt(run)
    if kind == "tool":
        return await tool_agent(text)
    if kind == "fan":
        drafts = await asyncio.gather(*(ask(name, [text]) for name in names[:-1]))
        return await ask(names[-1], list(drafts))
    for name in names:
        text = await ask(name, [text])
    return text
