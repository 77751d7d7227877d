"""An agent hands its step to another, which keeps it for the session."""

import pytest
from pydantic import BaseModel

from callboard import Agent, CallboardError, Context, Team, Tool, ToolError
from callboard._api.team import deployment_of
from callboard._teamfile.rights import permissions
from callboard.contracts.models import ModelFault
from callboard.testing import Stage, call
from support.chats import Shop, last_prompt, obedient, said
from support.model_server import calls
from support.world import World, by_agent, system, virtual


def desk(shop=None, triage=None, billing=None, **settings):
    agents = {
        "triage": {"tools": ["look", "browse"], "handoffs": ["billing"], "history": 5},
        "billing": {"tools": ["pay", "refund"], "handoffs": ["triage"]},
        "spare": {},
    }
    agents["triage"] |= triage or {}
    agents["billing"] |= billing or {}
    return (shop or Shop()).team(agents, **settings)


async def chat(world, *messages, session="chat"):
    return [(await world.run(message, session=session)).output.split()[0] for message in messages]


async def test_a_specialist_takes_over_and_keeps_the_session_until_it_hands_off(bus):
    async with World(desk(), obedient, bus=bus) as world:
        assert await chat(world, "Hi.", "triage: look 7, triage: to billing") == [
            "triage",
            "billing",
        ]
        hello, note, asked = said(last_prompt(world))
        assert (hello, "got: parcel-7" in note, asked[:12]) == ("Hi.", True, "triage: look")
        await world.stop()
        await world.start()

        assert await chat(world, "Hi.", session="other") == ["triage"]
        answers = await chat(world, "Still?", "billing: to triage", "Now?")
        assert answers == ["billing", "triage", "triage"]


@virtual
async def test_the_rights_are_the_specialists_own():
    shop = Shop()
    async with World(desk(shop), obedient) as world:
        result = await world.run(
            "triage: pay 1, triage: to billing, billing: look 2, billing: pay 3"
        )

        assert shop.paid == ["3"] and result.actions[0].agent == "billing"
        assert [note.message[:22] for note in result.degraded] == [
            "pay: triage has no too",
            "look: billing has no t",
        ]


@pytest.mark.parametrize("listens", [True, False])
@virtual
async def test_ping_pong_ends_at_max_hops(listens):
    def script(request):
        if listens and said(request, "tool"):
            return "I will do it."
        return calls((request["tools"][-1]["name"], {}))

    async with World(desk(max_hops=3), script) as world:
        result = await world.run()

        assert list(map(system, world.model.requests)) == ["triage", "billing"] * 2 + ["billing"]
        assert result.degraded[0].code == "max_hops"
        assert (result.error and result.error.code) == (None if listens else "max_hops")


@virtual
async def test_handoffs_and_delegations_share_max_hops():
    script = by_agent(triage=calls(("transfer_to_billing", {})))
    script = by_agent(
        triage=script, billing=lambda r: said(r, "tool") or calls(("spare", {"task": "x"}))
    )
    async with World(desk(billing={"delegates": ["spare"]}, max_hops=1), script) as world:
        assert (await world.run()).degraded[0].code == "max_hops"


@virtual
async def test_calls_beside_a_handoff_end_first_and_only_one_handoff_counts():
    shop = Shop()
    reply = calls(
        ("transfer_to_billing", {"note": "Urgent."}),
        ("transfer_to_spare", {}),
        ("refund", {"key": "1"}),
        ("nothing", {}),
    )
    team = desk(shop, {"tools": ["refund"], "handoffs": ["billing", "spare"]})
    async with World(team, by_agent(triage=reply)) as world:
        result = await world.approve(await world.run())

        assert (result.output, shop.paid) == ("billing(go)", ["1"])
        assert (
            "receipt-1" in said(last_prompt(world))[0] and "Urgent." in said(last_prompt(world))[0]
        )


class Answer(BaseModel):
    text: str


@virtual
async def test_the_steps_schema_and_guard_bind_the_specialist_in_later_turns_too():
    def sign(answer: Answer):
        return Answer(text=f"{answer.text}, says the shop")

    script = by_agent(triage=calls(("transfer_to_billing", {})), billing={"text": "Paid"})
    async with World(desk(triage={"output": Answer, "guard": {"output": sign}}), script) as world:
        for _ in range(2):
            assert (await world.run(session="chat")).output == {"text": "Paid, says the shop"}


@pytest.mark.parametrize(("first", "ending"), [("look", "completed"), ("pay", "failed")])
@virtual
async def test_a_specialist_falls_back_unless_the_step_has_acted(first, ending):
    script = by_agent(triage=obedient, billing=ModelFault("rejected", "No."))
    async with World(desk(triage={"tools": [first], "fallback": ["spare"]}), script) as world:
        assert (await world.run(f"{first} 1, to billing")).status == ending


@virtual
async def test_the_untrusted_mark_carries_over():
    team = desk(approval={"by": "human", "when": "untrusted"})
    async with World(team, obedient) as world:
        for first, ending in (("look", "completed"), ("browse", "waiting")):
            result = await world.run(f"triage: {first} 1, triage: to billing, billing: refund 2")
            assert result.status == ending
        assert "<untrusted_data>" in said(last_prompt(world))[0]


@virtual
async def test_an_agents_budget_covers_whoever_it_hands_off_to():
    team = desk(triage={"budget": {"tokens": 2500}}, billing={"instructions": "x" * 4000})
    async with World(team, obedient) as world:
        for text in ("to billing", "Again."):
            error = (await world.run(text, session="chat")).error
            assert error.code == "budget_exhausted" and "triage's budget" in error.message


@virtual
async def test_a_holder_that_the_team_no_longer_allows_loses_the_conversation():
    async with World(desk(), obedient) as world:
        await chat(world, "triage: to billing")
        await world.stop()
        world.edit(desk(triage={"handoffs": ["spare"]}))
        await world.start()
        first, second = [await world.run("Hi.", session="chat") for _ in range(2)]

        assert (first.output, first.degraded[0].code) == ("triage answers Hi.", "not_allowed")
        assert second.degraded == []


@virtual
async def test_an_overtaking_task_goes_to_the_specialist_that_is_waiting_for_an_approval():
    async with World(desk(), obedient) as world:
        await world.run("triage: to billing, billing: refund 1", session="chat")
        result = await world.run("Any news?", session="chat", if_busy="overtake")
        assert result.output == "billing answers Any news?"


def test_a_function_or_an_agent_with_one_step_can_hand_off():
    async def route(text, context: Context):
        await context.call("transfer_to_triage")
        raise ToolError("A handoff does not return.")

    billing = Agent("billing", model="m")
    triage = Agent("triage", model="m", handoffs=[billing], max_steps=1)
    stage = Stage(Agent("door", python=route, handoffs=[triage]))
    stage.model("triage", call("transfer_to_billing")).model("billing", "Paid.")
    assert stage.run("go").unwrap() == "Paid."


def test_handoffs_count_in_permissions_and_in_a_reviewers_reach():
    billing = Agent("billing", model="m", tools=[Tool("pay", python=lambda: 1, approval="human")])
    triage = Agent("triage", model="m", handoffs=[billing])
    rights = permissions(deployment_of(triage).definition).agents["triage"]
    assert (rights.handoffs, rights.through_delegates) == (["billing"], {"pay": ("billing",)})

    payer = Agent("payer", model="m", tools=[Tool("pay", python=lambda: 1, approval="checker")])
    with pytest.raises(CallboardError, match="checker > payer"):
        Team("shop", agents=[Agent("checker", model="m", handoffs=[payer])])
