"""Pydantic AI on Chat Completions, orchestrated in code. It stores nothing."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.harness import Peer, Setup, main
from benchmarks.peers.model_client import client
from benchmarks.workloads import agent_names, instructions, lookup, orchestrate, parse


@asynccontextmanager
async def open_peer(setup: Setup) -> AsyncIterator[Peer]:
    model = OpenAIChatModel("stub", provider=OpenAIProvider(openai_client=client()))
    tools = [lookup] if parse(setup.workload)[0] == "tool" else []
    agents = {
        name: Agent(model, name=name, instructions=instructions(name), tools=tools)
        for name in agent_names(setup.workload)
    }

    async def ask(name: str, inputs: list[str]) -> str:
        return str((await agents[name].run(inputs[0] if len(inputs) == 1 else inputs)).output)

    async with client():
        yield Peer(
            lambda run: orchestrate(setup.workload, run, ask, lambda text: ask("agent0", [text]))
        )


if __name__ == "__main__":
    main(open_peer)
