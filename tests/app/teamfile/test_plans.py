from pathlib import Path

import msgspec

from callboard._teamfile.plans import compile_plans
from callboard.actors.definition import Definition
from callboard.contracts import plan as p
from callboard.contracts.team import TeamSpec
from callboard.contracts.usage import UNLIMITED, Amount

AGENTS = {"code": {"python": len}, "a": {}, "b": {}, "c": {}}


def compiled(main=None, agents=AGENTS, flows=(), **keys):
    flows = {"main": main, **dict(flows)} if main else {}
    spec = TeamSpec(team="t", agents=agents, flows=flows, **keys)
    plan = compile_plans(Definition(spec, Path(), {}))["main"]
    assert msgspec.json.decode(msgspec.json.encode(plan), type=p.Plan) == plan
    return plan, plan.steps[plan.steps[plan.root].body]


def test_a_team_of_one_needs_no_flow():
    plan, _ = compiled(agents={"solo": {}})
    assert plan.steps == (
        p.AgentStep(name="solo", agent="solo"),
        p.FlowStep(flow="main", body=0, names=("solo",)),
    )
    assert plan.agents == {"solo": p.AgentRule(step=0, timeout_seconds=600)}


def test_a_plan_holds_what_its_flow_reaches_and_no_more():
    agents = {
        "a": {"delegates": "b", "fallback": ["c", "human"], "output": {"type": "object"}},
        "b": {"tools": "pay", "delegates": "a", "output": "report", "budget": {"usd": 0.5}},
        "c": {"timeout": "1m"},
        "boss": {},
        "unused": {"tools": "other", "history": 4},
    }
    tools = {
        "pay": {"python": len, "timeout": 30, "approval": {"by": ["boss", "human"], "when": "1"}},
        "other": {"python": len},
    }
    plan, _ = compiled("a", agents, tools=tools, budget={"tokens": 9})

    timeouts = {name: rule.timeout_seconds for name, rule in plan.agents.items()}
    assert timeouts == {"a": 600, "b": 630, "c": 60, "boss": 600}
    assert plan.tools == {"pay": p.ToolRule("once", ("boss", "human"), "1")}
    assert [plan.agents[name].output_schema for name in "ab"] == [{"type": "object"}, None]
    assert plan.budget == Amount(9, UNLIMITED)
    assert plan.agents["b"].budget == Amount(UNLIMITED, 500_000_000)
    assert plan.history == 4


def test_branches_get_distinct_names():
    branches = ["a", "a", ["b", "c"], {"value": 1}, {"agent": "b", "as": "a_2"}]
    _, step = compiled({"parallel": branches, "join": {"first": True}})
    assert list(step.branches) == ["a", "a_3", "c", "branch_4", "a_2"]
    assert step.join.need == 1


def test_cases_are_text_and_a_null_input_is_kept():
    cases = {True: "a", 2: "a", None: {"agent": "a", "input": None}}
    plan, step = compiled({"route": "input", "cases": cases})
    inputs = {key: plan.steps[case].input for key, case in step.cases.items()}
    assert inputs == {"true": msgspec.UNSET, "2": msgspec.UNSET, "null": None}


def test_a_sub_flow_is_stored_once_and_keeps_its_names():
    inner = {"debate": ["a", "b"], "join": {"arbiter": "human", "merge": "c"}}
    plan, step = compiled([{"flow": "sub"}, {"flow": "sub", "as": "again"}], flows={"sub": inner})
    first, second = (plan.steps[each] for each in step.steps)
    assert (first.body, first.names) == (second.body, ("a", "b", "c"))
    assert plan.steps[plan.root].names == ("sub", "again")


def test_a_summary_is_written_by_the_nearest_model():
    def summariser(step):
        plan, do = compiled(step | {"summarize": 50, "as": "short"})
        inner, summary = (plan.steps[each] for each in do.steps)
        assert (do.name, inner.name) == ("short", "short")
        assert (summary.name, summary.summary_tokens) == (None, 50)
        assert summary.agent in plan.agents
        return summary.agent

    assert summariser({"agent": "b"}) == "b"
    assert summariser({"do": ["b", "c", "code"]}) == "c"
    assert summariser({"agent": "code"}) == "a"
