"""The OpenAI Agents SDK on Chat Completions, orchestrated in code. It stores nothing."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

from benchmarks.harness import Peer, Setup, main
from benchmarks.peers.model_client import client
from benchmarks.workloads import agent_names, instructions, lookup, orchestrate, parse


@asynccontextmanager
async def open_peer(setup: Setup) -> AsyncIterator[Peer]:
    set_tracing_disabled(True)  # By default, traces are uploaded to OpenAI.
    model = OpenAIChatCompletionsModel("stub", client())
    tools = [function_tool(lookup)] if parse(setup.workload)[0] == "tool" else []
    agents = {
        name: Agent(name=name, instructions=instructions(name), model=model, tools=tools)
        for name in agent_names(setup.workload)
    }

    async def ask(name: str, inputs: list[str]) -> str:
        items = [{"role": "user", "content": text} for text in inputs]
        return str((await Runner.run(agents[name], items)).final_output)

    async with client():
        yield Peer(
            lambda run: orchestrate(setup.workload, run, ask, lambda text: ask("agent0", [text]))
        )


if __name__ == "__main__":
    main(open_peer)
