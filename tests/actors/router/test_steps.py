"""Each kind of step does what the manual says."""

import asyncio

import pytest

from support.flows import after, ending, notes, run_flow, team
from support.world import World, system, until, user, virtual


def value(template, name=None, **keys):
    return {"value": template, **({"as": name} if name else {}), **keys}


@pytest.mark.parametrize("flow", ["a", {"agent": "a"}, ["a"], {"do": ["a"]}])
@virtual
async def test_an_agent_step_is_one_assignment(flow):
    result = await run_flow(flow)

    assert (result.status, result.output, result.usage.model_calls) == ("completed", "A(go)", 1)


@virtual
async def test_a_sequence_hands_each_output_to_the_next_step():
    assert (await run_flow(["a", ["b", {"do": ["c"]}], "a"])).output == "A(C(B(A(go))))"


@virtual
async def test_a_failed_step_ends_the_sequence_and_is_named():
    result = await run_flow(["a", "broken", "b"])

    assert ending(result) == ("failed", "agent_error", "broken")
    assert result.usage.model_calls == 1


@virtual
async def test_input_replaces_the_previous_output_with_exactly_what_it_lists():
    listed = {"asked": "{{ input }}", "first": "{{ a }}", "last": "{{ previous }}", "n": 1}

    result = await run_flow(["a", "b", {"agent": "same", "input": listed}])

    assert result.output == {"asked": "go", "first": "A(go)", "last": "B(A(go))", "n": 1}


@pytest.mark.parametrize("input", [None, "", 0, False, [], {}])
@virtual
async def test_an_empty_input_is_still_an_input(input):
    result = await run_flow(["a", {"agent": "same", "input": input}, value(["{{ same }}"])])

    assert result.output == [input]


@virtual
async def test_as_keeps_two_outputs_of_one_agent_apart():
    flow = [{"agent": "a", "as": "draft"}, "a", {"do": ["b", "c"], "as": "both"}]

    result = await run_flow([*flow, value("{{ [draft, a, b, both, task_id] }}")])

    assert result.output == ["A(go)", "A(A(go))", "B(A(A(go)))", "C(B(A(A(go))))", "task0"]


@virtual
async def test_a_step_that_has_not_run_is_null_and_so_are_its_fields():
    result = await run_flow([value("{{ [a, a.x, a.x.y[0]] }}", "early"), "a", value("{{ early }}")])

    assert result.output == [None, None, None]


@virtual
async def test_a_value_needs_no_model_keeps_its_type_and_prefers_fields_to_methods():
    template = {"whole": "{{ input.items }}", "text": "got {{ input.items }}"}

    result = await run_flow(value(template), {"items": [1, "two"]})

    assert result.output == {"whole": [1, "two"], "text": 'got [1,"two"]'}
    assert result.usage.model_calls == 0


@virtual
async def test_data_is_never_evaluated_as_a_template():
    data = "{{ 7 * 7 }} {% if task_id %}"
    flow = [
        value("{{ input }}"),
        value("{{ previous }}.", input="{{ previous }}"),
        {"map": "[previous]", "do": {"agent": "same", "input": "{{ item }}"}},
        {"route": "previous[0]", "cases": {"49": "a"}, "else": {"flow": "inner"}},
    ]

    result = await run_flow(flow, data, {"inner": value("{{ input[0] }}")})

    assert result.output == f"{data}."


@pytest.mark.parametrize(
    "step",
    [
        value("{{ input.absent }}"),
        {"agent": "a", "input": "{{ input.absent }}"},
        {"map": "input", "do": "a"},
        {"route": "input.absent", "cases": {}, "else": "a"},
        {"loop": "same", "until": "input.absent"},
        {"loop": "same", "score": "'high'"},
        {"loop": "same", "score": "10 ** 400"},
        {"gate": "blocking", "when": "1 / 0"},
        {"gate": "blocking", "question": "{{ input.absent }}?"},
    ],
)
@virtual
async def test_an_expression_that_cannot_be_worked_out_fails_its_own_step(step):
    result = await run_flow(step | {"as": "culprit"}, {"present": 1})

    assert ending(result) == ("failed", "bad_expression", "culprit")


@virtual
async def test_parallel_branches_run_at_once_and_are_named_in_the_results():
    meeting = asyncio.Barrier(2)

    async def meet(input):
        await meeting.wait()
        return input

    branches = ["meet", "meet", ["a", "b"], value(1), value(2, "two")]
    result = await run_flow({"parallel": branches}, meet=meet)

    assert result.output == {"meet": "go", "meet_2": "go", "b": "B(A(go))", "branch_4": 1, "two": 2}


@virtual
async def test_a_branch_sees_no_names_of_another_until_they_have_joined():
    branches = ["a", ["slow", value("{{ a }}", "peek")]]

    result = await run_flow(
        [{"parallel": branches}, value("{{ [a, slow, peek] }}")], slow=after(5, "late")
    )

    assert result.output == ["A(go)", "late", None]


@virtual
async def test_a_map_keeps_its_order_and_its_concurrency():
    running, most = set(), []

    async def work(item):
        running.add(item)
        most.append(len(running))
        await asyncio.sleep(10 - item)
        running.remove(item)
        return item * 10

    result = await run_flow(
        {"map": "input", "do": "work", "concurrency": 3}, [*range(8)], work=work
    )

    assert result.output == [0, 10, 20, 30, 40, 50, 60, 70]
    assert max(most) == 3


@virtual
async def test_names_inside_a_map_stay_inside_their_item():
    body = [value("{{ a }}", "before"), {"agent": "a", "input": "{{ item }}"}]
    each = {"map": "[1, 2]", "do": [*body, value("{{ [before, a] }}")], "concurrency": 1}

    result = await run_flow(["a", each, value("{{ [previous, a] }}")])

    assert result.output == [[["A(go)", "A(1)"], ["A(go)", "A(2)"]], "A(go)"]


@virtual
async def test_in_nested_maps_item_is_the_innermost():
    inner = {"map": "item", "do": value("{{ item + 1 }}")}

    result = await run_flow(
        {"map": "input", "do": [inner, value("{{ item + previous }}")]}, [[1, 2], [], [7]]
    )

    assert result.output == [[1, 2, 2, 3], [], [7, 8]]


@virtual
async def test_a_map_over_nothing_gives_an_empty_list():
    result = await run_flow({"map": "input", "do": "a"}, [])

    assert (result.status, result.output, result.degraded) == ("completed", [], [])


@pytest.mark.parametrize(
    ("choice", "agent"),
    [("yes", "A"), ("yes\n", "A"), (2, "B"), (2.0, "B"), (True, "C"), (1, "D"), (None, "D")],
)
@virtual
async def test_a_route_gives_its_own_input_to_the_matching_case(choice, agent):
    route = {"route": "previous", "input": "x", "cases": {"yes": "a", 2: "b", True: "c"}}

    assert (await run_flow(route | {"else": "d"}, choice)).output == f"{agent}(x)"


@virtual
async def test_a_route_with_no_match_and_no_else_fails_and_lists_the_cases():
    result = await run_flow({"route": "input", "cases": {"refund": "a"}})

    assert ending(result) == ("failed", "no_route", "route")
    assert "'go'" in result.error.message and "refund" in result.error.message


async def scored_loop(scores, **keys):
    """Round n is scored `scores[n - 1]`. Gives the loop's output, its names, and how far it got."""
    rounds = []

    def count(number):
        rounds.append(number + 1)
        return number + 1

    body = ["count", value("{{ input[count - 1] }}", "mark"), value("{{ count }}")]
    loop = {"loop": body, "input": 0, "max_rounds": len(scores), **keys}
    result = await run_flow([loop, value("{{ [previous, count, mark] }}")], scores, count=count)
    return result.output, len(rounds), notes(result)


@virtual
async def test_a_loop_keeps_the_round_that_met_until_even_if_another_scored_higher():
    assert await scored_loop([9, 5, 7], until="mark == 5", score="mark") == ([2, 2, 5], 2, [])


@virtual
async def test_until_can_be_met_in_the_last_round():
    assert await scored_loop([1, 5], until="mark == 5") == ([2, 2, 5], 2, [])


@virtual
async def test_an_exhausted_loop_keeps_its_best_round_and_says_so():
    outcome = await scored_loop([3, 8, 8, 1], until="mark > 9", score="mark")

    assert outcome == ([2, 2, 8], 4, [("loop", "loop_exhausted")])


@virtual
async def test_an_exhausted_loop_without_a_score_keeps_its_last_round():
    outcome = await scored_loop([3, 8, 1], until="mark > 9")

    assert outcome == ([3, 3, 1], 3, [("loop", "loop_exhausted")])


@virtual
async def test_a_loop_stops_after_patience_rounds_without_a_higher_score():
    outcome = await scored_loop([0, -1, 2, 2, None, 9], until="false", score="mark", patience=2)

    assert outcome == ([3, 3, 2], 5, [("loop", "loop_exhausted")])


@virtual
async def test_an_unmet_loop_runs_else_on_its_best_round():
    keys = {"until": "false", "score": "mark", "else": value("{{ previous }}: {{ mark }}")}

    assert await scored_loop([3, 8, 1], **keys) == (["2: 8", 2, 8], 3, [])


@virtual
async def test_a_loop_without_until_runs_every_round_and_is_not_degraded():
    assert await scored_loop([3, 8, 1], score="mark") == ([2, 2, 8], 3, [])


@virtual
async def test_a_round_sees_the_names_of_the_round_before():
    body = [{"agent": "a", "input": "{{ b or 'new' }}"}, "b", value("{{ a }}")]

    assert (await run_flow({"loop": body, "max_rounds": 2})).output == "A(B(A(new)))"


@pytest.mark.full
@virtual
async def test_a_loop_of_thousands_of_rounds_needs_no_deep_stack():
    loop = {"loop": value("{{ previous + 1 }}"), "max_rounds": 2000}

    assert (await run_flow(loop, 0)).output == 2000


@virtual
async def test_a_loop_that_keeps_wrapping_its_output_fails_cleanly():
    loop = {"loop": {"parallel": [{"gate": "blocking", "when": "false"}]}, "max_rounds": 2000}

    assert ending(await run_flow(loop)) == ("failed", "too_deep", "loop")


@virtual
async def test_peers_read_each_others_posts_until_the_compared_field_agrees():
    heard = []

    def swayed(input):
        heard.append(input)
        return {"side": "no" if input == "go" else input["posts"]["firm"]["side"], "by": "swayed"}

    debate = {"debate": ["firm", "swayed"], "max_rounds": 5, "join": {"agree_on": "side"}}
    result = await run_flow(debate, firm=lambda _: {"side": "yes", "by": "firm"}, swayed=swayed)

    posts = {"firm": {"side": "yes", "by": "firm"}, "swayed": {"side": "no", "by": "swayed"}}
    assert heard == ["go", {"input": "go", "you": "swayed", "posts": posts}]
    assert result.output == {"side": "yes", "by": "firm"}


@virtual
async def test_a_debate_that_never_agrees_is_settled_by_its_join_after_the_last_round():
    rounds = []
    peers = {"yes": lambda input: rounds.append(input) or {"side": 1}, "no": lambda _: {"side": 0}}
    debate = {"debate": ["yes", "no"], "max_rounds": 3}

    stuck = await run_flow(debate | {"join": {"vote": "side"}}, **peers)
    judged = await run_flow(debate | {"join": {"vote": "side", "arbiter": "same"}}, **peers)

    assert ending(stuck) == ("failed", "conflict", "debate")
    assert judged.output["conflicts"] == [{"field": "side", "values": {"yes": 1, "no": 0}}]
    assert len(rounds) == 6


@virtual
async def test_a_sub_flow_sees_only_its_input_and_shows_only_its_output():
    inner = [value("{{ [input, a] }}", "seen"), "a", value("{{ seen }}")]
    flow = ["a", {"flow": "inner", "input": "given"}, value("{{ [inner, a, input] }}")]

    result = await run_flow(flow, flows={"inner": inner})

    assert result.output == [["given", None], "A(go)", "go"]


@virtual
async def test_summarize_hands_on_a_bounded_summary_in_place_of_the_output():
    flow = [{"agent": "a", "summarize": 20}, value("{{ [previous, a] }}")]

    def script(request):
        return "long " * 500 if system(request) == "A" else "short"

    async with World(team(flow), script) as world:
        assert (await world.run()).output == ["short", "short"]

    summarising = world.model.requests[1]
    assert "long " * 500 in user(summarising)
    assert summarising["max_output_tokens"] == 20


@virtual
async def test_editing_the_team_does_not_change_a_task_under_way():
    async with World(team(["a", {"gate": "blocking"}, "b"])) as world:
        waiting = await world.run()
        await world.stop()
        world.edit(team(["c", "d"]))
        await world.start()

        assert (await world.approve(waiting)).output == "B(A(go))"
        assert (await world.run()).output == "D(C(go))"


@pytest.mark.parametrize(("of_team", "of_task"), [(30, None), (None, 30), (30, 99), (99, 30)])
@virtual
async def test_the_earlier_deadline_fails_the_task_and_stops_its_work(of_team, of_task):
    stopped = asyncio.Event()

    async def slow(input):
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            stopped.set()
            raise

    async with World(team(["a", "slow", "b"], slow=slow) | {"deadline": of_team}) as world:
        result = await world.run(deadline=of_task)
        await until(stopped.is_set)

    assert ending(result) == ("failed", "deadline", "slow")
    assert (result.output, result.usage.model_calls) == ("A(go)", 1)
