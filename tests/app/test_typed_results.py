"""`Agent.run`, and outputs as Python types."""

import asyncio
import dataclasses
import datetime
import pickle
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal, NamedTuple, NewType

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PlainSerializer,
    PrivateAttr,
    SecretStr,
    TypeAdapter,
    field_validator,
)
from typing_extensions import TypeAliasType, TypedDict

from callboard import Agent, CallboardError, Context, File, Model, TaskError, Team, tool
from callboard._api.declare import AgentKeys, RunOptions
from callboard.testing import Stage, call
from support.model_server import ModelServer, calls, raw
from support.properties import seeded
from support.world import World, in_turn, tool_results, virtual


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Part(BaseModel):
    name: str
    parts: list["Part"] = []


@dataclasses.dataclass
class Refusal:
    reason: str


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Address(TypedDict):
    city: str


class Point(NamedTuple):
    x: int
    y: int


TYPES = [
    Part,
    list[Part] | Refusal,
    Colour,
    Address,
    Point,
    Literal["yes", "no"],
    int | None,
    dict[str, list[Colour]],
    frozenset[int],
    tuple[datetime.date, bool],
    NewType("Sku", int),
    TypeAliasType("Refusals", list[Refusal]),
]
st.register_type_strategy(
    Part, st.builds(Part, parts=st.lists(st.builds(Part, parts=st.just([])), max_size=2))
)


@pytest.mark.full
@pytest.mark.parametrize("kind", TYPES, ids=str)
@settings(seeded, max_examples=4)
@given(data=st.data())
def test_a_value_of_any_type_is_accepted_delegated_and_returned_as_it_was(kind, data):
    value = data.draw(st.from_type(getattr(kind, "__value__", kind)))
    written = TypeAdapter(kind).dump_python(value, mode="json")

    def script(request):
        if not request.get("tools"):
            return TypeAdapter(kind).dump_json(value).decode()
        parameters = request["tools"][0]["parameters"]
        arguments = {"task": written} if "task" in parameters.get("properties", ()) else written
        done = TypeAdapter(kind).dump_json(value).decode()
        return done if tool_results(request) else calls(("b", arguments))

    @virtual
    async def run():
        agents = {"a": {"delegates": ["b"], "output": kind}, "b": {"accepts": kind, "output": kind}}
        async with World({"agents": agents, "flows": {"main": "a"}}, script) as world:
            return await (await world.submit(value)).result(output=kind)

    result = run()
    assert (result.unwrap(), result.degraded) == (value, [])


def test_an_agent_runs_alone_with_its_delegates_deps_and_output():
    def stock(context: Context[dict]):
        return context.deps["stock"]

    async def count(_, context: Context):
        return await context.call("stock")

    script = in_turn(calls(("counter", {"task": "go"})), lambda r: '{"reason": "Only 3."}')
    with ModelServer(script) as server:
        counter = Agent("counter", python=count, tools=[tool(stock, effect="read")])
        model = Model("m", base_url=server.url)
        clerk = Agent("clerk", model=model, delegates=[counter], output=list[Part] | Refusal)

        assert clerk.run_sync("Five, please.", deps={"stock": 3}).unwrap() == Refusal("Only 3.")
        assert '"output":3' in tool_results(server.requests[-1])[0]


async def test_agents_share_a_folder_and_a_tool_may_run_one(bus):
    inner = Agent("inner", python=lambda text: text.upper())

    async def shout(text: str):
        return (await inner.run(text, bus=bus)).unwrap()

    async def lead(text, context: Context):
        return await context.call("shout", text=text)

    outer = Agent("outer", python=lead, tools=[shout])
    results = await asyncio.gather(*(outer.run(text, bus=bus) for text in "ab"))
    assert [result.unwrap() for result in results] == ["A", "B"]


def test_a_model_may_be_named_where_the_team_has_no_models():
    stage = Stage(Agent("clerk", model="gpt-6-luna")).model("clerk", "Hello.")
    assert stage.run("Hi.").unwrap() == "Hello."
    with pytest.raises(CallboardError, match="Did you mean 'small'"):
        Team("shop", agents=[Agent("clerk", model="smal")], models={"small": Model("m")})


class Bill(BaseModel):
    cents: int
    total: Decimal = Field(Decimal(0), validation_alias="sum")

    @field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        RUNS.append(euros)
        return euros * 100


class Indexed(BaseModel):
    words: list[str]
    _count: int = PrivateAttr(0)

    def model_post_init(self, _):
        self._count = len(self.words)


RUNS = []
Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]


def answering(server, reply, output):
    server.script = lambda request: reply
    return Agent("clerk", model=Model("m", base_url=server.url), output=output)


@pytest.mark.full
def test_a_validator_that_converts_is_not_applied_again_for_the_caller():
    RUNS.clear()
    with ModelServer() as server:
        agent = answering(server, '[{"cents": 12, "sum": "1.10"}]', list[Bill])
        for _ in range(2):  # The second finds the task done.
            (bill,) = agent.run_sync("go", id="same").unwrap()
            assert (bill.cents, bill.total, RUNS) == (1200, Decimal("1.10"), [12])
        assert answering(server, "[12]", list[Cents]).run_sync("go").unwrap() == [1200]
        assert answering(server, '{"words": ["a"]}', Indexed).run_sync("go").unwrap()._count == 1


class Login(BaseModel):
    password: SecretStr


class Reasoned(BaseModel):
    why: str = Field(exclude=True)


class Dated(BaseModel):
    day: Annotated[datetime.date, PlainSerializer(lambda day: day.strftime("%d/%m/%Y"))]
    cents: Cents


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        (Login, '{"password": "abc"}'),
        (list[Reasoned], '[{"why": "It rains."}]'),
        (Dated, '{"day": "2025-01-02", "cents": 12}'),
    ],
)
def test_the_caller_gets_what_a_type_hides_or_rewrites_in_its_json(kind, reply):
    with ModelServer() as server:
        output = answering(server, f'{{"result": {reply}}}', kind).run_sync("go").unwrap()
    assert output == TypeAdapter(kind).validate_json(reply)


@pytest.mark.parametrize("returned", [{"cents": 12}, 'Here: {"cents": 12}'])
def test_a_teams_output_is_json_unless_a_type_is_asked_for(returned):
    team = Team("shop", agents=[Agent("a", python=lambda _: returned)])

    assert team.run_sync("go").unwrap() == returned
    assert team.run_sync("go", output=Bill).unwrap().cents == 1200


def test_an_output_that_does_not_fit_is_an_error_that_keeps_the_result():
    team = Team("shop", agents=[Agent("a", python=lambda _: {"cent": 12})])

    with pytest.raises(TaskError, match="cents: Field required") as raised:
        team.run_sync("go", output=Bill)
    assert (raised.value.code, raised.value.result.output) == ("invalid_output", {"cent": 12})


def test_text_where_a_model_was_wanted_is_explained_in_whole_sentences():
    team = Team("shop", agents=[Agent("a", python=lambda _: "Twelve.")])

    with pytest.raises(TaskError, match=r"holds no JSON\. Give the flow"):
        team.run_sync("go", output=Bill)


@pytest.mark.parametrize("output", ["schemas.py:Bill", {"type": "object"}, asyncio.Lock])
def test_a_wrong_output_is_refused_before_anything_runs(output):
    runs = []
    with pytest.raises(CallboardError) as raised:
        Team("shop", agents=[Agent("a", python=lambda x: runs.append(x))]).run_sync(
            "go", output=output
        )
    assert (raised.value.code, runs) == ("bad_schema", [])


class Scan(BaseModel):
    page: File


def test_a_typed_output_has_its_files():
    page = File(b"receipt", name="r.txt")
    scanner = Agent("scanner", python=lambda _: Scan(page=page), output=Scan)
    assert scanner.run_sync("go").unwrap().page.data == b"receipt"


def test_unwrap_raises_with_the_result_of_a_task_that_failed_or_waits():
    @tool(approval="human")
    def pay():
        return "paid"

    with ModelServer(lambda request: raw(400, {"error": {"message": "No."}})) as server:
        clerk = Agent("clerk", model=Model("m", base_url=server.url), output=Part, tools=[pay])
        with pytest.raises(TaskError, match="failed in clerk") as failed:
            clerk.run_sync("go").unwrap()
    with pytest.raises(TaskError, match="May clerk call pay") as waits:
        Stage(clerk).model("clerk", call("pay")).run("go").unwrap()

    copied = pickle.loads(pickle.dumps(failed.value))
    assert (copied.code, copied.result.status) == ("model_rejected", "failed")
    assert (waits.value.code, waits.value.result.waiting_for[0].tool) == ("unfinished", "pay")


def test_the_keywords_that_type_checkers_see_are_the_real_ones():
    fields = {field.name for field in dataclasses.fields(Agent)}
    assert fields == {"name", "output", "python", "a2a", *AgentKeys.__annotations__}
    for run in (Team.run, Team.run_sync):
        assert set(run.__kwdefaults__) == {"output", *RunOptions.__annotations__}


def test_a_stage_gives_the_type_that_run_would():
    maker = Agent("maker", model="gpt-6-luna", output=list[Part])
    parts, scripted = [Part(name="lid")], [{"name": "lid", "parts": []}]
    of_team = Stage(maker.team).model(maker, lambda _: parts)

    assert Stage(maker).model(maker, parts).run("go").output == parts
    assert of_team.run("go").output == scripted
    assert of_team.run("go", output=list[Part]).output == parts
    assert len(of_team.prompts(maker)) == 2
    with pytest.raises(CallboardError, match="Give the name of"):
        of_team.tool(print)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Colour, Colour.RED),
        (datetime.date | None, datetime.date(2026, 3, 1)),
        (dict[str, Decimal], {"price": Decimal("19.99")}),
        (set[int], {1, 2}),
        (list[Point], [Point(1, 2)]),
    ],
)
def test_a_function_agent_gets_the_type_that_it_names(kind, value):
    def show(input: kind):
        return repr(input)

    stage = Stage(Agent("show", python=show))

    assert stage.run(value).output == repr(value)
    assert stage.run("neither").error.code == "bad_input"


def test_a_function_agent_whose_type_pydantic_does_not_know_gets_json():
    def show(input: tuple[ModelServer, ...]):
        return repr(input)

    assert Stage(Agent("show", python=show)).run([1]).output == "[1]"
