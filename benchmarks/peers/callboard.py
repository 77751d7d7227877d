"""callboard, through its public API and with its defaults: one task for each run."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.harness import Peer, Setup, main
from benchmarks.workloads import act, agent_names, instructions, model_calls, parse, prompt
from callboard import Agent, Context, Model, Team, Tool
from callboard.steps import Join, parallel


async def lookup(key: str, context: Context) -> str:
    """Look up a record."""
    return await act(key, context.idempotency_key)


def build(setup: Setup) -> Team:
    kind, model = parse(setup.workload)[0], Model("stub")
    tool = Tool("lookup", python=lookup, effect=setup.options.get("effect", "read"))
    agents = [
        Agent(
            name,
            model=model,
            instructions=instructions(name),
            tools=[tool] if kind == "tool" else [],
            max_steps=model_calls(setup.workload) if kind == "tool" else None,
            concurrency=setup.options.get("concurrency"),
        )
        for name in agent_names(setup.workload)
    ]
    flow = parallel(agents[:-1], join=Join(merge=agents[-1])) if kind == "fan" else agents
    return Team("benchmark", agents=agents, flows={"main": flow})


class Takeovers(logging.Handler):
    """Counts takeovers, from the line that the runtime logs for each."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += record.getMessage().startswith("Took over")


@asynccontextmanager
async def open_peer(setup: Setup) -> AsyncIterator[Peer]:
    takeovers = Takeovers()
    logging.getLogger("callboard").addHandler(takeovers)
    async with build(setup).start() as client:

        async def run(id: str) -> str:
            result = await (await client.submit(prompt(id), id=id)).result()
            return str(result.error or result.degraded or result.output)

        async def finish(id: str) -> str | None:
            """Wait for the result, since the actors take up what was left."""
            result = await client.task(id).result()
            if [question.kind for question in result.waiting_for] == ["unknown_outcome"]:
                return None
            return str(result.error or result.output)

        yield Peer(run, finish, lambda: {"takeovers": takeovers.count})


if __name__ == "__main__":
    main(open_peer)
