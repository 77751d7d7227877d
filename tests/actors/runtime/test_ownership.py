"""Duplicates, takeovers and superseded owners."""

import asyncio

from msgspec.structs import replace

from callboard.bus.simulated import Broker, Faults
from callboard.contracts.events.assignment import ModelAnswered, ModelSettled
from callboard.contracts.messages import Overdue
from support.model_server import HANG, calls, echo
from support.wire import crash_before, put
from support.world import World, by_agent, in_turn, system, this_process, until, virtual

ONE = {"agents": {"a": {"instructions": "a"}}}
CHAIN = {"agents": {n: {"instructions": n} for n in "abc"}, "flows": {"main": list("abc")}}
SYSTEM = ("router", "synthesizer", "watchdog")


def slowly(seconds):
    async def script(request):
        await asyncio.sleep(seconds)
        return echo(request)

    return script


@virtual
async def test_every_message_sent_twice_is_acted_on_once():
    def pay():
        paid.append(1)

    paid = []
    team = {"agents": {"a": {"tools": ["pay"]}}, "tools": {"pay": {"python": pay}}}
    broker = Broker(1, Faults(duplicate=1))
    async with World(team, in_turn(calls(("pay", {})), "done"), broker=broker) as world:
        await world.start()
        result = await world.run()
        await asyncio.sleep(30)

        assert (result.output, paid, len(world.model.requests)) == ("done", [1], 2)


@virtual
async def test_a_second_copy_does_not_take_over_from_the_first():
    async with World(ONE, slowly(20), start=False) as world:
        await world.start(*SYSTEM)
        task = await world.submit()
        await until(lambda: world.bus.peek("a", "work", 1))
        [assignment] = await world.bus.peek("a", "work", 1)
        await put(world, "a", assignment)
        # Delivered once before, so that its count alone would make it look like a redelivery.
        await world.bus.postpone((await world.bus.receive("a", "work", 1))[0], 5)
        await world.start("a")

        assert (await world.result(task)).output == "a(go)"
        assert len(world.model.requests) == 1
        assert not [e for e in (await world.record(task.id)).journals["a", "0-0-a0"] if e.takeover]
        assert await world.bus.peek("a", "work", 9) == []


@virtual
async def test_a_kill_during_a_call_repeats_only_that_call():
    async with World(CHAIN, by_agent(b=HANG)) as world:
        task = await world.submit()
        await until(lambda: len(world.model.requests) == 2)
        await world.stop()
        world.model.script = echo
        await world.start()

        assert (await world.result(task)).output == "c(b(a(go)))"
        assert [system(request) for request in world.model.requests] == list("abbc")


@virtual
async def test_an_answer_that_was_stored_but_not_sent_is_sent_and_not_bought_again():
    async with World(ONE, start=False) as world:
        await world.start(*SYSTEM)
        crash_before(await world.start("a"), "send")
        task = await world.submit()
        await until(lambda: world.processes[1].bus.dead)
        await world.start("a")

        assert (await world.result(task)).output == "a(go)"
        assert len(world.model.requests) == 1


@virtual
async def test_a_resent_message_has_the_same_id_and_is_dropped():
    team = {**CHAIN, "budget": {"tokens": 9000}}
    async with World(team, slowly(20), start=False) as world:
        await world.start("a", "b", "c")
        router = await world.start(*SYSTEM)
        crash_before(router, "ack", lambda delivery: b'"borrow"' in delivery.data)
        task = await world.submit()
        await until(lambda: router.bus.dead)
        await world.start(*SYSTEM)

        assert (await world.result(task)).output == "c(b(a(go)))"
        entries = (await world.record(task.id)).journals["a", "0-0-0-a0"]
        assert [entry.heard.kind for entry in entries if entry.heard] == ["assign", "loan"]


@virtual
async def test_a_status_that_was_not_written_is_written_on_redelivery():
    async with World(ONE, start=False) as world:
        first = await world.start()
        crash_before(first, "put_status", lambda status: status.label == "completed")
        task = await world.submit()
        await until(lambda: first.bus.dead)
        await world.start()
        await asyncio.sleep(10)

        assert (await task.status()).status == "completed"


async def pause_in_first_call(world, then):
    """The first replica is paused in its call for 20 s, and another takes over."""

    async def script(request):
        if len(world.model.requests) > 1:
            return await then(request)
        this_process.get().bus.pause(20)
        await asyncio.sleep(1)
        return calls(("look", {}))

    world.model.script = script
    await world.start(*SYSTEM)
    await world.start("a")
    task = await world.submit()
    await until(lambda: world.model.requests)
    return task, await world.start("a")


def looking(looks):
    tools = {"look": {"python": lambda: looks.append(1), "effect": "read"}}
    return {"agents": {"a": {"instructions": "a", "tools": ["look"]}}, "tools": tools}


@virtual
async def test_a_superseded_owner_records_its_usage_and_starts_nothing():
    looks = []
    async with World(looking(looks), start=False) as world:
        task, _ = await pause_in_first_call(world, slowly(60))
        result = await world.result(task)

        assert (result.output, looks, result.usage.model_calls) == ("a(go)", [], 2)
        assert len(await world.events(task.id, ModelSettled)) == 1
        assert len(await world.events(task.id, ModelAnswered)) == 1


@virtual
async def test_a_superseded_owner_does_not_acknowledge_the_new_owners_message():
    async with World(looking([]), start=False) as world:
        task, second = await pause_in_first_call(world, slowly(60))
        await asyncio.sleep(30)
        await second.stop()

        assert (await world.result(task)).output == "a(go)"


@virtual
async def test_a_process_paused_before_it_starts_a_call_looks_again_first():
    async with World(ONE, start=False) as world:
        await world.start(*SYSTEM)
        first = await world.start("a")
        append = first.bus.append

        async def append_then_pause(*arguments):
            position = await append(*arguments)
            first.bus.pause(20)
            await first.bus.breathe()
            return position

        first.bus.append = append_then_pause
        task = await world.submit()
        await asyncio.sleep(1)
        await world.start("a")
        await world.result(task)
        await asyncio.sleep(30)

        assert len(world.model.requests) == 1


@virtual
async def test_a_process_paused_again_while_it_looks_looks_once_more():
    async with World(ONE, start=False) as world:
        await world.start(*SYSTEM)
        first = await world.start("a")
        append, read = first.bus.append, first.bus.read

        async def read_then_pause(subject, *arguments):
            records = await read(subject, *arguments)
            if subject.startswith("journal."):  # It also looks for the task's tombstone.
                first.bus.read = read
                first.bus.pause(20)
                await first.bus.breathe()
            return records

        async def slow_append(*arguments):
            position = await append(*arguments)
            await asyncio.sleep(2)
            first.bus.read = read_then_pause
            return position

        first.bus.append = slow_append
        task = await world.submit()
        await asyncio.sleep(3)
        await world.start("a")
        await world.result(task)
        await asyncio.sleep(30)

        assert len(world.model.requests) == 1


@virtual
async def test_a_lease_that_lapses_and_comes_back_repeats_nothing():
    async with World(ONE, slowly(30), broker=Broker(0, Faults(early_redelivery=0.7))) as world:
        assert (await world.run()).output == "a(go)"
        assert len(world.model.requests) == 1


@virtual
async def test_work_that_kills_its_process_fails_and_the_lane_moves_on():
    def poison(text):
        if text == "poison":
            this_process.get().bus.kill()
        return text

    async with World({"agents": {"a": {"python": poison, "concurrency": 1}}}, start=False) as world:
        await world.start(*SYSTEM)
        waiting = asyncio.ensure_future((await world.submit("poison")).result())
        while not waiting.done() and len(world.processes) < 20:
            await asyncio.wait(
                [world.spawn("a").task, waiting], return_when=asyncio.FIRST_COMPLETED
            )

        assert waiting.result().error.code == "crashed"
        assert (await world.run("fine")).output == "fine"


@virtual
async def test_takeovers_with_progress_between_them_are_not_crashes():
    died = set()

    def script(request):
        round = len(request["messages"])
        if round not in died:
            died.add(round)
            this_process.get().bus.kill()
        return "done" if len(died) == 9 else calls(("look", {"n": round}))

    tools = {"look": {"python": lambda n: n, "effect": "read"}}
    async with World(
        {"agents": {"a": {"tools": ["look"]}}, "tools": tools}, script, start=False
    ) as world:
        await world.start(*SYSTEM)
        waiting = asyncio.ensure_future((await world.submit()).result())
        while not waiting.done():
            await asyncio.wait(
                [world.spawn("a").task, waiting], return_when=asyncio.FIRST_COMPLETED
            )

        assert waiting.result().output == "done"


@virtual
async def test_a_replica_with_a_stale_cache_does_not_ignore_a_message():
    async with World(CHAIN, slowly(10), start=False) as world:
        await world.start("a", "b", "c", "watchdog")
        stale = await world.start("router")
        task = await world.submit()
        await asyncio.sleep(1)
        stale.bus.pause(15)
        other = await world.start("router")
        await asyncio.sleep(14)
        await other.stop()

        assert (await world.result(task)).output == "c(b(a(go)))"


@virtual
async def test_a_stalled_holder_does_not_act_on_a_message_that_another_has_ignored():
    """Nothing would deliver it again, so a crash would lose whatever that turn was to send."""
    team = ONE | {"deadline": 60, "flows": {"main": [{"gate": "blocking"}]}}
    async with World(team, start=False) as world:
        stalled = await world.start("router")
        task = await world.submit(session="chat")
        assert (await task.result()).status == "waiting"
        [alarm] = await world.bus.peek("watchdog", "work", 1)
        alarm = await world.signed.open_message(alarm, "watchdog")
        outdated = {"sender": "watchdog", "receiver": "router", "body": Overdue(1)}
        admit = stalled.host.signed.open_message

        async def after_a_stall(*arguments):
            stalled.bus.pause(61)
            await stalled.bus.breathe()
            return await admit(*arguments)

        stalled.host.signed.open_message = after_a_stall
        crash_before(stalled, "send")
        await world.signed.send(replace(alarm, id="watchdog/outdated", **outdated))
        await asyncio.sleep(1)
        await world.start("router")
        await asyncio.sleep(61)
        await stalled.stop()
        await world.start("watchdog")
        following = await world.submit(session="chat")
        await asyncio.sleep(20)

        assert (await task.status()).error.code == "deadline"
        assert (await following.status()).status == "waiting"  # The session has heard of the end.
