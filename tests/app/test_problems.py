"""Health and metrics name each problem within 15 s, with a cure, and then clear."""

import asyncio

import pytest

from callboard._operations.health import absent_agents, health_of, holdups
from callboard._operations.metrics import exposition
from callboard.bus.simulated import EPOCH
from callboard.contracts.models import ModelFault
from callboard.contracts.routing import journal_subject
from callboard.contracts.schedules import SCHEDULE, SCHEDULE_PREFIX
from support.model_server import HANG, echo
from support.processes import SYSTEM
from support.world import TENANTS, World, virtual

TEAM = {"agents": {"a": {"instructions": "a", "retries": 0}}}
PATIENT = TEAM | {"breaker": {"max_wait": "10m"}}
DOWN = ModelFault("transient", "HTTP 503", cause="down")
NO_CREDIT = ModelFault("exhausted", "The account is out of credit.")
WRONG_KEY = ModelFault("rejected", "That key is not valid.", cause="denied")


@pytest.fixture(autouse=True)
def real_heartbeats(monkeypatch):
    monkeypatch.setattr(World, "slow_heartbeats", False)


async def problems_soon(world):
    """Gives the problems after 10 s, which leaves a page 5 s to poll. Metrics must agree."""
    await asyncio.sleep(10)
    health, text = await health_of(world.service), (await exposition(world.service)).decode()
    series = [line for line in text.splitlines() if line.startswith("callboard_problem{")]
    assert len(series) == len(health.problems)
    for each in health.problems:
        assert any(f'kind="{each.kind}",subject="{each.subject}"' in line for line in series)
    assert health.ok == (not series)
    assert f'callboard_healthy{{team="test"}} {float(health.ok)}' in text
    return {(each.kind, each.subject): each for each in health.problems}


@virtual
async def test_an_only_replica_that_died_holding_work():
    async with World(TEAM, lambda _: HANG, start=False) as world:
        await world.start(*SYSTEM)
        agent, task = await world.start("a"), await world.submit()
        assert await problems_soon(world) == {}

        await agent.stop()
        [(key, problem)] = (await problems_soon(world)).items()
        assert key == ("no_replica", "a") and "`callboard actor a`" in problem.cure
        assert [p.kind for p in await absent_agents(world.service, task._handle)] == ["no_replica"]

        world.model.script = echo
        await world.start("a")
        assert await problems_soon(world) == {}


@pytest.mark.parametrize("team", [TEAM, PATIENT], ids=["failing", "waiting"])
@virtual
async def test_a_refused_key(team):
    async with World(team, lambda _: WRONG_KEY) as world:
        await world.submit()
        problem = (await problems_soon(world))["key_refused", "model:default"]
        assert "That key is not valid." in problem.cause and "restart a" in problem.cure

        world.model.script = echo
        assert (await world.run()).status == "completed"
        await asyncio.sleep(10)
        assert await problems_soon(world) == {}


@pytest.mark.full
@virtual
async def test_an_empty_account_and_then_its_half_open_breaker():
    async with World(TEAM, lambda _: NO_CREDIT) as world:
        await world.run()
        problem = (await problems_soon(world))["breaker", "model:default"]
        assert "is open" in problem.cause and "out of credit" in problem.cause

        world.model.script = echo
        await asyncio.sleep(3600)
        problem = (await problems_soon(world))["breaker", "model:default"]
        assert "is half-open" in problem.cause and "submit a task" in problem.cure

        await world.run()
        assert await problems_soon(world) == {}


@virtual
async def test_the_work_that_waits_out_an_outage():
    async with World(PATIENT, lambda _: DOWN) as world:
        tasks = [await world.submit() for _ in range(8)]
        problem = (await problems_soon(world))["outage", "model:default"]
        assert "8 tasks ('task" in problem.cause and "HTTP 503" in problem.cause
        assert problem.until - problem.since == pytest.approx(600)

        world.model.script = echo
        assert {(await world.result(task)).status for task in tasks} == {"completed"}
        assert await problems_soon(world) == {}


async def renamed(world, **options):
    """Gives a task that has work for `a`, in a team that now calls it `b`."""
    before = await world.start(*SYSTEM)
    task = await world.submit(**options)
    await asyncio.sleep(1)
    await before.stop()
    earlier = world.definition
    world.edit({"agents": {"b": {"instructions": "b"}}})
    await world.start(*SYSTEM)
    return task, earlier


@pytest.mark.parametrize("cure", ["run the earlier team", "cancel"])
@virtual
async def test_a_task_that_waits_for_a_renamed_agent(cure):
    async with World(TEAM, start=False) as world:
        task, earlier = await renamed(world)
        [(key, problem)] = (await problems_soon(world)).items()
        assert key == ("agent_removed", "a") and "task 'task0'" in problem.cause
        assert await absent_agents(world.service, task._handle) == [problem]

        if cure == "cancel":
            await task.cancel()
        else:
            world.spawn("a", definition=earlier)
        assert await problems_soon(world) == {}


@pytest.mark.full
@virtual
async def test_one_tenants_errors_are_named_in_health_and_not_in_metrics():
    tenant = TENANTS[0]
    async with World(TEAM, lambda _: DOWN) as world:
        for _ in range(8):
            await world.run(by=tenant)
        found = await problems_soon(world)
        assert {kind for kind, _ in found} == {"tenant_breaker"}
        assert f"tenant '{tenant}'" in found["tenant_breaker", "model:default"].cause
        assert tenant not in (await exposition(world.service)).decode()

        await asyncio.sleep(400)
        assert await problems_soon(world) == {}, "a tenant that has left is no problem"


@virtual
async def test_a_tenant_is_told_only_of_its_own_task_and_by_its_own_name():
    ours, theirs = TENANTS[:2]
    async with World(PATIENT, lambda _: DOWN) as world:
        task = await world.submit(by=ours, id="mine")
        await world.submit(by=theirs, id="secret")
        assert "2 tasks" in (await problems_soon(world))["outage", "model:default"].cause

        record = await world.record(task._handle.full_id)
        [problem] = await holdups(world.service_of(ours), record)
        assert problem.cause == "model:default is awaited by task 'mine'. HTTP 503"


SCHEDULED = TEAM | {"schedules": {"often": {"cron": "* * * * *"}, "rare": {"cron": "0 3 * * *"}}}


@virtual
async def test_a_schedule_that_no_router_keeps_when_it_is_due():
    async with World(SCHEDULED) as world:
        await asyncio.sleep(60)
        assert await problems_soon(world) == {}
        await world.stop()
        assert await problems_soon(world) == {}

        await asyncio.sleep(120)
        [(key, problem)] = (await problems_soon(world)).items()
        assert (key, problem.since) == (("schedule", "often"), EPOCH + 120)
        assert "08:02:00Z" in problem.cause and "`callboard actor router`" in problem.cure

        await world.start()
        assert await problems_soon(world) == {}


@virtual
async def test_a_schedule_whose_journal_is_damaged():
    async with World(SCHEDULED) as world:
        assert await problems_soon(world) == {}
        log = world.broker.logs[journal_subject("router", f"{SCHEDULE_PREFIX}rare", SCHEDULE)]
        log[-1] = log[-1]._replace(data=log[-1].data.replace(b"0 3 *", b"0 4 *"))

        assert "cannot be read" in (await problems_soon(world))["schedule", "rare"].cause
