"""A team's screen sees every input before any flow does."""

import pytest

from callboard import CallboardError
from callboard.contracts.models import ModelFault
from support.world import World, by_agent, system, virtual


def team(guard):
    flows = {"main": ["a", {"flow": "inner"}], "inner": "a"}
    return {
        "agents": {"a": {"instructions": "a"}, "guard": guard},
        "flows": flows,
        "screen": "guard",
    }


@virtual
async def test_a_function_refuses_an_input_before_any_model_call():
    seen = []
    async with World(team({"python": lambda text: seen.append(text) or text == "fine"})) as world:
        refused = await world.run("nasty")
        assert (refused.error.code, refused.error.step, world.model.requests) == (
            "refused",
            "guard",
            [],
        )

        assert (await world.run("fine")).output == "a(a(fine))"
        assert seen == ["nasty", "fine"]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ({"approve": False, "reason": "Off topic."}, "Off topic."),
        (ModelFault("rejected", "Down."), "Down."),
    ],
)
@virtual
async def test_a_model_gives_its_reason_and_a_screen_that_fails_lets_nothing_in(reply, words):
    async with World(team({"instructions": "guard"}), by_agent(guard=reply)) as world:
        result = await world.run(flow="inner")

        assert words in result.error.message
        assert [system(request) for request in world.model.requests] == ["guard"]


@virtual
async def test_a_screen_is_an_agent_and_one_agent_beside_it_needs_no_flow():
    agents = {"guard": {"python": lambda text: True}, "a": {"instructions": "a"}}
    with pytest.raises(CallboardError, match="Did you mean 'guard'"):
        World({"agents": agents, "flows": {"main": "a"}, "screen": "gaurd"})

    async with World({"agents": agents, "screen": "guard"}) as world:
        assert (await world.run()).output == "a(go)"
