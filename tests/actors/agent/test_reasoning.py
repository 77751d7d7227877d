"""Models that spend their output limit before they write, and servers that cut a prompt."""

import pytest

from callboard import File
from callboard.contracts.models import ModelFault, ModelReply
from support.files import PNG
from support.model_server import calls
from support.world import World, in_turn, system, virtual

STARVED = ModelFault("rejected", "The limit was reached.", maybe_billed=True, starved=True)
both_signs = pytest.mark.parametrize("as_error", [False, True])


def reasoning_for(tokens, as_error, then=lambda request: "7"):
    def script(request):
        if (limit := request["max_output_tokens"]) > tokens:
            return then(request)
        spent = ModelReply("", (), True, 10, limit, reasoning_tokens=limit)
        return STARVED if as_error else spent

    return script


def limits(world):
    return [request["max_output_tokens"] for request in world.model.requests]


def team(**model):
    return {"agents": {"a": {}}, "model": {"max_output_tokens": None, **model}}


@both_signs
@virtual
async def test_the_limit_is_raised_until_the_model_answers(as_error):
    async with World(team(), reasoning_for(20_000, as_error)) as world:
        result = await world.run()

        assert (result.output, limits(world)) == ("7", [4096, 16_384, 65_536])
        assert result.usage.unreported_calls == 2 * as_error


@virtual
async def test_a_model_that_is_known_to_reason_starts_higher():
    async with World(team(name="gpt-6-luna"), reasoning_for(6000, False)) as world:
        assert ((await world.run()).output, limits(world)) == ("7", [16_384])


@both_signs
@virtual
async def test_a_small_budget_is_spent_on_one_good_try(as_error):
    budget = {"budget": {"tokens": 10_000}}
    async with World(team() | budget, reasoning_for(6000, as_error)) as world:
        result = await world.run()

        assert (result.output, len(limits(world))) == ("7", 2)
        assert sum(limits(world)) < 10_000


@virtual
async def test_an_image_is_not_reserved_twice_when_the_limit_is_raised():
    async with World(team() | {"budget": {"tokens": 20_000}}, reasoning_for(6000, False)) as world:
        assert (await world.run(File(PNG))).output == "7"


@both_signs
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (team(max_output_tokens=500), "`max_output_tokens`"),
        (team(options={"max_tokens": 500}), "`max_tokens`"),
        (team(context_window=8000), "`context_window`"),
        (team() | {"budget": {"tokens": 4000}}, "`budget`"),
        (team() | {"budget": {"usd": 0.01}}, "`budget`"),
    ],
)
@virtual
async def test_a_limit_that_cannot_be_raised_is_named(settings, named, as_error):
    async with World(settings, reasoning_for(100_000, as_error)) as world:
        assert named in (await world.run()).error.message


def looking(summarise):
    looks = iter(range(3))

    def script(request):
        if "earlier steps" in system(request):
            return summarise(request)
        n = next(looks, None)
        return str(request["messages"]) if n is None else calls(("look", {"n": n}))

    tools = {"look": {"python": lambda n: f"found-{n}", "effect": "read"}}
    agents = {"a": {"tools": ["look"], "keep_rounds": 1}}
    return World(team() | {"agents": agents, "tools": tools}, script)


@both_signs
@virtual
async def test_a_summary_gets_the_room_that_it_needs(as_error):
    notes = reasoning_for(1500, as_error, lambda request: request["messages"][1]["content"])
    async with looking(notes) as world:
        result = await world.run()

        assert all(f"found-{n}" in result.output for n in range(3))
        assert [note.code for note in result.degraded] == ["compacted"]


@pytest.mark.parametrize("reply", [ModelReply(" "), ModelReply("I fou", cut_off=True), STARVED])
@virtual
async def test_a_summary_that_failed_is_never_used(reply):
    async with looking(lambda _: reply) as world:
        result = await world.run()

        assert all(f"found-{n}" in result.output for n in range(3))
        assert [note.code for note in result.degraded] == ["not_compacted"]


@pytest.mark.parametrize(
    ("input", "read", "cut"),
    [
        ("crate " * 9000, 3000, True),
        ("灯笼" * 9000, 3000, True),
        ("crate of lamps " * 1500, 4096, True),
        ("crate " * 3000, 3010, False),
        ("-" * 90_000, 1500, False),
    ],
    ids=["words", "no spaces", "a whole window", "all read", "long tokens"],
)
@virtual
async def test_a_prompt_that_the_server_has_cut_is_noted(input, read, cut):
    async with World(team(), in_turn(ModelReply("7", (), False, read, 1))) as world:
        assert [n.code for n in (await world.run(input)).degraded] == ["prompt_truncated"] * cut
