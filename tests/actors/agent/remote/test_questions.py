"""A remote agent's questions in our inbox, and a cancel on its way to the remote agent."""

import asyncio
import uuid

import pytest

from callboard import Agent
from callboard.contracts.events import task as t
from support.remote import URL, answering, error
from support.world import World, until, virtual

TEAM = {"agents": {"legal": {"a2a": URL}}}
REFUND = {"id": "q1", "kind": "tool", "question": "May clerk call refund?", "tool": "refund"}


def asking(*parts):
    async def work(task):
        return [await task.ask(*parts)]

    return work


async def endless(_):
    await asyncio.Future()


def notes(result):
    return [note.message for note in result.degraded if note.code == "remote_not_cancelled"]


@pytest.mark.full
@virtual
async def test_a_question_waits_in_our_inbox_for_a_day_and_its_answer_goes_back(remote):
    remote.work = asking({"text": "Which court?"})
    async with World({"agents": {"legal": {"a2a": URL, "timeout": 30}}}) as world:
        task = await world.submit(id="t")
        [question] = (asked := await world.result(task)).waiting_for
        assert (question.question, question.agent) == ("Which court?", "legal")
        for _ in range(300):
            await asyncio.sleep(0.7)
            assert (await task.status()).waiting_for == [question]
        await world.stop()
        await asyncio.sleep(86400)
        await world.start()

        assert (await world.approve(asked, "Lyon")).output == "Lyon"
        assert len(await world.events("t", t.QuestionAsked)) == 1


@virtual
async def test_a_server_that_is_slow_to_move_on_is_not_answered_twice(remote):
    async def work(task):
        task.set("INPUT_REQUIRED", {"text": "Sure?"})
        await task.replies.get()
        await asyncio.sleep(20)
        return [await task.ask({"text": "Sure?"})]

    remote.work = work
    async with World(TEAM) as world:
        first = await world.run()
        before = asyncio.get_running_loop().time()
        second = await world.approve(first, "yes")
        assert asyncio.get_running_loop().time() - before >= 20
        assert (await world.approve(second, "really")).output == "really"


@virtual
async def test_an_answer_that_has_no_effect_is_asked_for_again(remote):
    async def work(task):
        task.set("INPUT_REQUIRED", {"text": "Sure?"})
        await asyncio.Future()

    remote.work = work
    async with World(TEAM) as world:
        again = await world.approve(await world.run(), "yes")

    assert "has had no effect" in again.waiting_for[0].reason


@pytest.mark.full
@virtual
async def test_a_question_that_is_answered_at_the_other_end_leaves_our_inbox(remote):
    async def work(task):
        await task.ask({"text": "Which court?"})
        await asyncio.sleep(600)
        return [{"text": "Done."}]

    remote.work = work
    async with World(TEAM) as world:
        task = await world.submit()
        assert (await world.result(task)).status == "waiting"
        remote.tasks[0].replies.put_nowait(None)
        await asyncio.sleep(30)

        assert (await task.status()).status == "running" and not await world.client.approvals()
        assert (await world.result(task)).output == "Done."


async def test_run_and_resume_look_whether_it_was_answered_there(
    remote, bus, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    remote.work = asking({"text": "Which court?"})
    team = Agent(f"t{uuid.uuid4().hex}", a2a=URL).team
    assert (await team.run("go", id="t", bus=bus)).status == "waiting"
    remote.tasks[0].replies.put_nowait({"text": "Lyon"})

    async with team.connect(bus) as client:
        await until(client._service.listing.unfinished)
        assert (await client.task("t").result()).status == "waiting"
    assert (await team.run("go", id="t", bus=bus)).output == "Lyon"


@pytest.mark.parametrize("decision", ["approve", "reject"])
@virtual
async def test_another_teams_approval_keeps_its_kind_and_gets_a_decision(remote, decision):
    asked = REFUND | {"arguments": {"amount": 5}, "schema": {"pattern": "("}}
    remote.work = asking({"text": "May it?"}, {"data": {"question": asked}})
    async with World(TEAM) as world:
        [question] = (waiting := await world.run()).waiting_for
        result = await getattr(world, decision)(waiting)

    assert (question.kind, question.arguments, question.schema) == ("tool", {"amount": 5}, None)
    assert "The remote agent legal asks" in question.reason
    assert result.output == {"decision": decision, "reason": "", "question": "q1"}


@virtual
async def test_an_answer_that_is_refused_is_asked_for_again_with_the_cause(remote):
    remote.work = asking({"data": {"question": REFUND}})
    async with World(TEAM) as world:
        waiting = await world.run()
        remote.before["SendMessage"] = answering(**error(-32602, "You lack the role"))
        again = await world.approve(waiting)
        assert "You lack the role" in again.waiting_for[0].reason
        result = await world.reject(again)

    assert (result.error.code, remote.tasks[0].state) == ("remote_refused", "CANCELED")


@pytest.mark.full
@virtual
async def test_an_answer_that_is_given_during_an_outage_is_sent_after_it(remote):
    remote.work = asking({"text": "Which court?"})
    async with World(TEAM) as world:
        task = await world.submit()
        waiting = await world.result(task)
        remote.is_down = True
        await world.client.approve(waiting.waiting_for[0].id, "Lyon")
        await asyncio.sleep(1000)
        remote.is_down = False

        assert (await world.result(task)).output == "Lyon"


@virtual
async def test_a_question_that_is_rejected_cancels_the_remote_task(remote):
    remote.work = asking({"text": "Which court?"})
    async with World(TEAM) as world:
        result = await world.reject(await world.run(), "No idea.")

    assert (result.error.code, remote.tasks[0].state) == ("rejected", "CANCELED")


@pytest.mark.full
@pytest.mark.parametrize("after", [1, 100], ids=["during a check", "between checks"])
@pytest.mark.parametrize("how", ["cancel", "deadline", "timeout", "race"])
@virtual
async def test_however_the_step_is_stopped_the_remote_task_is_cancelled(remote, how, after):
    remote.work = endless
    agent = {"a2a": URL} | ({"timeout": after} if how == "timeout" else {})
    race = {"parallel": ["legal", {"sleep": after}], "join": {"first": True}}
    flows = {"main": race if how == "race" else "legal"}
    async with World({"agents": {"legal": agent}, "flows": flows}) as world:
        task = await world.submit(deadline=after if how == "deadline" else None)
        await asyncio.sleep(after)
        if how == "cancel":
            await task.cancel()
        result = await world.result(task)

    assert remote.tasks[0].state == "CANCELED" and not notes(result)
    assert asyncio.get_running_loop().time() < after + 3


@virtual
async def test_a_cancel_during_the_send_follows_it(remote):
    async def slowly(_):
        await asyncio.sleep(20)

    remote.work, remote.after["SendMessage"] = endless, slowly
    async with World(TEAM) as world:
        task = await world.submit()
        await until(lambda: remote.tasks)
        await task.cancel()
        await until(lambda: remote.tasks[0].state == "CANCELED")


@pytest.mark.full
@pytest.mark.parametrize(("down", "state"), [(200, "CANCELED"), (2000, "WORKING")])
@virtual
async def test_a_cancel_outlasts_an_outage_and_a_kill_and_the_result_says_so(remote, down, state):
    remote.work = endless
    async with World(TEAM) as world:
        task = await world.submit()
        await asyncio.sleep(30)
        remote.is_down = True
        await task.cancel()
        [note] = notes(await world.result(task))
        assert "task r0 could not be cancelled at once" in note
        await world.stop()
        await world.start()
        await asyncio.sleep(down)
        remote.is_down = False
        await asyncio.sleep(100)
        last = notes(await task.status())[-1]

    assert remote.tasks[0].state == state
    assert ("may still be running" in last) == (state == "WORKING")


@virtual
async def test_a_step_that_times_out_does_not_wait_for_a_cancel_that_fails(remote):
    remote.work, remote.before["CancelTask"] = endless, answering(503)
    async with World({"agents": {"legal": {"a2a": URL, "timeout": 30}}}) as world:
        result = await world.run()
        assert asyncio.get_running_loop().time() < 40
        assert result.error.code == "timeout" and notes(result)

        del remote.before["CancelTask"]
        await until(lambda: remote.tasks[0].state == "CANCELED")


@pytest.mark.full
@virtual
async def test_a_cancel_that_comes_too_late_says_that_the_work_was_done(remote):
    remote.work = endless
    async with World(TEAM) as world:
        task = await world.submit()
        await asyncio.sleep(100)
        remote.tasks[0].set("COMPLETED")
        await task.cancel()
        result = await world.result(task)

    assert notes(result) == ["legal's task r0 had completed before it could be cancelled."]
