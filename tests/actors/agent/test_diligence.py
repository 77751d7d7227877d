"""`must_use`, `poll`, and what is and is not a loop."""

import asyncio
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import Agent, CallboardError, Context, Model, Team, Tool, ToolError
from callboard.actors.models.local.client import LocalModel
from callboard.testing import Stage, call
from support.model_server import ModelServer, calls
from support.properties import seeded
from support.world import World, by_agent, in_turn, tool_results, until, virtual

LOOK = calls(("look", {"key": "a"}))


def looking(look=lambda key: "seen", agent=None, **tool):
    tools = {"look": {"python": look, "effect": "read", **tool}}
    tools["edit"] = {"python": lambda key: "saved", "effect": "idempotent"}
    return {"agents": {"a": {"tools": list(tools), **(agent or {})}}, "tools": tools}


def clock():
    return asyncio.get_running_loop().time()


@virtual
async def test_an_answer_is_sent_back_until_each_required_call_has_succeeded():
    def look(key):
        if key == "wrong":
            raise ToolError("No such key.")
        return "seen"

    team = looking(look, {"instructions": "a", "delegates": ["b"], "must_use": ["look", "b"]})
    team["agents"]["b"], team["flows"] = {}, {"main": "a"}
    both = calls(("look", {"key": "wrong"}), ("b", {"task": "check"}))
    script = by_agent(a=in_turn("A guess.", both, "Another.", LOOK, "Known."))
    async with World(team, script) as world:
        assert (await world.run()).output == "Known."
        told = [m["content"] for m in world.model.requests[-1]["messages"] if m["role"] == "user"]
        assert ["call look, and b," in told[1], "call look, and use" in told[2]] == [True, True]


@virtual
async def test_an_agent_that_will_not_look_fails():
    async with World(looking(agent={"must_use": "look"})) as world:
        result = await world.run()
        assert (result.error.code, result.usage.model_calls) == ("tool_not_used", 3)


@pytest.mark.full
@pytest.mark.parametrize(("key", "forced"), [("a", [True, False]), ("wrong", [True, False, False])])
async def test_a_local_model_is_held_to_a_call_until_one_has_ended(
    tmp_path, monkeypatch, key, forced
):
    def look(key: str) -> str:
        if key == "wrong":
            raise ToolError("No such key.")
        return "seen"

    replies = [calls(("look", {"key": key})), *[LOOK] * (key == "wrong"), "Known."]
    with ModelServer(in_turn(*replies)) as server:

        async def endpoint(_):
            return server.url, "key"

        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(LocalModel, "endpoint", endpoint)
        tool = Tool("look", python=look, effect="read")
        agent = Agent("a", model=Model(local="some/model"), tools=[tool], must_use=[tool])
        assert (await Team("shop", agents=[agent]).run("go")).output == "Known."

    assert [each.get("tool_choice") == "required" for each in server.requests] == forced


def test_reminders_leave_the_corrections_of_a_schema_alone():
    def look():
        return 3

    clerk = Agent("a", model="m", tools=[Tool("stock", python=look)], must_use=[look], output=int)
    stage = Stage(clerk).model("a", "1", "2", call("stock"), "three", "iii", "3")
    assert stage.run("go").unwrap() == 3


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"must_use": ["lok"]}, "Did you mean 'look'"),
        ({"must_use": ["look"], "max_steps": 1}, "two model calls"),
        ({"tools": [Tool("look", python=lambda: 1, poll=5)]}, "needs"),
        ({"tools": [Tool("look", python=lambda: 1, effect="read", poll=5, cache=True)]}, "never"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, cause):
    keys = {"tools": [Tool("look", python=lambda: 1)], **keys}
    with pytest.raises(CallboardError, match=cause):
        Team("shop", agents=[Agent("a", model="m", **keys)])


def poller(times, ready_at=8):
    async def look(key):
        times.append(clock())
        return "done" if len(times) >= ready_at else "pending"

    return look


def until_done(request):
    return "Ready." if "done" in tool_results(request) else LOOK


@pytest.mark.full
@virtual
async def test_polls_keep_their_distance_across_kills_and_use_no_working_time_or_slot():
    times = []
    team = looking(poller(times), {"timeout": 30, "concurrency": 1}, poll="10m")
    async with World(team, lambda r: "Hi." if "quick" in str(r) else until_done(r)) as world:
        task = await world.submit()
        await until(lambda: len(times) == 1)
        assert ((await world.run("quick")).output, len(times)) == ("Hi.", 1)
        await world.stop()
        await world.start()
        result = await world.result(task)

        assert (result.output, result.degraded, len(times)) == ("Ready.", [], 8)
        assert all(600 <= later - earlier < 660 for earlier, later in pairwise(times))
        assert "Warning" not in str(world.model.requests[-1])


@virtual
async def test_only_identical_calls_are_kept_apart():
    times = []
    reply = calls(*(("look", {"key": key}) for key in "aab"))
    async with World(looking(poller(times), poll=5), in_turn(reply, "Done.")) as world:
        await world.run()
        assert [round(time - times[0]) for time in times] == [0, 0, 5]


async def test_a_function_agent_polls_too(bus):
    times = []

    async def lead(_, context: Context):
        while await context.call("look", key="a") != "done":
            pass
        return "Ready."

    team = looking(poller(times, 3), {"python": lead}, poll="100ms")
    async with World(team, bus=bus) as world:
        assert (await world.run()).output == "Ready."
        assert min(later - earlier for earlier, later in pairwise(times)) > 0.09


@virtual
async def test_a_cancel_ends_a_poll():
    times = []
    async with World(looking(poller(times), poll="1h"), until_done) as world:
        task = await world.submit()
        await asyncio.sleep(60)
        await task.cancel()
        assert (await world.result(task)).status == "cancelled"
        await asyncio.sleep(3700)
        assert len(times) == 1


def outcome_of(replies):
    @virtual
    async def run():
        team = looking(lambda key: "the same", {"max_steps": 40})
        async with World(team, in_turn(*replies, "Done.")) as world:
            return await world.run(), "Warning" in str(world.model.requests[-1])

    result, warned = run()
    return result.error and result.error.code, warned


@pytest.mark.full
@settings(seeded, max_examples=10)
@given(
    st.lists(
        st.from_regex(r"SKU-00[0-9]{1,2}", fullmatch=True), min_size=6, max_size=9, unique=True
    )
)
def test_different_lookups_with_one_answer_are_no_loop(keys):
    assert outcome_of([calls(("look", {"key": key})) for key in keys]) == (None, False)


@pytest.mark.parametrize("together", [False, True])
def test_the_same_check_after_each_new_edit_is_no_loop(together):
    edits = [("edit", {"key": n}) for n in range(7)]
    rounds = [[calls(edit, *LOOK.calls)] if together else [calls(edit), LOOK] for edit in edits]
    assert outcome_of([reply for each in rounds for reply in each]) == (None, False)


@pytest.mark.parametrize("length", [1, 2, 3])
@pytest.mark.parametrize("together", [False, True])
def test_a_cycle_of_calls_is_a_loop(length, together):
    cycle = [("look", {"key": "a"}), ("edit", {"key": 1}), ("look", {"key": "b"})][:length]
    replies = [calls(*cycle)] if together else [calls(each) for each in cycle]
    assert outcome_of(replies * 8) == ("loop_detected", True)
