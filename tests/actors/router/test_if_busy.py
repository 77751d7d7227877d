"""What a task does when its session has unfinished ones, and approvals that time out."""

import asyncio

import pytest

from callboard import CallboardError
from callboard.contracts.messages import Submit
from callboard.contracts.session_messages import Enqueue, StepAside
from support.chats import Shop, held_back, last_prompt, obedient, said
from support.world import World, until, virtual

AGENTS = {"a": {"history": {"turns": 9, "tools": True}}}


def send(world, text, if_busy=None, **options):
    return world.submit(text, session="chat", if_busy=if_busy, **options)


async def run(world, text, if_busy=None, **options):
    return await world.result(await send(world, text, if_busy, **options))


async def turns(world):
    await run(world, "Recall.", "overtake")
    return said(last_prompt(world))[:-1]


async def refusal(submitting):
    with pytest.raises(CallboardError) as raised:
        await submitting
    return raised.value.code


async def test_reject_refuses_while_a_task_is_unfinished_and_stores_nothing(bus):
    async with World(Shop().team(AGENTS), obedient, bus=bus) as world:
        waiting = await run(world, "refund 1", "reject", id="first")
        assert await refusal(send(world, "Hello.", "reject", id="second")) == "session_busy"
        assert (await run(world, "refund 1", "reject", id="first")).status == "waiting"
        await world.approve(waiting)

        assert (await run(world, "Hello.", "reject", id="second")).status == "completed"
        assert await turns(world) == ["refund 1", "Hello."]


async def test_of_submissions_that_race_with_reject_one_is_taken(bus):
    async with World(Shop().team(AGENTS), obedient, bus=bus) as world:
        sent = (send(world, "refund 1", "reject", id=f"t{n}") for n in range(5))
        outcomes = await asyncio.gather(*sent, return_exceptions=True)
        assert sorted(getattr(each, "code", "") for each in outcomes) == ["", *["session_busy"] * 4]


@pytest.mark.parametrize("later", ["cancelled", "overtook"])
@virtual
async def test_reject_sees_a_task_behind_a_later_one_that_has_ended(later):
    async with World(Shop().team(AGENTS), obedient) as world:
        await run(world, "refund 1")
        task = await send(world, "Hello.", "overtake" if later == "overtook" else None)
        await asyncio.sleep(1)
        await task.cancel()
        await asyncio.sleep(1)
        assert await refusal(send(world, "Again.", "reject")) == "session_busy"


@virtual
async def test_the_router_refuses_a_submission_that_no_client_checked():
    async with World(Shop().team(AGENTS), obedient) as world:
        await run(world, "refund 1")
        request = Submit("Hello.", session="chat", if_busy="reject")
        await world.signed.send(world.service.requests.message("raw", request, "0" * 32))

        assert (await world.result(world.client.task("raw"))).error.code == "session_busy"
        assert await turns(world) == []


async def test_interrupt_cancels_what_runs_waits_or_is_queued_and_keeps_it_in_order(bus):
    shop = Shop()
    async with World(shop.team(AGENTS), obedient, bus=bus) as world:
        tasks = [await send(world, "pay 1, linger 99"), await send(world, "pay 2")]
        await shop.lingering.wait()
        tasks.append(await send(world, "refund 3", "interrupt"))
        assert (await world.result(tasks[-1])).status == "waiting"
        last = await run(world, "Never mind.", "interrupt")

        assert [(await task.status()).status for task in tasks] == ["cancelled"] * 3
        assert (last.status, shop.paid) == ("completed", ["1"])
        assert said(last_prompt(world)) == ["pay 1, linger 99", "pay 2", "refund 3", "Never mind."]
        assert "receipt-1" in said(last_prompt(world), "tool")
        assert "Outcome: not run" in str(said(last_prompt(world), "assistant"))


async def test_an_overtaken_approval_completes_later_and_enters_the_history(bus):
    shop = Shop()
    async with World(shop.team(AGENTS), obedient, bus=bus) as world:
        await run(world, "Hello.")
        waiting = await run(world, "refund 1")
        assert (await run(world, "Meanwhile?", "overtake")).status == "completed"
        await world.stop()
        await world.start()

        assert ((await world.approve(waiting)).status, shop.paid) == ("completed", ["1"])
        assert said(last_prompt(world)) == ["Hello.", "refund 1"]
        assert await turns(world) == ["Hello.", "Meanwhile?", "refund 1"]


@virtual
async def test_overtake_waits_for_a_task_that_is_working():
    async with World(Shop().team(AGENTS), obedient) as world:
        await send(world, "linger 60, refund 1")
        began = world.bus.now()
        assert (await run(world, "Hello.", "overtake")).status == "completed"
        assert 60 < world.bus.now() - began < 61


@pytest.mark.full
@pytest.mark.parametrize("then", ["goes on", "is cancelled"])
@virtual
async def test_an_overtaken_task_does_nothing_until_it_has_the_turn_again(then):
    shop = Shop()
    async with World(shop.team(AGENTS), obedient) as world:
        waiting = await run(world, "refund 1")
        await send(world, "linger 60", "overtake")
        await shop.lingering.wait()
        queued = await send(world, "pay 2")
        task = await world.client.approve(waiting.id)
        await asyncio.sleep(30)
        assert (shop.paid, (await task.status()).status) == ([], "running")
        if then == "is cancelled":
            await task.cancel()
        result = await world.result(task)
        await world.result(queued)

        assert shop.paid == (["1", "2"] if then == "goes on" else ["2"])
        assert result.actions[0].outcome == ("done" if then == "goes on" else "skipped")


@virtual
async def test_a_queued_task_waits_for_an_overtaken_one_and_is_overtaken_with_it():
    async with World(Shop().team(AGENTS), obedient) as world:
        waiting = await run(world, "refund 1")
        before = await send(world, "Before.")
        await run(world, "Overtakes.", "overtake")
        after = await send(world, "After.")
        await asyncio.sleep(60)
        for task in (before, after):
            assert (await world.result(task)).waiting_for == waiting.waiting_for
        await world.approve(waiting)
        await world.result(after)

        assert await turns(world) == ["Overtakes.", "refund 1", "Before.", "After."]


@virtual
async def test_tasks_that_all_wait_give_way_to_whichever_is_decided():
    shop = Shop()
    async with World(shop.team(AGENTS), obedient) as world:
        first = await run(world, "refund 1, refund 3")
        second = await run(world, "refund 2")
        assert second.waiting_for == first.waiting_for
        third = await run(world, "refund 4", "overtake")
        first = await world.approve(first)
        assert (await world.approve(third)).status == "completed"
        assert (await world.approve(first)).status == "completed"
        assert shop.paid == ["1", "4", "3"]


@virtual
async def test_interrupt_reaches_a_task_that_has_been_overtaken():
    async with World(Shop().team(AGENTS), obedient) as world:
        waiting = await run(world, "refund 1")
        await run(world, "Meanwhile?", "overtake")
        await run(world, "Stop.", "interrupt")

        assert (await world.client.task(waiting.id).status()).status == "cancelled"
        assert said(last_prompt(world)) == ["Meanwhile?", "refund 1", "Stop."]


@virtual
async def test_a_stranger_cannot_interrupt_a_session():
    async with World(Shop().team(AGENTS), obedient) as world:
        waiting = await run(world, "refund 1", by="alice")
        assert (await run(world, "Mine.", "interrupt", by="bob")).error.code == "forbidden"
        assert (await world.approve(waiting)).status == "completed"
        assert await turns(world) == ["refund 1"]


@pytest.mark.parametrize("options", [{"if_busy": "reject"}, {"if_busy": "wait", "session": "s"}])
@virtual
async def test_a_wrong_if_busy_is_refused(options):
    async with World(Shop().team(AGENTS)) as world:
        assert await refusal(world.submit("Hello.", **options)) == "bad_request"


@pytest.mark.parametrize("overtaken", [False, True])
@virtual
async def test_an_approval_that_times_out_is_a_rejection(overtaken):
    shop = Shop()
    async with World(shop.team(AGENTS, {"by": "human", "timeout": "20m"}), obedient) as world:
        task = await send(world, "refund 1")
        [question] = (await world.result(task)).waiting_for
        if overtaken:
            await run(world, "Meanwhile?", "overtake")
        await world.stop()
        await asyncio.sleep(1201)
        assert await refusal(world.client.approve(question.id)) == "already_decided"
        await world.start()
        async with asyncio.timeout(600):
            result = await world.result(task)

        assert question.expires_at == pytest.approx(question.asked_at + 1200)
        assert (result.status, result.actions[0].outcome, shop.paid) == (
            "completed",
            "rejected",
            [],
        )
        assert "nobody decided within 1200 s" in said(last_prompt(world), "tool")[0]


@virtual
async def test_an_approval_in_time_is_not_timed_out_later():
    shop = Shop()
    async with World(shop.team(AGENTS, {"by": "human", "timeout": 30}), obedient) as world:
        task = await world.client.approve((await run(world, "refund 1, linger 60")).id)
        await until(lambda: shop.paid)
        assert (await world.result(task)).degraded == []


@virtual
async def test_a_task_waits_for_an_overtaken_one_that_arrived_after_it():
    async with World(Shop().team(AGENTS), obedient) as world:
        with held_back(world, Enqueue, "first", "second"):
            for id, text, if_busy in (("first", "refund 1", None), ("second", "Hi.", "overtake")):
                await send(world, text, if_busy, id=id)
            last = await send(world, "After.")
            await asyncio.sleep(1)
        await asyncio.sleep(60)
        assert (await last.status()).status == "running"
        await world.client.approve("first")
        await world.result(last)

        assert await turns(world) == ["Hi.", "refund 1", "After."]


@pytest.mark.parametrize("between", ["is late", "is cancelled first"])
@virtual
async def test_an_interrupt_that_arrives_late_spares_what_was_submitted_after_it(between):
    async with World(Shop().team(AGENTS), obedient) as world:
        first = await run(world, "refund 1")
        with held_back(world, Enqueue, "between"):
            with held_back(world, Enqueue, "stop"):
                await send(world, "Stop.", "interrupt", id="stop")
                task = await send(world, "Between.", id="between")
                last = await send(world, "After.")
                if between == "is cancelled first":
                    await task.cancel()
                await asyncio.sleep(1)
            await asyncio.sleep(1)
        await asyncio.sleep(1)

        assert (await last.status()).status == "completed"
        assert (await world.client.task(first.id).status()).status == "cancelled"
        assert said(last_prompt(world))[:2] == ["refund 1", "Stop."]


@virtual
async def test_a_late_task_is_interrupted_by_one_that_has_been_interrupted_itself():
    async with World(Shop().team(AGENTS), obedient) as world:
        with held_back(world, Enqueue, "late"):
            late = await send(world, "refund 1", id="late")
            await send(world, "Stop.", "interrupt")
            last = await send(world, "No, stop.", "interrupt")
            await asyncio.sleep(1)
            await last.cancel()
            await asyncio.sleep(1)
        await asyncio.sleep(30)

        assert (await late.status()).status == "cancelled"


@pytest.mark.parametrize("then", ["approve", "cancel"])
@virtual
async def test_a_handoff_is_kept_when_its_task_moves_on_before_the_session_hears_it_step_aside(
    then,
):
    async with World(Shop().team({"a": {"handoffs": ["b"]}, "b": {}}), obedient) as world:
        await run(world, "a: to b, b: refund 1", id="first")
        with held_back(world, StepAside, "first", only_once=True):
            later = await send(world, "Who?", "overtake")
            await asyncio.sleep(1)
            await getattr(world.client, then)("first")
            await asyncio.sleep(1)

        assert (await world.result(later)).output == "b answers Who?"


@virtual
async def test_an_overtaken_task_that_is_cancelled_does_not_take_back_a_later_handoff():
    agents = {"a": {"handoffs": ["b"]}, "b": {"handoffs": ["a"]}}
    async with World(Shop().team(agents), obedient) as world:
        waiting = await run(world, "a: to b, b: refund 1")
        await run(world, "b: to a", "overtake")
        await world.client.cancel(waiting.id)

        assert (await run(world, "Who?")).output == "a answers Who?"


@virtual
async def test_reject_is_not_refused_for_a_later_task_that_reached_the_session_first():
    async with World(Shop().team(AGENTS), obedient) as world:
        with held_back(world, Enqueue, "first"):
            first = await send(world, "First.", "reject", id="first")
            await send(world, "Second.")
            await asyncio.sleep(1)

        assert (await world.result(first)).status == "completed"
        assert await turns(world) == ["First.", "Second."]
