"""A model that leads other agents."""

import asyncio
import json

import pytest

from support.model_server import HANG, calls
from support.world import World, by_agent, in_turn, system, tool_results, user, virtual


def team(**agents):
    agents = {name: {"instructions": name, **keys} for name, keys in agents.items()}
    return {"agents": agents, "flows": {"main": next(iter(agents))}}


def ask(agent, *tasks):
    return calls(*[(agent, {"task": task}) for task in tasks])


def last_result(request):
    return tool_results(request)[-1]


def requests_of(world, agent):
    return [request for request in world.model.requests if system(request) == agent]


def codes(result):
    return [note.code for note in result.degraded]


@virtual
async def test_a_child_has_nothing_of_its_parent_and_the_parent_only_its_answer():
    def ledger():
        return "parent-result"

    def scratch():
        return "child-result"

    spec = team(boss={"delegates": "aide", "tools": "ledger"}, aide={"tools": "scratch"})
    spec["tools"] = {f.__name__: {"python": f, "effect": "read"} for f in (ledger, scratch)}
    script = by_agent(
        boss=in_turn(calls(("ledger", {})), ask("aide", "count"), last_result),
        aide=in_turn(calls(("scratch", {}), ("ledger", {})), "seven"),
    )
    async with World(spec, script) as world:
        result = await world.run("parent-input")

    first, second = requests_of(world, "aide")
    assert [m["content"] for m in first["messages"]] == ["aide", "count"]
    assert [tool["name"] for tool in first["tools"]] == ["scratch"]
    assert "not_allowed" in last_result(second)
    assert "parent-" not in json.dumps(second)
    assert "child-result" not in json.dumps(requests_of(world, "boss"))
    assert json.loads(result.output) == {"status": "completed", "output": "seven"}
    assert result.usage.model_calls == 5


@virtual
async def test_max_children_run_at_once_and_waiting_for_them_is_not_working_time():
    busy, seen = [], []

    async def aide(request):
        busy.append(1)
        seen.append(len(busy))
        await asyncio.sleep(20)
        busy.pop()
        return user(request)

    spec = team(boss={"delegates": "aide", "max_children": 2, "timeout": 5}, aide={})
    boss = in_turn(ask("aide", *"abcde"), lambda r: [json.loads(t) for t in tool_results(r)])
    async with World(spec, by_agent(boss=boss, aide=aide)) as world:
        result = await world.run()

    assert [each["output"] for each in json.loads(result.output)] == list("abcde")
    assert max(seen) == 2


@pytest.mark.parametrize(
    ("accepts", "arguments", "input"),
    [
        ({"type": "object", "properties": {"n": {"type": "integer"}}}, {"n": 3}, '{"n":3}'),
        ({"type": "array", "items": {"type": "integer"}}, {"task": [1, 2]}, "[1,2]"),
    ],
)
@virtual
async def test_accepts_gives_a_delegate_its_arguments(accepts, arguments, input):
    spec = team(boss={"delegates": "aide"}, aide={"accepts": accepts})
    wrong = dict.fromkeys(arguments, "words")
    boss = in_turn(calls(("aide", wrong), ("aide", arguments)), "done")
    async with World(spec, by_agent(boss=boss)) as world:
        assert codes(await world.run()) == ["bad_arguments"]
    assert [user(request) for request in requests_of(world, "aide")] == [input]


@virtual
async def test_the_hop_limit_ends_endless_delegation():
    spec = team(a={"delegates": "b"}, b={"delegates": "a"}) | {"max_hops": 3}

    def deeper(request):
        return ask(request["tools"][0]["name"], user(request) + "+")

    async with World(spec, in_turn(deeper, "done")) as world:
        result = await world.run("x")

    assert (result.output, codes(result)) == ("done", ["max_hops"])
    assert {user(r) for r in world.model.requests} == {"x", "x+", "x++", "x+++"}


@virtual
async def test_a_long_answer_is_shortened_and_can_be_read():
    spec = team(boss={"delegates": "aide", "max_result_chars": 200}, aide={})
    script = by_agent(boss=in_turn(ask("aide", "write"), last_result), aide="x" * 5000)
    async with World(spec, script) as world:
        result = await world.run()

    assert len(result.output) < 400
    assert "of 5000 characters" in result.output
    assert "read_ref" in [tool["name"] for tool in world.model.requests[-1]["tools"]]
    assert codes(result) == ["shortened"]


@pytest.mark.parametrize("invented", ["ref:" + "0" * 32, "notes/made-up.txt"])
@virtual
async def test_a_report_cannot_invent_refs_and_what_is_unresolved_reaches_the_result(invented):
    report = {"summary": "Fine", "refs": ["notes/a.txt"], "unresolved": ["Who paid?"]}
    script = by_agent(
        boss=in_turn(ask("aide", "Check notes/a.txt"), last_result),
        aide=in_turn(report | {"refs": [invented]}, report),
    )
    async with World(team(boss={"delegates": "aide"}, aide={"output": "report"}), script) as world:
        result = await world.run()

    assert invented in requests_of(world, "aide")[1]["messages"][-1]["content"]
    assert json.loads(result.output)["output"]["refs"] == ["notes/a.txt"]
    assert [(n.step, n.code, n.message) for n in result.degraded] == [
        ("aide", "unresolved", "Who paid?")
    ]


@virtual
async def test_the_same_work_is_dispatched_once():
    boss = in_turn(ask("aide", "x", "x"), ask("aide", "x"), lambda r: tool_results(r))
    async with World(team(boss={"delegates": "aide"}, aide={}), by_agent(boss=boss)) as world:
        answers = json.loads((await world.run()).output)

    assert [json.loads(answer)["output"] for answer in answers] == ["aide(x)"] * 3
    assert len(requests_of(world, "aide")) == 1


@virtual
async def test_work_is_not_given_again_to_the_agent_that_failed_it():
    spec = team(boss={"delegates": "aide"}, aide={"timeout": 5})
    boss = in_turn(ask("aide", "x"), ask("aide", "x"), lambda r: tool_results(r))
    async with World(spec, by_agent(boss=boss, aide=lambda _: HANG)) as world:
        result = await world.run()

    assert [json.loads(each)["status"] for each in json.loads(result.output)] == ["failed"] * 2
    assert codes(result) == ["timeout", "already_failed"]
    assert len(requests_of(world, "aide")) == 1


@pytest.mark.parametrize("work", ["the whole", "a part"])
@virtual
async def test_work_cannot_be_passed_back_to_an_ancestor(work):
    script = by_agent(
        a=in_turn(ask("b", "a part"), "done"), b=in_turn(ask("a", work), "did it myself")
    )
    async with World(team(a={"delegates": "b"}, b={"delegates": "a"}), script) as world:
        result = await world.run("the whole")

    assert (result.output, codes(result)) == ("done", ["circular"])
    assert len(requests_of(world, "a")) == 2
    assert "Do it yourself" in last_result(requests_of(world, "b")[1])


@virtual
async def test_agents_with_one_slot_each_that_delegate_to_each_other_finish():
    spec = team(a={"delegates": "b", "concurrency": 1}, b={"delegates": "a", "concurrency": 1})

    def deeper(request):
        other = request["tools"][0]["name"]
        return "bottom" if len(user(request)) > 4 else ask(other, user(request) + "+")

    script = in_turn(deeper, lambda request: json.loads(last_result(request))["output"])
    async with World(spec, script) as world:
        tasks = [await world.submit(str(n)) for n in range(4)]
        assert [(await world.result(task)).output for task in tasks] == ["bottom"] * 4


@virtual
async def test_two_children_that_each_want_the_other_s_work_do_not_wait_for_ever():
    spec = team(boss={"delegates": ["a", "b"]}, a={"delegates": "b"}, b={"delegates": "a"})
    script = by_agent(
        boss=in_turn(calls(("a", {"task": "x"}), ("b", {"task": "y"})), "done"),
        a=in_turn(ask("b", "y"), "a"),
        b=in_turn(ask("a", "x"), "b"),
    )
    async with World(spec, script) as world:
        result = await world.run()
    assert (result.output, codes(result)) == ("done", ["circular"])


@virtual
async def test_shared_work_is_still_done_when_the_first_to_ask_is_cancelled():
    async def after(seconds, reply):
        await asyncio.sleep(seconds)
        return reply

    spec = team(first={"delegates": "aide"}, second={"delegates": "aide"}, quick={}, aide={})
    race = {"parallel": ["first", "quick"], "join": {"need": 1, "first": True}}
    spec["flows"]["main"] = {"parallel": [race | {"as": "race"}, "second"]}
    script = by_agent(
        first=ask("aide", "x"),
        second=in_turn(lambda _: after(1, ask("aide", "x")), last_result),
        quick=lambda _: after(2, "won"),
        aide=lambda _: after(10, "found"),
    )
    async with World(spec, script) as world:
        result = await world.run()

    assert json.loads(result.output["second"]) == {"status": "completed", "output": "found"}
