"""Temporal's workflow, in a module of its own because the sandbox loads it again for every run."""

from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from benchmarks.workloads import orchestrate, tool_loop

# It must exceed the slowest model call, and is also how soon a dead worker is noticed.
TIMEOUT = timedelta(seconds=10)


def step(name: str) -> Any:
    async def call(*args: Any) -> Any:
        return await workflow.execute_activity(name, args=args, start_to_close_timeout=TIMEOUT)

    return call


@workflow.defn
class Team:
    @workflow.run
    async def run(self, workload: str, run: str) -> str:
        tool_agent = partial(tool_loop, step("think"), step("lookup"))
        return await orchestrate(workload, run, step("ask"), tool_agent)
