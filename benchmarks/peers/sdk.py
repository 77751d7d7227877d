"""No framework: the openai SDK, called from plain async code."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from benchmarks.harness import Peer, Setup, main
from benchmarks.peers.model_client import ask, client, think
from benchmarks.workloads import lookup, orchestrate, tool_loop


@asynccontextmanager
async def open_peer(setup: Setup) -> AsyncIterator[Peer]:
    async with client():
        tool_agent = partial(tool_loop, think, lookup)
        yield Peer(lambda run: orchestrate(setup.workload, run, ask, tool_agent))


if __name__ == "__main__":
    main(open_peer)
