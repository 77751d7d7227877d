"""The metrics, as Prometheus reads them from a client that runs no actor."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from callboard import CallboardError
from callboard._operations.metrics import exposition
from callboard.bus.base import BusError
from callboard.bus.simulated import Broker, Faults
from callboard.contracts.events.assignment import ModelAnswered
from callboard.contracts.messages import Submit
from callboard.contracts.models import ModelFault
from support.model_server import HANG, echo
from support.world import World, until, virtual

TEAM = {"agents": {"a": {"instructions": "a"}}, "silence": 8}
DOWN = ModelFault("transient", "HTTP 503")


async def scrape(world):
    """After the next heartbeat. Gives a function that sums the series with some labels."""
    for process in world.processes:
        if not process.task.done():
            await process.host.presence.beat(process.host._loads)
    text = (await exposition(world.service)).decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert {sample.labels["team"] for sample in samples} == {world.name}
    assert len({(s.name, *s.labels.items()) for s in samples}) == len(samples)

    def total(name, **labels):
        named = [s for s in samples if s.name == f"callboard_{name}"]
        values = [s.value for s in named if labels.items() <= s.labels.items()]
        return sum(values) if values else None

    return total


async def test_a_task_is_counted_with_its_tokens_and_cost_on_every_bus(bus):
    async with World(TEAM, bus=bus) as world:
        assert (await scrape(world))("tasks_total", flow="main", status="failed") == 0
        usage = (await world.run()).usage
        await until(lambda: not world.processes[0].host.busy)
        total = await scrape(world)

    assert total("tasks_total") == total("tasks_total", flow="main", status="completed") == 1
    assert total("model_calls_total", agent="a", outcome="answered") == 1
    assert total("tokens_total", agent="a", direction="input") == usage.input_tokens > 0
    assert total("tokens_total", agent="a", direction="output") == usage.output_tokens > 0
    assert total("cost_usd_total", agent="a") == usage.usd > 0
    assert total("task_duration_seconds_bucket", le="+Inf") == 1
    assert (total("replicas", actor="a"), total("breaker_state", breaker="model:default")) == (1, 0)


@virtual
async def test_a_wait_for_a_person_shows_and_another_router_times_the_whole_task():
    async with World(TEAM | {"flows": {"main": [{"gate": "blocking"}, "a"]}}) as world:
        waiting = await world.run()
        assert (await scrape(world))("waiting_approvals") == 1

        await world.stop()
        await asyncio.sleep(100)
        await world.start()
        await world.approve(waiting)
        total = await scrape(world)

    assert (total("waiting_approvals"), total("tasks_total", flow="main")) == (0, 1)
    assert 100 <= total("task_duration_seconds_sum") < 120
    assert [total("task_duration_seconds_bucket", le=le) for le in ("60.0", "120.0")] == [0, 1]


@virtual
async def test_retries_and_an_open_breaker_show():
    team = TEAM | {"agents": {"a": {"instructions": "a", "retries": 2}}, "breaker": {"failures": 2}}
    async with World(team, lambda _: DOWN) as world:
        await world.run()
        total = await scrape(world)
        assert total("retries_total", agent="a", kind="model") == 2
        assert total("model_calls_total", outcome="failed") == 3

        await world.run()
        await asyncio.sleep(1)
        assert (await scrape(world))("breaker_state", breaker="agent:a") == 2


@virtual
async def test_a_missing_agent_shows_as_a_queue_with_no_replica():
    async with World(TEAM, start=False) as world:
        await world.start("router")
        await world.submit()
        await asyncio.sleep(1)
        total = await scrape(world)

    assert (total("queue_depth", actor="a"), total("replicas", actor="a")) == (1, 0)
    assert total("dead_letters", actor="a") == 0


@virtual
async def test_an_inbox_that_is_refused_does_not_spoil_the_scrape():
    async with World(TEAM) as world:
        depth = world.bus.depth

        async def refusing(actor, lane):
            if actor == "a":
                raise BusError("not_provisioned", "NATS has no such stream.")
            return await depth(actor, lane)

        world.bus.depth = refusing
        total = await scrape(world)

    assert (total("queue_depth", actor="a"), total("queue_depth", actor="router")) == (None, 0)


@virtual
async def test_the_names_of_unknown_flows_do_not_become_labels():
    async with World(TEAM) as world:
        for n in range(3):
            body = Submit("hi", flow=f"made-up-{n}")
            await world.signed.send(world.service.requests.message(f"t{n}", body, "a" * 32))
        await asyncio.sleep(1)

        assert (await scrape(world))("tasks_total", flow="(unknown)", status="failed") == 3
        assert b"made-up" not in await exposition(world.service)


@virtual
async def test_metrics_need_the_read_role():
    async with World(TEAM) as world:
        with pytest.raises(CallboardError, match="lacks the role 'read'"):
            await exposition(world.service_of("alice"))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
@virtual
async def test_duplicates_replays_and_a_takeover_count_nothing_twice(seed):
    faults = Faults(delay=0.3, duplicate=0.5, reorder=0.2, lost_ack=0.2, early_redelivery=0.2)
    team = TEAM | {"agents": {"a": {"instructions": "a"}, "b": {"instructions": "b"}}}
    team["flows"] = {"main": ["a", "b"]}

    def script(request):
        return HANG if stalling and request["messages"][0]["content"] == "b" else echo(request)

    stalling = True
    async with World(team, script, broker=Broker(seed, faults)) as world:
        tasks = [await world.submit() for _ in range(5)]
        await asyncio.sleep(20)  # Long enough for a heartbeat to tell of all that `a` did.
        await world.stop()
        stalling = False
        await world.start()
        await world.start()
        results = [await world.result(task) for task in tasks]
        await asyncio.sleep(40)
        total = await scrape(world)
        answers = [await world.events(task.id, ModelAnswered) for task in tasks]
        records = [await world.record(task.id) for task in tasks]

    entries = [entry for r in records for journal in r.journals.values() for entry in journal]
    assert total("tasks_total") == total("task_duration_seconds_count") == 5
    assert total("model_calls_total", outcome="answered") == sum(map(len, answers)) == 10
    assert total("model_calls_total", agent="a", replica="r0") == 5
    assert total("takeovers_total") == sum(entry.takeover for entry in entries) >= 5
    assert total("tokens_total", direction="input") == sum(r.usage.input_tokens for r in results)
    assert total("cost_usd_total") == pytest.approx(sum(r.usage.usd for r in results))
