"""`expose`: what a flow is offered as, whatever the protocol."""

import pytest
from pydantic import BaseModel

from callboard import Agent, CallboardError, File, Model, Team
from callboard._serve.exposed import exposed_flows


class Ticket(BaseModel):
    text: str
    urgent: bool = False
    files: list[File] = []


class Tree(BaseModel):
    children: list["Tree"] = []


MODEL = Model("m", base_url="http://127.0.0.1:1")
WRITER, SORTER = Agent("writer", model=MODEL), Agent("sorter", model=MODEL, output=Tree)
PHOTO = File(b"pixels", "image/png", "a.png")


def exposed(flow=WRITER, **keys):
    flows = {"main": flow, "private": [WRITER, SORTER]}
    [only] = exposed_flows(Team("t", flows=flows, expose={"main": keys})._deployment).values()
    return only


async def test_by_default_a_flow_has_its_own_name_and_takes_one_text():
    flow = exposed()

    assert (flow.name, flow.input_schema["required"]) == ("main", ["input"])
    assert await flow.input_of({"input": "hi"}) == "hi"
    assert await flow.input_of({"input": "hi"}, [PHOTO]) == {"text": "hi", "files": [PHOTO]}


async def test_arguments_pass_on_as_given_and_files_are_described_as_they_are_sent():
    flow = exposed(accepts=Ticket)

    assert await flow.input_of({"text": "hi"}) == {"text": "hi"}
    [sent] = (await flow.input_of({"text": "hi"}, [PHOTO]))["files"]
    described = flow.input_schema["properties"]["files"]["items"]["properties"]["$file"]
    assert described["required"] == list(sent["$file"])


async def test_a_type_that_is_no_object_is_one_argument_and_a_recursive_one_is_an_object():
    assert await exposed(accepts=list[Tree]).input_of({"input": [{}]}) == [{}]
    assert "Tree" in exposed(accepts=list[Tree]).input_schema["$defs"]
    assert list(exposed(accepts=Tree).input_schema["properties"]) == ["children"]


@pytest.mark.parametrize(
    ("accepts", "arguments", "files", "cause"),
    [
        (None, {"text": "hi"}, [], "one argument, `input`"),
        (None, {"input": 5}, [], "must be text"),
        (Ticket, {"urgent": True}, [], "text: Field required"),
        (Tree, {}, [PHOTO], "takes a file only"),
    ],
)
async def test_wrong_arguments_are_refused_with_the_cause(accepts, arguments, files, cause):
    with pytest.raises(CallboardError, match=cause):
        await exposed(accepts=accepts).input_of(arguments, files)


@pytest.mark.parametrize(
    ("flow", "known"),
    [
        ([SORTER, WRITER], "type"),
        ({"flow": "private"}, "$defs"),
        ({"route": "input", "cases": {"a": SORTER, "b": [WRITER, SORTER]}}, "$defs"),
        ({"route": "input", "cases": {"a": SORTER}, "else": WRITER}, None),
        ({"parallel": [WRITER, SORTER]}, None),
    ],
)
def test_the_output_has_a_schema_only_if_every_ending_meets_it(flow, known):
    schema = exposed(flow).output_schema

    assert known in schema if known else schema is None


@pytest.mark.parametrize(
    ("expose", "cause"),
    [
        ({"mian": {}}, "main"),
        ({"main": {}, "other": {"name": "main"}}, "both exposed as 'main'"),
        ({"main": {"name": "get_task"}}, "a tool 'get_task' already"),
        ({"main": {"name": "two words"}}, "name"),
        ({"main": {"accepts": "Ticket"}}, "not a schema"),
        ({"main": {"descripton": ""}}, "description"),
    ],
)
def test_a_mistake_is_found_when_the_team_is_built(expose, cause):
    with pytest.raises(CallboardError, match=cause):
        Team("t", flows={"main": WRITER, "other": SORTER}, expose=expose)
