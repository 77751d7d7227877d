"""Lanes, parking, silence, cancel and purge."""

import asyncio

import pytest

from callboard import CallboardError, Context
from callboard.bus.simulated import Broker, Faults
from callboard.contracts import messages as m
from callboard.contracts.events.task import AlarmSet
from support.model_server import HANG, calls, echo
from support.wire import message, put, sealed
from support.world import World, by_agent, in_turn, until, user, virtual

SYSTEM = ("router", "synthesizer", "watchdog")
ONE = {"agents": {"a": {"instructions": "a", "concurrency": 1}}}
ASKING = {"agents": {"a": {"tools": ["ask_human"], "concurrency": 1, "timeout": 5}}}
ASK = in_turn(calls(("ask_human", {"question": "Well?"})), "done")


@virtual
async def test_a_parked_assignment_holds_no_slot_or_lease_and_can_wait_for_hours():
    async with World(ASKING, ASK) as world:
        results = [await world.run() for _ in range(3)]
        assert [result.status for result in results] == ["waiting"] * 3
        assert [await world.bus.depth("a", lane) for lane in ("work", "resume")] == [(0, 0)] * 2

        await world.stop()
        await asyncio.sleep(7200)
        await world.start()
        assert (await world.approve(results[0], "yes")).output == "done"


@pytest.mark.full
@virtual
async def test_a_task_that_only_waits_for_a_person_keeps_no_alarm():
    async with World(ASKING, ASK) as world:
        await world.run()
        await asyncio.sleep(1000)

        assert len(await world.events("task0", AlarmSet)) == 1
        assert await world.bus.depth("watchdog", "work") == (0, 0)


@virtual
async def test_work_that_was_begun_goes_before_new_work():
    async def script(request):
        await asyncio.sleep(1)
        return ASK(request) if user(request) == "first" else "done"

    async with World(ASKING, script) as world:
        first = await world.run("first")
        for n in range(9):
            await world.submit(f"later {n}")
        await world.approve(first, "yes")

        assert [user(request) for request in world.model.requests].index("first", 1) <= 3


@pytest.mark.full
@virtual
async def test_an_agent_that_is_silent_fails_its_assignment_but_a_busy_one_does_not():
    async def script(request):
        await asyncio.sleep(500)
        return "done"

    team = {"agents": {"a": {"concurrency": 1}, "gone": {}}, "flows": {"main": "a", "lost": "gone"}}
    async with World(team, script, start=False) as world:
        await world.start(*SYSTEM, "a")
        queued = [await world.submit() for _ in range(3)]
        began = world.bus.now()
        lost = await world.run(flow="lost")

        assert (lost.error.code, lost.error.step) == ("unavailable", "gone")
        assert 120 <= world.bus.now() - began < 125
        assert [(await world.result(task)).output for task in queued] == ["done"] * 3


@virtual
async def test_time_with_every_process_stopped_is_not_silence():
    async with World(ONE, start=False) as world:
        await world.start(*SYSTEM)
        task = await world.submit()
        await asyncio.sleep(1)
        await world.stop()
        await asyncio.sleep(3600)
        await world.start(*SYSTEM)
        await asyncio.sleep(60)
        await world.start("a")

        assert (await world.result(task)).status == "completed"


@virtual
async def test_a_cancel_reaches_a_busy_agent_and_one_that_has_not_begun():
    async with World(ONE, lambda _: HANG) as world:
        running, queued = await world.submit(), await world.submit()
        await until(lambda: world.model.requests)
        began = world.bus.now()
        for task in (queued, running):
            await task.cancel()
            assert (await world.result(task)).status == "cancelled"
        assert world.bus.now() - began < 1
        await asyncio.sleep(60)

        assert len(world.model.requests) == len(world.model.aborted) == 1


@pytest.mark.full
@pytest.mark.parametrize("seed", range(4))
@virtual
async def test_a_cancel_reaches_every_descendant_on_any_replica(seed):
    cleaned = []

    async def look():
        try:
            await asyncio.sleep(500)
        finally:
            cleaned.append("look")

    agents = {
        "first": {"instructions": "first"},
        "boss": {"instructions": "boss", "delegates": ["middle"], "tools": ["wire"]},
        "middle": {"instructions": "middle", "delegates": ["leaf"], "tools": ["look"]},
        "leaf": {"instructions": "leaf"},
    }
    tools = {
        "look": {"python": look, "effect": "read"},
        "wire": {"python": print_nothing, "approval": "human"},
    }
    script = by_agent(
        boss=calls(("middle", {"task": "x"}), ("wire", {})),
        middle=calls(("leaf", {"task": "y"}), ("look", {})),
        leaf=HANG,
    )
    team = {"agents": agents, "tools": tools, "flows": {"main": ["first", "boss"]}}
    async with World(team, script, broker=Broker(seed, Faults(delay=0.2))) as world:
        await world.start()
        task = await world.submit()
        await asyncio.sleep(5)
        assert len(await world.client.approvals()) == 1
        await task.cancel("Changed my mind.")
        await asyncio.sleep(1)

        assert (len(world.model.aborted), cleaned) == (1, ["look"])
        result = await world.result(task)
        assert (result.status, result.output, result.usage.model_calls) == (
            "cancelled",
            "first(go)",
            3,
        )
        assert [action.outcome for action in result.actions] == ["skipped"]
        assert await world.client.approvals() == []


def print_nothing():
    """A tool that does nothing."""


@virtual
async def test_a_cancel_does_not_abort_an_action_and_its_outcome_is_still_listed():
    async def pay(context: Context):
        await asyncio.sleep(60)
        return "paid"

    team = {"agents": {"a": {"tools": ["pay"]}}, "tools": {"pay": {"python": pay}}}
    async with World(team, in_turn(calls(("pay", {})), "done")) as world:
        task = await world.submit()
        await asyncio.sleep(1)
        await task.cancel()
        assert [action.outcome for action in (await world.result(task)).actions] == ["unknown"]

        await asyncio.sleep(60)
        assert [action.outcome for action in (await task.result()).actions] == ["done"]
        assert len(world.model.requests) == 1


@virtual
async def test_a_cancel_that_overtakes_its_task_stops_it_from_starting():
    async with World(ONE, start=False) as world:
        task = await world.submit()
        await task.cancel()
        [submission] = await world.bus.receive("router", "work", 1)
        await world.bus.postpone(submission, 5)
        await world.start()

        assert (await world.result(task)).status == "cancelled"
        assert world.model.requests == []


@virtual
async def test_a_submitter_cannot_cancel_anothers_task():
    async def script(request):
        await put(
            world, "router", sealed(world, "bob", message("bob", "router", m.Cancel())), "control"
        )
        await asyncio.sleep(5)
        return echo(request)

    async with World(ONE, script) as world:
        task = await world.submit(by="alice")
        with pytest.raises(CallboardError, match="lacks the role"):
            await world.client_of("bob").cancel(task.id)

        assert (await world.result(task)).status == "completed"


@virtual
async def test_a_deadline_stops_calls_even_with_the_router_down():
    async with World({**ONE, "deadline": 30}, lambda _: HANG, start=False) as world:
        router = await world.start(*SYSTEM)
        await world.start("a")
        task = await world.submit()
        await until(lambda: world.model.requests)
        await router.stop()
        await asyncio.sleep(31)
        assert len(world.model.aborted) == 1

        await world.start(*SYSTEM)
        assert (await world.result(task)).error.code == "deadline"


async def test_late_duplicates_cannot_start_a_purged_task_again(bus):
    async with World(ONE, bus=bus, start=False) as world:
        task = await world.submit("x" * 100_000)
        [submission] = await world.bus.peek("router", "work", 1)
        await world.start(*SYSTEM)
        await until(lambda: world.bus.peek("a", "work", 1))
        await world.start("a")
        await world.result(task)
        await world.client.purge(task.id)
        small = message("router", "a", m.Assign("again", 9), step="0-0-a0")
        await put(world, "a", sealed(world, "router", small))
        await put(world, "router", submission)
        await put(
            world, "router", sealed(world, "operator", message("operator", "router", m.Submit("x")))
        )

        assert (await world.run("next")).status == "completed"
        assert len(world.model.requests) == 2
        assert await world.bus.read("journal.router.task0.task") == []
        assert await world.bus.read("journal.a.task0.0-0-a0") == []
        with pytest.raises(CallboardError, match="purged"):
            await world.client.submit("x", id=task.id)


@virtual
async def test_a_task_that_the_router_opens_between_two_looks_is_not_unknown(monkeypatch):
    async with World(ONE, start=False) as world:
        submission = message("operator", "router", m.Submit("go"), task="t")
        await put(world, "router", sealed(world, "operator", submission))
        peek = world.bus.peek

        async def peek_too_late(*arguments):
            if not world.processes:
                await world.start()
                await until(lambda: world.signed.status("t"))
            return await peek(*arguments)

        monkeypatch.setattr(world.bus, "peek", peek_too_late)
        assert (await world.client.task("t").result()).output == "a(go)"
