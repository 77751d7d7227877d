"""Each option of a join, and what it says about branches that are missing."""

import asyncio

import pytest

from callboard.contracts.events.join import BranchArrived
from callboard.contracts.messages import SYNTHESIZER
from support.flows import after, ending, notes, run_flow, team
from support.model_server import HANG
from support.world import World, by_agent, system, virtual


def voters(*outputs, **join):
    """Branches v0, v1 and so on, with these outputs."""
    branches = [{"value": output, "as": f"v{n}"} for n, output in enumerate(outputs)]
    return {"parallel": branches, "join": join}


def sides(*values, **join):
    return voters(*({"side": value, "n": n} for n, value in enumerate(values)), **join)


@pytest.mark.parametrize("join", [None, {"need": "all"}, {"need": 3}])
@virtual
async def test_a_join_waits_for_every_branch_and_fails_as_its_first_missing_one(join):
    flow = {"parallel": ["a", "broken", ["slow", "b"]], "join": join}

    result = await run_flow(flow, slow=after(20, "late"))

    assert ending(result) == ("failed", "agent_error", "broken")
    assert result.usage.model_calls == 2


@virtual
async def test_need_lets_a_branch_fail_which_is_then_null_and_listed():
    flow = {"parallel": ["a", "broken", "slow"], "join": {"need": 1}}

    result = await run_flow(flow, slow=after(20, "late"))

    assert result.output == {"a": "A(go)", "broken": None, "slow": "late"}
    assert notes(result) == [("broken", "agent_error")]


@virtual
async def test_a_branch_that_gives_null_has_succeeded():
    result = await run_flow(voters(None, 0))

    assert (result.output, result.degraded) == ({"v0": None, "v1": 0}, [])


@virtual
async def test_later_expressions_can_read_what_is_degraded():
    join = {"parallel": ["a", "broken"], "join": {"need": 1}}

    result = await run_flow([join, {"value": "{{ degraded | map(attribute='step') | list }}"}])

    assert result.output == ["broken"]


@pytest.mark.parametrize(
    "twice",
    [
        {"loop": {"parallel": ["a", "once"], "join": {"need": 1}}, "max_rounds": 2},
        {"debate": ["a", "once"], "max_rounds": 2, "join": {"need": 1}},
        ["once", {"parallel": ["a", "once"], "join": {"need": 1}}],
    ],
)
@virtual
async def test_a_missing_branch_is_null_and_not_what_it_was_earlier(twice):
    result = await run_flow(
        [twice, {"value": "{{ [once] }}"}], once=lambda input: "stale" if input == "go" else 1 / 0
    )

    assert (result.output, notes(result)) == ([None], [("once", "agent_error")])


@virtual
async def test_a_failed_item_is_null_in_its_place():
    flow = {"map": "input", "do": "invert", "join": {"need": 2}}

    result = await run_flow(flow, [1, 0, 2], invert=lambda number: 1 / number)

    assert (result.output, notes(result)) == ([1, None, 0.5], [("invert", "agent_error")])
    assert result.degraded[0].message.startswith("Item 1:")


@virtual
async def test_a_map_with_fewer_items_than_it_needs_fails():
    result = await run_flow({"map": "input", "do": "a", "join": {"need": 1}}, [])

    assert ending(result) == ("failed", "too_few", "map")


@virtual
async def test_first_takes_one_success_and_really_cancels_the_rest():
    flow = [{"parallel": ["broken", ["a", "c"], "quick"], "join": {"first": True}}, "slow"]
    flow.append({"value": "{{ [a, c, quick] }}"})
    agents = {"quick": after(1, "won"), "slow": after(20, None)}

    async with World(team(flow, **agents), by_agent(A=HANG)) as world:
        task = await world.submit()
        await asyncio.sleep(10)
        assert [system(request) for request in world.model.aborted] == ["A"]
        result = await world.result(task)

    assert result.output == [None, None, "won"]
    assert notes(result) == [("broken", "agent_error"), ("c", "cancelled")]
    assert len(world.model.requests) == 1


@virtual
async def test_first_stops_at_need():
    agents = {"p": after(30, 1), "q": after(2, 2), "r": after(1, 3)}

    result = await run_flow({"parallel": [*agents], "join": {"first": True, "need": 2}}, **agents)

    assert (result.output, notes(result)) == ({"p": None, "q": 2, "r": 3}, [("p", "cancelled")])


@virtual
async def test_first_in_a_map_begins_no_further_items():
    flow = {"map": "range(50) | list", "do": "a", "concurrency": 1, "join": {"first": True}}

    result = await run_flow(flow)

    assert (result.output, result.usage.model_calls) == (["A(0)", *[None] * 49], 1)
    assert notes(result) == [("map", "cancelled")]


@virtual
async def test_first_fails_if_no_branch_succeeds():
    result = await run_flow({"parallel": ["broken", "broken"], "join": {"first": True}})

    assert ending(result) == ("failed", "agent_error", "broken")


@virtual
async def test_a_late_branch_is_cancelled_and_the_merger_is_told_of_all_that_is_missing():
    flow = {"parallel": ["a", "b", "broken"], "join": {"need": 1, "timeout": 30, "merge": "same"}}

    async with World(team(flow), by_agent(B=HANG)) as world:
        result = await world.run()
        assert len(world.model.aborted) == 1

    missing = [(each["step"], each["code"]) for each in result.output.pop("missing")]
    assert missing == notes(result) == [("b", "timeout"), ("broken", "agent_error")]
    results = {"a": "A(go)", "b": None, "broken": None}
    assert result.output == {"input": "go", "results": results, "conflicts": [], "decision": None}


@virtual
async def test_a_join_that_times_out_short_of_need_names_the_late_branch():
    flow = {"parallel": ["a", "slow"], "join": {"timeout": 30}}

    assert ending(await run_flow(flow, slow=after(40, 1))) == ("failed", "timeout", "slow")


@virtual
async def test_a_maps_timeout_lists_the_items_under_way_and_those_never_begun():
    flow = {"map": "[1, 2, 3, 4]", "do": "slow", "concurrency": 1}

    result = await run_flow(flow | {"join": {"need": 1, "timeout": 30}}, slow=after(20, "done"))

    assert result.output == ["done", None, None, None]
    assert [n.message.split(":")[0] for n in result.degraded] == [
        "Item 1",
        "Items 2 to 3 never began",
    ]


@virtual
async def test_a_joins_timeout_does_not_cover_its_merger():
    flow = {"parallel": ["a"], "join": {"timeout": 5, "merge": "slow"}}

    result = await run_flow(flow, slow=after(20, "merged"))

    assert (result.output, result.degraded) == ("merged", [])


@virtual
async def test_a_branch_that_ended_in_time_counts_though_the_synthesizer_was_down():
    flow = {"parallel": ["a", "slow"], "join": {"need": 1, "timeout": 10}}

    async with World(team(flow, slow=after(15, 1)), start=False) as world:
        await world.start(*(actor for actor in world.actors if actor != "synthesizer"))
        task = await world.submit()
        await asyncio.sleep(20)
        await world.start("synthesizer")

        assert (await world.result(task)).output == {"a": "A(go)", "slow": None}


@pytest.mark.parametrize(
    ("values", "winner"),
    [("xyy", 1), ("xyzy", 1), ([2, 1.0, 1], 1), ([None, None, False], 2), ([True, 1, 1], 1)],
)
@virtual
async def test_a_vote_gives_the_whole_output_of_the_first_winning_branch(values, winner):
    result = await run_flow(sides(*values, vote="side"))

    assert result.output == {"side": values[winner], "n": winner}


@virtual
async def test_a_failed_branch_has_no_vote():
    flow = sides("x", vote="side", need=1)
    flow["parallel"][:0] = ["broken", "broken"]

    assert (await run_flow(flow)).output == {"side": "x", "n": 0}


@virtual
async def test_a_map_can_vote_on_a_nested_field():
    items = [{"label": {"name": name}} for name in "xyy"]

    result = await run_flow({"map": "input", "do": "same", "join": {"vote": "label.name"}}, items)

    assert result.output == items[1]


@virtual
async def test_branches_that_agree_give_the_first_output_and_need_no_arbiter():
    result = await run_flow(sides("x", "x", agree_on=["side"], arbiter="a"))

    assert (result.output, result.usage.model_calls) == ({"side": "x", "n": 0}, 0)


@pytest.mark.parametrize(
    ("flow", "said"),
    [
        (sides("x", "y", vote="side"), '`side`: {"v0":"x","v1":"y"}'),
        (sides("x", "x", "y", agree_on="side"), "`side`"),
        (sides("x", "x", agree_on=["side", "n"]), "`n`"),
        (sides("x", "x", vote="side", agree_on="n"), "`n`"),
        (voters("text", "text", vote="side"), "No branch has a `side`"),
        (voters({}, {}, agree_on="side"), "No branch has a `side`"),
    ],
)
@virtual
async def test_a_tie_or_a_difference_without_an_arbiter_is_a_conflict(flow, said):
    result = await run_flow(flow)

    assert ending(result) == ("failed", "conflict", "parallel")
    assert said in result.error.message


@virtual
async def test_an_arbiter_is_shown_the_conflict_and_the_merger_its_decision():
    heard = []
    flow = sides("x", "y", vote="side", arbiter="judge", merge="same")

    result = await run_flow(flow, judge=lambda brief: heard.append(brief) or "y wins")

    brief = {
        "input": "go",
        "results": {"v0": {"side": "x", "n": 0}, "v1": {"side": "y", "n": 1}},
        "missing": [],
        "conflicts": [{"field": "side", "values": {"v0": "x", "v1": "y"}}],
    }
    assert heard == [brief | {"decision": None}]
    assert result.output == brief | {"decision": "y wins"}


@pytest.mark.parametrize("role", ["arbiter", "merge"])
@virtual
async def test_a_failed_arbiter_or_merger_fails_the_step(role):
    flow = sides("x", "y", **{"vote": "side", "arbiter": "a", role: "broken"})

    assert ending(await run_flow(flow)) == ("failed", "agent_error", "broken")


@virtual
async def test_a_person_can_settle_a_conflict_or_decline_to():
    async with World(team(sides("x", "y", vote="side", arbiter="human", timeout=5))) as world:
        first, second = await world.run(), await world.run()
        await asyncio.sleep(10)

        [question] = first.waiting_for
        assert (first.status, question.kind) == ("waiting", "question")
        assert question.input["conflicts"] == [{"field": "side", "values": {"v0": "x", "v1": "y"}}]
        assert (await world.approve(first, {"side": "z"})).output == {"side": "z"}
        assert ending(await world.reject(second)) == ("failed", "conflict", "parallel")


@virtual
async def test_the_merger_gets_a_votes_decision_and_is_known_by_its_name():
    flow = [sides("x", "y", "y", vote="side", merge="same"), {"value": "{{ same.decision }}"}]

    assert (await run_flow(flow)).output == {"side": "y", "n": 1}


@pytest.mark.full
@pytest.mark.parametrize(("items", "batches"), [(8, [8]), (70, [32, 32, 6])])
@virtual
async def test_the_synthesizer_hears_of_branches_in_batches(items, batches):
    async with World(team({"map": "input", "do": "a", "concurrency": 1})) as world:
        result = await world.run(list(range(items)))
        record = await world.record(result.id)

    entries = [
        e for (actor, _), log in record.journals.items() if actor == SYNTHESIZER for e in log
    ]
    assert [sum(isinstance(e, BranchArrived) for e in each.events) for each in entries] == batches
    assert result.output == [f"A({n})" for n in range(items)]
