"""A2A: questions as `input-required`, their answers, and signals."""

import asyncio

import pytest
from a2a.utils.errors import InvalidParamsError

from callboard import CallboardError
from support.a2a_caller import (
    Peer,
    fault,
    message,
    output,
    questions,
    remark,
    rpc,
    shop,
    state,
)
from support.agui import paid

YES = {"decision": "approve"}


def about(task, **answer):
    return YES | answer | {"question": questions(task)[0]["id"]}


async def test_a_call_is_approved_with_an_edit_and_made_once(tmp_path, bus):
    async with shop(tmp_path, bus=bus) as gateway:
        peer = await Peer.of(gateway)
        task = await peer.send("refund 1")
        assert state(task) == "INPUT_REQUIRED" and "refund" in remark(task)
        assert questions(task) == (await gateway.http().get("/v1/approvals")).json()
        edit = about(task, value={"order": 2})

        for _ in range(2):
            done = await peer.send(edit, taskId=task["id"], messageId="yes")
            assert (state(done), paid(tmp_path)) == ("COMPLETED", ["2"])


@pytest.mark.full
async def test_only_a_well_formed_decision_decides(gateway, peer, tmp_path):
    task, other = await peer.send("refund 1"), await peer.send("refund 2")
    bad = [
        "yes",
        '{"decision": "approve"}',
        {},
        [YES],
        {"decision": "yes"},
        YES,
        about(task, decision="retry"),
        about(task, vaule={"order": 3}),
        about(task, value={"order": "x"}),
        about(task, decision="reject", value=1),
    ]
    for parts in [*([each] for each in bad), [YES, YES], [YES, b"file"]]:
        reply = await rpc(gateway, "SendMessage", message=message(*parts, taskId=task["id"]))
        assert fault(reply) == (200, -32602, "bad_decision"), parts
    with pytest.raises(InvalidParamsError, match="no open question"):
        await peer.send(YES | {"question": questions(other)[0]["id"]}, taskId=task["id"])
    with pytest.raises(InvalidParamsError, match="another `contextId`"):
        await peer.send(YES, taskId=task["id"], contextId=other["contextId"])

    no = about(task, decision="reject", reason="Too much")
    done = await peer.send("No.", no, taskId=task["id"], contextId=task["contextId"])
    assert "Too much" in output(done)[0]["text"] and paid(tmp_path) == []


@pytest.mark.full
async def test_one_who_may_not_decide_is_told_so_and_is_not_shown_what_a_gate_holds(gateway):
    alice, boss = await Peer.of(gateway, "alice"), await Peer.of(gateway, "boss")
    task = await alice.send("hi", skill="gated")
    assert task["metadata"]["may_decide"] is False and "someone who may decide" in remark(task)
    assert "You said" not in str(task) and "You said" in str(await boss.get(task["id"]))

    reply = await rpc(gateway, "SendMessage", "alice", message=message(YES, taskId=task["id"]))

    assert fault(reply) == (403, -32000, "forbidden")
    assert state(await boss.send(about(task), taskId=task["id"])) == "COMPLETED"


async def test_an_answer_sent_again_decides_no_later_question(tmp_path, bus):
    async with shop(tmp_path, bus=bus) as gateway:
        peer = await Peer.of(gateway)
        first = await peer.send("x", skill="twice")

        def approve():
            return peer.send(about(first), taskId=first["id"], messageId="yes")

        replies = [*await asyncio.gather(approve(), approve(), approve()), await approve()]

        assert {state(each) for each in replies} == {"INPUT_REQUIRED"}
        assert questions(replies[0]) == questions(replies[-1]) != questions(first)
        with pytest.raises(InvalidParamsError, match="Give each message its own"):
            await peer.send({"decision": "reject"}, taskId=first["id"], messageId="yes")
        with pytest.raises(InvalidParamsError, match="no open question"):
            await peer.send(YES | {"question": questions(first)[0]["id"]}, taskId=first["id"])


async def test_a_copy_that_was_slow_to_be_stored_decides_no_later_question(gateway):
    tasks, task = gateway.client._service, await gateway.run(flow="twice")
    later = await (await tasks.decide(task.id, "approve", key="k")).result()

    with pytest.raises(CallboardError, match="Nothing is open"):
        await tasks.decide(later.waiting_for[0].id, "approve", key="k")


@pytest.mark.full
async def test_text_answers_an_open_question_once(peer):
    task = await peer.send("Dress me", skill="ask")
    assert remark(task) == "Which size?"

    for _ in range(2):
        assert remark(await peer.send("42", taskId=task["id"], messageId="a")) == "Which colour?"

    assert output(await peer.send("red", taskId=task["id"])) == [{"text": "42 and red"}]


@pytest.mark.full
async def test_of_several_questions_an_answer_names_one(peer):
    task = await peer.send("x", skill="both")
    one, two = questions(task)
    with pytest.raises(InvalidParamsError, match="Name the question"):
        await peer.send(YES, taskId=task["id"])

    left = await peer.send(YES | {"question": two["id"]}, taskId=task["id"])

    assert questions(left) == [one]


@pytest.mark.full
async def test_a_task_that_is_queued_behind_a_question_shows_it(peer):
    first = await peer.send("refund 1")
    second = await peer.send("hello", contextId=first["contextId"])
    assert questions(second) == questions(first) == questions(await peer.get(second["id"]))
    with pytest.raises(InvalidParamsError, match="Name the question"):
        await peer.send(YES, taskId=second["id"])

    for _ in range(2):
        answer = YES | {"question": questions(first)[0]["id"]}
        done = await peer.send(answer, taskId=second["id"], messageId="yes")
        assert output(done) == [{"text": "You said: hello"}]


@pytest.mark.full
async def test_a_wait_for_a_signal_is_work_and_its_submitter_may_send_it(gateway):
    peer = await Peer.of(gateway, "alice")
    id = (await peer.send("x", skill="waits", wait=False))["id"]
    await gateway.client.task(id).result()
    task = await peer.get(id)
    assert (state(task), remark(task)) == ("WORKING", "It waits for a signal: paid.")
    with pytest.raises(InvalidParamsError, match="asks nothing now"):
        await (await Peer.of(gateway)).send("paid", taskId=id)

    for _ in range(2):
        done = await peer.send({"signal": "paid", "value": "in full"}, taskId=id, messageId="s")
        assert output(done) == [{"text": "in full"}]
