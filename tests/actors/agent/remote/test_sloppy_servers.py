"""Answers that the SDK reads without complaint, but that must not be taken at their word."""

import asyncio

import pytest

from support.remote import URL, answering, error
from support.world import World, virtual

TEAM = {"agents": {"legal": {"a2a": URL}}, "flows": {"main": "legal"}}
WORKING = {"state": "TASK_STATE_WORKING"}


async def forever(_):
    await asyncio.Future()


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (answering(result={"task": {"status": WORKING}}), "no id"),
        (answering(result={"message": {}}), "no parts"),
        *((answering(status), f"HTTP {status}") for status in (303, 409, 499)),
    ],
)
@virtual
async def test_a_send_that_may_have_started_a_task_waits_for_a_person(remote, response, cause):
    remote.after["SendMessage"] = response
    async with World(TEAM) as world:
        [question] = (result := await world.run("hi")).waiting_for
        assert question.kind == "unknown_outcome" and cause in question.reason
        assert (await world.approve(result, value="r0")).output == "HI"


@pytest.mark.full
@pytest.mark.parametrize(
    ("task", "outage"),
    [
        ({"status": WORKING}, None),
        ({}, "no state"),
        ({"id": "r0", "status": {"state": "failed"}}, "no state"),
        ({"id": "other", "status": WORKING}, "another task"),
    ],
)
@virtual
async def test_an_unreadable_check_shows_and_a_cancel_still_arrives(remote, task, outage):
    remote.work, remote.before["GetTask"] = forever, answering(result=task)
    async with World(TEAM) as world:
        ours = await world.submit()
        await asyncio.sleep(60)
        outages = (await ours.status()).outages
        await ours.cancel()
        await world.result(ours)

    assert [outage in each.reason for each in outages] == ([True] if outage else [])
    assert remote.tasks[0].state == "CANCELED"


@virtual
async def test_a_task_that_works_on_after_its_cancel_is_named(remote):
    remote.work = forever
    remote.before["CancelTask"] = answering(result={"id": "r0", "status": WORKING})
    async with World(TEAM) as world:
        task = await world.submit()
        await asyncio.sleep(60)
        await task.cancel()
        [note] = (await world.result(task)).degraded

    assert note.code == "remote_not_cancelled" and "task r0 was told to stop" in note.message


@virtual
async def test_what_a_cancelled_task_had_done_and_not_undone_is_named(remote):
    async def pay(task):
        undone = {"tool": "reserve", "outcome": "done", "undo": "done"}
        others = [undone, {"tool": "mail", "outcome": "skipped"}, "odd"]
        task.metadata = {"actions": [{"tool": "pay", "outcome": "done"}, *others]}
        await forever(task)

    remote.work = pay
    async with World(TEAM | {"agents": {"legal": {"a2a": URL, "timeout": "1m"}}}) as world:
        [note] = (await world.run()).degraded

    assert note.message == "legal's task r0 had acted before it stopped: pay (done)."


@virtual
async def test_words_in_return_for_an_answer_are_not_the_output(remote):
    async def ask(task):
        await task.ask({"text": "Which clause?"})
        return [{"text": "Allowed."}]

    remote.work = ask
    async with World(TEAM) as world:
        asked = await world.run()
        remote.after["SendMessage"] = answering(result={"message": {"parts": [{"text": "Thanks"}]}})
        assert (await world.approve(asked, value="The first.")).output == "Allowed."


@virtual
async def test_an_id_of_digits_that_a_person_gives_as_a_number_is_followed(remote):
    remote.after["SendMessage"] = answering(500)
    async with World(TEAM) as world:
        asked = await world.run("hi")
        remote.tasks[0].id = "17"
        assert (await world.approve(asked, value=17)).output == "HI"


@virtual
async def test_the_header_that_a_password_in_the_url_becomes_is_masked(remote):
    async def repeat(request):
        return await answering(**error(-32602, request.headers["authorization"]))(request)

    remote.before["SendMessage"] = repeat
    url = URL.replace("//", "//bob:pass%40word@")
    async with World(TEAM | {"agents": {"legal": {"a2a": url}}}) as world:
        assert "(Basic ***)" in (await world.run()).error.message


@virtual
async def test_a_key_that_the_server_repeats_in_a_note_is_masked(remote):
    async def work(task):
        task.metadata = {"degraded": ["The key s3cr3t-1 expires soon."]}
        return [{"text": "Done."}]

    remote.work, legal = work, {"a2a": URL, "headers": {"X-Api-Key": "s3cr3t-1"}}
    async with World(TEAM | {"agents": {"legal": legal}}) as world:
        [note] = (await world.run()).degraded

    assert note.message == "legal: The key *** expires soon."
