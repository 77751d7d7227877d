"""A model's slips are mended before anything is recorded, validated or approved."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator

from callboard import Context
from callboard.observability.timeline import timeline
from support.model_server import calls
from support.world import World, in_turn, tool_results, virtual


class Item(BaseModel):
    name: str
    tags: list[str] = []


def team(function, **keys):
    return {"agents": {"a": {"tools": ["ship"]}}, "tools": {"ship": {"python": function, **keys}}}


def shipping(**arguments):
    return in_turn(calls(("ship", arguments)), lambda request: tool_results(request)[0])


async def nodes(world, task):
    return list(timeline(await world.record(task.id)).walk())


@pytest.mark.parametrize("validated", [False, True])
@virtual
async def test_a_reviewer_and_the_record_see_what_will_run(validated):
    seen = []
    kind = Annotated[list[int], AfterValidator(lambda ids: seen.append(ids) or ids)]

    def ship(ids: kind if validated else list[int], label: str):
        return [sum(ids), label]

    def review(request):
        seen.append(request["arguments"])
        return True

    spec = team(ship, approval="boss") | {"flows": {"main": "a"}}
    spec["agents"]["boss"] = {"python": review}
    async with World(spec, shipping(ids="[1, 2]", label="[1]")) as world:
        result = await world.result(task := await world.submit("go"))
        model = next(node for node in await nodes(world, task) if node.kind == "model")

    assert (result.output, result.degraded) == ('[3,"[1]"]', [])
    assert seen == [[1, 2]] * validated + [{"ids": [1, 2], "label": "[1]"}]
    assert model.output["calls"][0]["arguments"]["ids"] == "[1, 2]"
    assert model.details["repairs"] == ["ship: read the text as JSON at ids"]


@virtual
async def test_a_validator_that_takes_raw_values_gets_them_as_sent():
    def ship(
        words: Annotated[list[str], BeforeValidator(lambda text: text.split())], ids: list[int]
    ):
        return [words, ids]

    async with World(team(ship), shipping(words="a b", ids=1)) as world:
        assert json.loads((await world.run()).output) == [["a", "b"], [1]]


@virtual
async def test_a_function_agent_is_not_mended():
    def ship(ids: list[int]): ...

    async def lead(_, context: Context):
        return await context.call("ship", ids="[1]")

    spec = team(ship)
    spec["agents"]["a"]["python"] = lead
    async with World(spec) as world:
        assert (await world.run()).error.code == "bad_arguments"


@pytest.mark.parametrize("output", [Item, Item.model_json_schema()], ids=["type", "schema"])
@virtual
async def test_an_output_is_mended_with_no_second_call(output):
    reply = {"item": {"name": "kettle", "tags": '["red"]'}}
    async with World({"agents": {"a": {"output": output}}}, in_turn(reply)) as world:
        result = await world.run()
    assert (result.output, result.usage.model_calls) == ({"name": "kettle", "tags": ["red"]}, 1)


@virtual
async def test_one_of_several_objects_is_not_taken_for_the_whole_list():
    output = {"type": "array", "items": {"type": "object"}}
    script = in_turn('{"n": 1}\n{"n": 2}', [{"n": 1}, {"n": 2}])
    async with World({"agents": {"a": {"output": output}}}, script) as world:
        assert len((await world.run()).output) == 2


@pytest.mark.parametrize(
    ("output", "first", "expected"),
    [
        (str, "It is red (I think).", "It is red (I think)."),
        (Literal["yes", "no"], "yes\n", "yes"),
        (Item | str, "<think>No.</think>There is none.", "There is none."),
        (Literal["yes", "no"], "maybe", "no"),
        (Item | str, '{"name": "kett', "no"),
        (str, 'ship(label="a")', "no"),
        (object, "There is none.", "no"),
    ],
)
@virtual
async def test_plain_words_are_the_output_only_where_it_asks_for_them(output, first, expected):
    async with World({"agents": {"a": {"output": output}}}, in_turn(first, '"no"')) as world:
        assert (await world.run()).output == expected
