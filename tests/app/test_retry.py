"""`Client.retry` repairs a failed task once, however often and by whichever id it is asked."""

import asyncio

import pytest

from callboard._tasks.retries import unrepaired
from callboard._tasks.submissions import Submission
from callboard.contracts.errors import CallboardError
from callboard.contracts.models import ModelFault
from support.model_server import echo
from support.world import World, system, virtual

TEAM = {
    "agents": {"a": {"instructions": "A"}, "b": {"instructions": "B"}},
    "flows": {"main": ["a", "b"]},
}


def break_b(world):
    refusal = ModelFault("model_rejected", "No.")
    world.model.script = lambda request: refusal if system(request) == "B" else echo(request)


async def refusal(work):
    with pytest.raises(CallboardError) as raised:
        await work
    return raised.value.code


async def test_callers_who_retry_at_once_share_one_fork_that_keeps_the_finished_steps(bus):
    async with World(TEAM, bus=bus) as world:
        break_b(world)
        assert (await world.run(id="t")).status == "failed"
        world.model.script = echo

        tasks = await asyncio.gather(*(world.client.retry("t") for _ in range(4)))
        assert (await world.result(tasks[0])).output == "B(A(go))"
        tasks.append(await world.client.retry("t"))

        assert {task.id for task in tasks} == {"t~retry1"}
        assert list(map(system, world.model.requests)) == ["A", "B", "B"]


@virtual
async def test_a_retry_keeps_the_tenant_priority_budget_and_batch_mark():
    async with World(TEAM) as world:
        break_b(world)
        options = {"tenant": "acme", "priority": "high", "budget": {"tokens": 9000}, "batch": True}
        await (await world.service.submit(Submission("go", "t", session="s", **options))).result()

        retried = await world.result(await world.client.retry("acme/t"))

        assert retried.id == "acme/t~retry1"
        asked = (await world.record(retried.id)).opened.request
        assert (asked.tenant, asked.priority, asked.budget.tokens) == ("acme", "high", 9000)
        assert (asked.batch, asked.session) == (True, "acme/s")


@virtual
async def test_attempts_are_numbered_in_one_series_whichever_of_them_is_named():
    async with World(TEAM) as world:
        break_b(world)
        await world.run(id="t")
        await world.run(id="lookalike~retry4")

        named = ["t", "t~retry1", "t", "t~retry1", "lookalike~retry4"]
        made = [(await world.result(await world.client.retry(id))).id for id in named]

        assert made == [*(f"t~retry{n}" for n in (1, 2, 3, 4)), "lookalike~retry4~retry1"]
        assert [each.id for each in await unrepaired(world.service, None, None)] == made[3:]


@virtual
async def test_a_repair_that_has_been_purged_is_not_made_again():
    async with World(TEAM) as world:
        break_b(world)
        await world.run(id="t")
        world.model.script = echo
        await world.result(await world.client.retry("t"))
        await world.client.purge("t~retry1")

        assert await refusal(world.client.retry("t")) == "purged"
        assert await unrepaired(world.service, None, None) == []


@virtual
async def test_only_a_failed_task_is_retried_and_only_by_an_approver():
    async with World(TEAM) as world:
        await world.run(id="done")
        break_b(world)
        await world.run(id="t", by="alice")

        assert await refusal(world.client.retry("done")) == "not_failed"
        assert await refusal(world.client.retry("nothing")) == "unknown_task"
        assert await refusal(world.client_of("alice").retry("t")) == "forbidden"


@virtual
async def test_a_retry_passes_over_an_unrelated_task_that_has_its_id():
    async with World(TEAM) as world:
        await world.run("unrelated", id="t~retry1")
        break_b(world)
        await world.run(id="t")
        world.model.script = echo

        assert [each.id for each in await unrepaired(world.service, None, None)] == ["t"]
        retried = await world.result(await world.client.retry("t"))
        assert (retried.id, retried.output) == ("t~retry2", "B(A(go))")
        assert (await world.client.retry("t")).id == "t~retry2"
