"""Random nested flows give what a plain recursive interpreter gives, whatever is killed."""

import asyncio
import random
from collections import Counter

import pytest

from callboard.bus.simulated import Broker, Faults
from support.flows import AGENTS, KINDS, TASK_INPUT, Interpreter, RandomFlow, decide, summary
from support.marks import only_in_full
from support.world import World, virtual

BATCH = 25
CALM_SEEDS, STORMY_SEEDS = range(200), range(200, 275)
STORM = Faults(delay=0.2, duplicate=0.05, reorder=0.2, lost_ack=0.02, crash=0.004)


def batch(first):
    flows = {seed: RandomFlow(seed) for seed in range(first, first + BATCH)}
    bodies = {name: body for flow in flows.values() for name, body in flow.flows.items()}
    return flows, {"agents": AGENTS, "flows": bodies}


async def check(world, seed, flow):
    task = await world.submit(TASK_INPUT, flow=flow.main, id=f"seed{seed}")
    while (result := await task.result()).status == "waiting":
        await decide(world.client, random.Random(seed).choice(result.waiting_for))
    assert summary(result) == Interpreter(flow).outcome(), f"seed {seed}: {flow.flows}"


def test_the_seeds_reach_every_kind_of_step_and_every_ending():
    flows = [RandomFlow(seed) for seed in CALM_SEEDS]
    outcomes = [Interpreter(flow).outcome() for flow in flows]

    assert set(sum((flow.used for flow in flows), Counter())) == {*KINDS, "flow"}
    assert sum(status == "completed" for status, _, _ in outcomes) > len(flows) / 2
    errors = {error[0] for status, error, _ in outcomes if status == "failed"}
    assert errors >= {"agent_error", "conflict", "no_route", "rejected", "timeout", "too_few"}
    notes = {code for _, _, degraded in outcomes for _, code in degraded}
    assert notes >= {"agent_error", "cancelled", "loop_exhausted", "timeout"}


@pytest.mark.full
@pytest.mark.parametrize("first", [0, *only_in_full(CALM_SEEDS[BATCH::BATCH])])
@virtual
async def test_a_random_flow_gives_what_the_interpreter_gives(first):
    flows, team = batch(first)
    async with World(team) as world:
        await asyncio.gather(*(check(world, seed, flow) for seed, flow in flows.items()))


@pytest.mark.full
@pytest.mark.parametrize("first", STORMY_SEEDS[::BATCH])
@virtual
async def test_a_random_flow_gives_the_same_while_processes_are_killed(first, monkeypatch):
    # At this rate of kills, the agent that never answers would be blamed for them.
    monkeypatch.setattr("callboard.actors.agent.agent.MAX_CRASHES", 1000)
    flows, team = batch(first)
    async with World(team, broker=Broker(first, STORM), start=False) as world:

        async def keep_alive():
            while True:
                process = world.spawn()
                await asyncio.wait([process.task])
                await process.stop()

        async with asyncio.TaskGroup() as group:
            replicas = [group.create_task(keep_alive()) for _ in range(2)]
            await asyncio.gather(*(check(world, seed, flow) for seed, flow in flows.items()))
            for replica in replicas:
                replica.cancel()

        assert len(world.processes) > 5
