"""What the inbox is told: every waiting question, who closed one, and a refusal of an edit."""

import asyncio

import pytest

from callboard import CallboardError
from callboard.actors.router.turn import RouterTurn
from support.gateway import Gateway, refusal
from support.model_server import calls
from support.world import World, virtual

GATED = {"agents": {"a": {"instructions": "A"}}, "flows": {"main": [{"gate": "blocking"}]}}
CHECKED = {
    "tools": {
        "pay": {"python": "tools.py:pay", "effect": "once", "approval": ["checker", "human"]}
    },
    "agents": {"clerk": {"instructions": "A", "tools": ["pay"]}, "checker": {"instructions": "B"}},
    "flows": {"main": ["clerk"]},
}


def script(request):
    if request["messages"][0]["content"].startswith("B"):
        return '{"approve": true, "reason": "Fine."}'
    return "done" if request["messages"][-1]["role"] == "tool" else calls(("pay", {"cents": 5}))


@pytest.mark.full
@pytest.mark.parametrize("approved_by", [("checker",), ()], ids=["named", "earlier release"])
async def test_an_edit_after_a_reviewers_approval_is_refused_to_whoever_made_it(
    tmp_path, monkeypatch, approved_by
):
    def ask_unnamed(*arguments, approved_by, **details):
        return ask(*arguments, **details)

    if not approved_by:
        ask = RouterTurn.ask
        monkeypatch.setattr(RouterTurn, "ask", ask_unnamed)
        monkeypatch.setattr("callboard._tasks.handle.TAKE_UP_SECONDS", 60)
    (tmp_path / "tools.py").write_text('def pay(cents: int):\n    """Pay."""')
    async with Gateway(tmp_path, CHECKED, script) as gateway:
        [question] = (await gateway.run(id="t")).waiting_for
        edit = {"decision": "approve", "value": {"cents": 500}}
        reply = await gateway.http("boss").post("/v1/approvals/t", json=edit)

        assert refusal(reply) == (400, "bad_decision") and "cannot be edited" in reply.text
        assert question.approved_by == approved_by
        assert await gateway.client.approvals() == [question]
        [action] = (await (await gateway.client.approve("t")).result()).actions
        assert (action.arguments, action.outcome) == ({"cents": 5}, "done")


async def test_a_closing_names_the_first_decision_whether_or_not_a_router_runs(tmp_path, bus):
    async def closings():
        reply = await gateway.http("boss").get("/console/api/inbox/closings", params={"id": ids})
        return [
            each and (each["decision"], each["by"], "is_pending" in each) for each in reply.json()
        ]

    async with Gateway(tmp_path, GATED, bus=bus) as gateway:
        ids = [(await gateway.run(id=id)).waiting_for[0].id for id in "abcd"]
        await (await gateway.client.approve("a", {"total": 5.0}, reason="Less")).result()
    async with Gateway(tmp_path, bus=bus, actors=False) as gateway:
        await gateway.http("boss").post("/v1/approvals/b", json={"decision": "reject"})
        for id in "bc":
            await gateway.client.cancel(id)

        assert await closings() == [
            ("approve", "operator", False),
            ("reject", "boss", True),
            ("cancel", "operator", True),
            None,
        ]
        page = (await gateway.http("boss").get("/console/api/inbox")).json()
        assert ([each["task"] for each in page["questions"]], page["total"]) == (["d"], 1)
        approved = """operator approved it, with the value '{"total":5.0}', for the reason 'Less'"""
        said = {"a": approved, ids[0]: approved, "b": "boss rejected it", "c": "operator cancelled"}
        for id, words in said.items():
            with pytest.raises(CallboardError, match=words):
                await gateway.client.approve(id)


@pytest.mark.full
@virtual
async def test_the_oldest_of_over_a_thousand_waiting_tasks_is_still_listed():
    async with World(GATED) as world:
        client = world.client
        await world.run(id="oldest")
        tasks = [await client.submit(number) for number in range(1000)]
        await asyncio.gather(*(task.result() for task in tasks))

        questions = await client._service.listing.questions()
        assert (len(questions), questions[0].task) == (1001, "oldest")
