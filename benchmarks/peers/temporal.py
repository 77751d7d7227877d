"""Temporal: one workflow for each run, one activity for each model or tool call."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker

from benchmarks.harness import Peer, Setup, main
from benchmarks.peers import model_client
from benchmarks.peers.temporal_workflow import Team
from benchmarks.workloads import lookup

QUEUE = "benchmark"
ACTIVITIES = [activity.defn(each) for each in (model_client.ask, model_client.think, lookup)]


@asynccontextmanager
async def open_peer(setup: Setup) -> AsyncIterator[Peer]:
    client = await Client.connect(setup.address)

    async def run(id: str) -> str:
        arguments = [setup.workload, id]
        return str(await client.execute_workflow(Team.run, args=arguments, id=id, task_queue=QUEUE))

    async def finish(id: str) -> str:
        """Wait for the result, since the server retries the activities."""
        return str(await client.get_workflow_handle(id).result())

    worker = Worker(client, task_queue=QUEUE, workflows=[Team], activities=ACTIVITIES)
    async with model_client.client(), worker:
        yield Peer(run, finish)


if __name__ == "__main__":
    main(open_peer)
