"""Questions go to a person, by elicitation, and only where the identity may approve."""

import mcp_types as types
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard._serve.mcp.forms import decision_of, form_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Question
from support.mcp_clients import (
    APPROVE,
    CURRENT,
    EARLIER,
    Person,
    Wire,
    bank,
    called,
    connected,
    next_with,
    only_task,
    paid,
    replica,
    task_in,
    words_of,
)


def filled(**content):
    return {"action": "accept", "content": content}


def question_of(kind, **fields):
    facts = {"id": "q", "task": "t", "step": "s", "question": "?", "asked_at": 0.0}
    return Question(kind=kind, **facts | fields)


@pytest.mark.full
async def test_a_person_approves_edits_and_answers_in_one_call(tmp_path, revision):
    edit = filled(decision="approve", value='{"order": 9}')
    person = Person(APPROVE, filled(decision="approve", value="{"), edit, filled(answer="red"))
    async with (
        bank(tmp_path) as gateway,
        connected(gateway, "operator", revision, person) as client,
    ):
        task = await called(client, "teller", input="refund 1, refund 2, ask")

    assert (task["output"], paid(tmp_path)) == ("paid 1, paid 9, red", ["1", "9"])
    assert "May teller call refund?" in person.forms[0].message
    assert '"order": 1' in person.forms[0].message
    assert "not accepted: The value must be JSON" in person.forms[2].message


@pytest.mark.full
async def test_questions_that_are_open_at_once_are_each_decided(tmp_path, revision):
    person = Person(APPROVE, APPROVE)
    async with (
        bank(tmp_path) as gateway,
        connected(gateway, "operator", revision, person) as client,
    ):
        assert (await called(client, "both", input=""))["output"] == ["paid 1", "paid 2"]


@pytest.mark.full
async def test_declining_rejects_and_whatever_is_no_decision_leaves_it_open(tmp_path, revision):
    person = Person({"action": "cancel"}, *[filled()] * 3, {"action": "decline"})
    async with (
        bank(tmp_path) as gateway,
        connected(gateway, "operator", revision, person) as client,
    ):
        dismissed = await called(client, "teller", input="refund 1")
        untouched = await called(client, "get_task", id=dismissed["id"])
        declined = await called(client, "get_task", id=dismissed["id"])

    assert (dismissed["status"], untouched["status"], person.replies) == ("waiting", "waiting", [])
    assert ([each["outcome"] for each in declined["actions"]], paid(tmp_path)) == (["rejected"], [])


@pytest.mark.full
async def test_a_submitter_is_sent_no_form_and_an_approver_is(tmp_path, revision):
    alice, boss = Person(APPROVE), Person(filled(decision="approve", value="public"))
    async with (
        bank(tmp_path) as gateway,
        connected(gateway, "alice", revision, alice) as submitter,
        connected(gateway, "boss", revision, boss) as approver,
    ):
        waiting = await submitter.call_tool("gated", {"input": "plan"})
        id = waiting.structured_content["id"]
        await called(approver, "get_task", id=id)
        fetched = await called(submitter, "get_task", id=id)

    assert alice.forms == [] and "waits for a person" in words_of(waiting)
    assert "secret" not in waiting.model_dump_json() and "secret plan" in boss.forms[0].message
    assert fetched["output"] == "public"


@pytest.mark.full
async def test_a_question_that_is_too_large_for_a_form_waits(tmp_path):
    async with bank(tmp_path) as gateway, connected(gateway, person=Person(APPROVE)) as client:
        assert (await called(client, "gated", input="x" * 100_000))["status"] == "waiting"


@pytest.mark.full
async def test_no_argument_and_no_unasked_reply_decides(tmp_path, revision):
    async with bank(tmp_path) as gateway:
        wire = await Wire(gateway.http(), revision).start()
        task = task_in(await wire.call("teller", {"input": "refund 1"}))
        [question] = task["waiting_for"]
        replies = {question["id"]: APPROVE, question["step"]: APPROVE}
        state = f'{{"task": "{task["id"]}", "asked": {{"teller": "{question["id"]}"}}}}'
        for tool, arguments in ("teller", {"input": "refund 1"}), ("get_task", {"id": task["id"]}):
            await wire.call(tool, arguments | APPROVE["content"])
            await wire.call(tool, arguments | {"inputResponses": replies, "requestState": state})
            await wire.call(tool, arguments, inputResponses=replies)
            await wire.call(tool, arguments, inputResponses=replies, requestState=state)
        unasked = await wire.post({"id": question["id"], "result": APPROVE})

        assert unasked.status_code == 400
        assert (await (await only_task(gateway)).result()).status == "waiting"


async def test_request_state_holds_on_any_replica_for_its_own_identity_and_call(tmp_path, bus):
    async with bank(tmp_path, bus) as gateway, replica(gateway) as other:
        wire, arguments = Wire(gateway.http(), CURRENT, forms=True), {"input": "refund 1"}
        asked = (await wire.call("teller", arguments))["result"]
        reply = {"inputResponses": {"teller": APPROVE}, "requestState": asked["requestState"]}
        refused = [
            await wire.call("teller", arguments, other.http(n), **reply) for n in ("boss", "alice")
        ]
        refused.append(await wire.call("teller", {"input": "refund 2"}, **reply))
        assert [each["error"]["code"] for each in refused] == [types.INVALID_PARAMS] * 3

        twice = [await wire.call("teller", arguments, other.http(), **reply) for _ in range(2)]

    assert [task_in(each)["output"] for each in twice] == ["paid 1"] * 2 and paid(tmp_path) == ["1"]


async def test_an_earlier_clients_answer_may_reach_another_replica(tmp_path, bus):
    async with bank(tmp_path, bus) as gateway, replica(gateway) as other:
        wire = await Wire(gateway.http(), EARLIER, forms=True).start()
        async with wire.calling("teller", {"input": "refund 1"}) as messages:
            id = (await next_with(messages, "elicitation/create"))["id"]
            sent = [("boss", APPROVE), ("alice", APPROVE), ("operator", filled())]
            sent.append(("operator", APPROVE))
            replies = [await wire.post({"id": id, "result": r}, other.http(n)) for n, r in sent]
            *_, last = [each async for each in messages]

    assert [each.status_code for each in replies] == [400, 400, 400, 202]
    assert (task_in(last)["output"], paid(tmp_path)) == ("paid 1", ["1"])


@pytest.mark.full
async def test_an_earlier_clients_form_outlasts_its_call(tmp_path):
    async with bank(tmp_path) as gateway, replica(gateway) as other:
        wire = await Wire(other.http(), EARLIER, forms=True).start()
        async with wire.calling("teller", {"input": "refund 1"}) as messages:
            id = (await next_with(messages, "elicitation/create"))["id"]
            other.app.state.closing.set()
            *_, last = [each async for each in messages]

        await wire.post({"id": id, "result": APPROVE}, gateway.http())

        assert task_in(last)["status"] == "waiting"
        assert (await (await only_task(gateway)).result()).output == "paid 1"


@pytest.mark.parametrize(
    ("step", "reply", "decision"),
    [
        ("s", filled(decision="done", value="ok"), ("approve", "ok")),
        ("s", filled(decision="try again"), ("retry",)),
        ("undo pay", filled(decision="not done"), ("retry",)),
        ("s", {"action": "decline"}, None),
    ],
)
def test_an_unknown_outcome_is_settled_only_by_a_choice(step, reply, decision):
    question = question_of("unknown_outcome", step=step, tool="pay")

    made = decision_of(question, types.ElicitResult(**reply))

    assert (made and made[: len(decision)]) == decision


def test_a_form_shows_what_would_hide_or_reorder_its_text():
    form = form_of(question_of("tool", arguments={"to": "\u202eevil"}, reason="a\x1b[2Kb"))

    assert "\\u202eevil" in form.message and "a\\x1b[2Kb" in form.message


_VALUES = st.sampled_from(["approve", "reject", "done", "", "{}", True, 1, None, ["approve"]])


@given(
    st.sampled_from(["tool", "gate", "unknown_outcome"]),
    st.sampled_from(["accept", "decline", "cancel"]),
    st.dictionaries(st.sampled_from(["decision", "value", "reason", "valeu"]), _VALUES),
)
def test_only_an_accepted_form_with_the_first_choice_approves(kind, action, content):
    question = question_of(kind)
    fields = form_of(question).requested_schema["properties"]
    try:
        made = decision_of(question, types.ElicitResult(action=action, content=content))
    except CallboardError as error:
        assert (error.code, action) == ("bad_decision", "accept")
        return

    if made and made.verdict == "approve":
        assert (action, content["decision"]) == ("accept", fields["decision"]["enum"][0])
        assert content.get("valeu") in (None, "")
