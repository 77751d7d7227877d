"""DBOS on SQLite: one workflow for each run, one step for each model or tool call."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial

from dbos import DBOS, SetWorkflowID

from benchmarks import workloads
from benchmarks.harness import Peer, Setup, main
from benchmarks.peers import model_client

ask = DBOS.step()(model_client.ask)
think = DBOS.step()(model_client.think)
lookup = DBOS.step()(workloads.lookup)


@DBOS.workflow()
async def team(workload: str, run: str) -> str:
    tool_agent = partial(workloads.tool_loop, think, lookup)
    return await workloads.orchestrate(workload, run, ask, tool_agent)


async def finish(id: str) -> str:
    """Wait for the result, since `launch` recovers the workflows."""
    handle = await DBOS.retrieve_workflow_async(id)
    return str(await handle.get_result(polling_interval_sec=0.05))


@asynccontextmanager
async def open_peer(setup: Setup) -> AsyncIterator[Peer]:
    # DBOS leaves the journal mode as it finds it, and is faster in WAL.
    with closing(sqlite3.connect(setup.database)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")

    async def run(id: str) -> str:
        with SetWorkflowID(id):
            return await team(setup.workload, id)

    DBOS(
        config={
            "name": "benchmark",
            "system_database_url": f"sqlite:///{setup.database}",
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    async with model_client.client():
        DBOS.launch()
        try:
            yield Peer(run, finish)
        finally:
            DBOS.destroy()


if __name__ == "__main__":
    main(open_peer)
