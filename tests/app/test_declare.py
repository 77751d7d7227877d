from dataclasses import fields

import pytest

from callboard import steps
from callboard._api.collect import team_data
from callboard._api.declare import Agent, Budget, Model, Tool, ToolKeys
from callboard._api.decorator import tool
from callboard._teamfile import compile_plans, define, load
from callboard.contracts import team as t
from callboard.contracts.errors import CallboardError
from callboard.contracts.steps import JoinSpec

MODEL = Model("Some-Model-1.5")


@pytest.fixture
def team(tmp_path):
    return lambda **keys: define(team_data("t", **keys), tmp_path)


def test_python_has_every_word_of_the_file():
    assert {f.name for f in fields(Agent)} == {"name", *t.AgentSpec.model_fields}
    assert set(ToolKeys.__annotations__) == set(t.ToolSpec.model_fields)
    for ours, spec in ((Model, t.ModelSpec), (Budget, t.BudgetSpec), (steps.Join, JoinSpec)):
        assert {f.name for f in fields(ours)} == set(spec.model_fields)


def test_a_marked_function_is_still_the_function(team):
    @tool(effect="idempotent", approval="human")
    def refund(cents: int):
        return cents

    @tool
    def bare(): ...

    notes = Tool("notes", builtin="read_file", roots=["notes"])
    clerk = Agent("clerk", model=MODEL, tools=[refund, bare, notes, "read_ref"])
    definition = team(agents=[clerk])

    assert refund(3) == 3
    effects = [definition.effect_of(name) for name in definition.spec.agents["clerk"].tools]
    assert effects == ["idempotent", "once", "read", "read"]
    assert definition.approval_of("refund").by == ["human"]


def test_agents_are_found_wherever_they_are_named_and_share_equal_models(team):
    boss, helper, spare = (Agent(n, model=Model(MODEL.name)) for n in ("boss", "helper", "spare"))
    merger = Agent("merger", model=Model(MODEL.name, stream=True))

    @tool(approval={"by": [boss, "human"]})
    def pay(): ...

    lead = Agent("lead", model=MODEL, tools=[pay], delegates=[helper], fallback=[spare])
    spec = team(flows={"main": steps.parallel([lead], join=steps.Join(merge=merger))}).spec

    assert set(spec.agents) == {"lead", "boss", "helper", "spare", "merger"}
    assert list(spec.models) == ["some_model_1_5", "some_model_1_5_2"]


def test_a_screen_may_be_given_as_an_agent(team):
    clerk, checker = (Agent(name, model="m", instructions=name) for name in ("clerk", "checker"))

    spec = team(agents=[clerk], screen=checker).spec

    assert (spec.screen, list(spec.agents)) == ("checker", ["clerk", "checker"])


def test_python_steps_compile_as_the_files_do(team, tmp_path):
    (tmp_path / "team.yaml").write_text("""
        team: t
        models: {default: {name: m}}
        agents: {a: {}, b: {}}
        budget: {tokens: 9}
        flows:
          main:
            - {value: null, as: nothing}
            - {do: [a, {agent: b, input: null}], summarize: 5}
            - {map: input, do: a, concurrency: 2, join: {need: 1}}
            - {route: input, cases: {1: a}, else: [b]}
            - {loop: a, until: a, score: a, patience: 1, max_rounds: 2, else: b}
            - {gate: blocking, when: a, rate: 0, timeout: 1d, else: {flow: sub}}
          sub: {debate: [a, b], max_rounds: 2, join: {vote: x, arbiter: b}}
    """)
    a, b = Agent("a"), Agent("b")
    main = [
        steps.value(None, as_="nothing"),
        steps.do([a, steps.agent("b", input=None)], summarize=5),
        steps.map("input", a, concurrency=2, join={"need": 1}),
        steps.route("input", {1: a}, else_=[b]),
        steps.loop(a, until="a", score="a", patience=1, max_rounds=2, else_={"agent": b}),
        steps.gate(when="a", rate=0, timeout="1d", else_=steps.flow("sub")),
    ]
    sub = steps.debate([a, b], max_rounds=2, join=steps.Join(vote="x", arbiter=b))
    flows = {"main": main, "sub": sub}
    definition = team(flows=flows, models={"default": Model("m")}, budget=Budget(tokens=9))

    assert compile_plans(definition) == compile_plans(load(tmp_path / "team.yaml"))


@pytest.mark.parametrize(
    ("agents", "cause"),
    [
        ([Agent("a", model=MODEL), Agent("a")], "Two different agents"),
        ([Agent("a", model=MODEL, tools=[lambda: 1, lambda: 2])], "Two different tools"),
        ([Agent("a", model=MODEL, max_steps=0)], 'Agent("a"): `max_steps` should'),
        ([Agent("a", model=MODEL, tools=["read_rf"])], "Did you mean 'read_ref'?"),
        (["a"], "takes Agent objects"),
    ],
)
def test_a_mistake_in_python_is_explained(team, agents, cause):
    with pytest.raises(CallboardError) as caught:
        team(agents=agents)
    assert cause in caught.value.message


def test_a_wrong_mark_fails_where_it_is_written():
    with pytest.raises(CallboardError, match="Did you mean 'approval'"):
        tool(aproval="human")(lambda: 1)
