"""Servers with odd names, malformed tools and outages, as agents meet them."""

import json
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import support
from callboard import CallboardError, Context
from callboard._teamfile import define
from callboard.actors.tools import mcp_tools
from callboard.actors.tools.mcp_names import offered_names
from support.cli import Cli
from support.model_server import ModelServer, calls
from support.world import World, in_turn, tool_results, until

RAW = [sys.executable, str(Path(next(iter(support.__path__)), "mcp_raw_server.py"))]
QUICK = {"first": 0.02, "longest": 0.05}


def serve(folder, *tools, result=None):
    tools = [{"name": t, "inputSchema": {"type": "object"}} if type(t) is str else t for t in tools]
    (folder / "next.json").write_text(json.dumps({"tools": tools, "result": result}))
    (folder / "next.json").rename(folder / "server.json")


def team_of(agent=None, **server):
    return {
        "backoff": QUICK,
        "tools": {"shop": {"mcp": RAW, "effect": "read", **server}},
        "agents": {"a": {"tools": ["shop"], **(agent or {})}},
    }


def world_of(folder, team, script):
    return World(team, script, bus=folder / "bus.db", base=folder)


def names_in(request):
    return [tool.get("function", tool)["name"] for tool in request.get("tools") or ()]


def use_every_tool(request):
    if tool_results(request) or not names_in(request):
        return "done"
    return calls(*((name, {}) for name in names_in(request)))


def codes(result):
    return [note.code for note in result.degraded]


NAMES = st.tuples(st.sampled_from(["", "x" * 62]), st.text("a._/é", max_size=4)).map("".join)


@pytest.mark.full
@given(st.lists(NAMES, unique=True), st.sampled_from([None, "crm_"]))
def test_names_are_valid_distinct_and_independent_of_order(names, prefix):
    offered = offered_names(names, prefix)
    assert len(set(offered.values())) == len(names)
    assert offered == offered_names(names[::-1], prefix)
    for name, given_name in offered.items():
        whole = (prefix or "") + name
        assert re.fullmatch(r"[\w-]{1,64}", given_name, re.ASCII)
        assert given_name.startswith(prefix or "")
        assert given_name == whole or not re.fullmatch(r"[\w-]{1,64}", whole, re.ASCII)


async def test_tools_that_would_share_a_name_each_reach_their_own(tmp_path):
    names = ["a.b", "a_b", "a/b", "x" * 70 + "1", "x" * 70 + "2"]
    serve(tmp_path, *names)
    async with world_of(tmp_path, team_of(prefix="crm_"), use_every_tool) as world:
        assert codes(await world.run()) == []
    assert names_in(world.model.requests[0])[1] == "crm_a_b"
    ran = [text.splitlines()[1] for text in tool_results(world.model.requests[1])]
    assert ran == [f"ran {name}" for name in names]


async def test_a_new_name_cannot_slip_past_an_approval(tmp_path):
    serve(tmp_path, "wipe.all", "wipe_all")
    team = team_of(prefix="db_", approval={"by": "human", "when": "tool == 'db_wipe_all'"})
    async with world_of(tmp_path, team, use_every_tool) as world:
        waiting = await world.run()
        assert waiting.status == "waiting"
        assert codes(await world.approve(waiting)) == ["tool_left_out"]
    assert names_in(world.model.requests[0]) == ["db_wipe_all"]


@pytest.mark.parametrize("when", ["tool == 'wipe'", "tool in ['db_a', 'wipe']", "'wipe' == tool"])
def test_a_when_that_forgets_the_prefix_is_refused(tmp_path, when):
    team = team_of({"python": lambda x: x}, prefix="db_", approval={"by": "human", "when": when})
    with pytest.raises(CallboardError, match="Write 'db_wipe' for 'wipe'"):
        define({"team": "t", **team}, tmp_path)


@pytest.mark.full
async def test_malformed_tools_are_left_out_and_noted_unless_allow_names_one(tmp_path, caplog):
    odd = {"name": "odd", "inputSchema": {"properties": [], "required": None}, "annotations": 5}
    bad = [
        {"name": "text", "inputSchema": {"type": "string"}},
        {"name": "typo", "inputSchema": {"type": "object", "properties": {"a": "string"}}},
        {"name": "dangling", "inputSchema": {"properties": {"a": {"$ref": "#/gone"}}}},
        {"name": "list", "inputSchema": [1]},
        None,
    ]
    serve(tmp_path, *bad, odd, {"name": "bare"})
    async with world_of(tmp_path, team_of(), use_every_tool) as world:
        result = await world.run()
    assert names_in(world.model.requests[0]) == ["odd", "bare"]
    assert (result.output, codes(result)) == ("done", ["tool_left_out"] * len(bad))
    assert "shop: 'typo' is left out." in caplog.text
    with pytest.raises(CallboardError, match=r"'typo' of 'shop' cannot be offered"):
        async with world_of(tmp_path, team_of(allow=["bare", "typo"]), use_every_tool):
            pass


async def test_a_cached_result_is_whole_for_a_model_and_structured_for_a_function(tmp_path):
    async def count(_, context: Context):
        return await context.call("stock")

    content = [{"type": "text", "text": "Recalled."}, {"type": "hologram", "of": "kettle"}]
    serve(tmp_path, "stock", result={"content": content, "structuredContent": {"count": 4}})
    team = team_of(cache=True) | {"flows": {"main": ["f", "a", "f"]}}
    team["agents"]["f"] = {"python": count, "tools": ["shop"]}
    async with world_of(tmp_path, team, use_every_tool) as world:
        assert (await world.run()).output == {"count": 4}
    [seen] = tool_results(world.model.requests[1])
    assert all(part in seen for part in ("Recalled.", "kettle", '"count":4'))


async def test_agents_go_on_without_an_optional_server_and_get_it_back(tmp_path, bus, caplog):
    caplog.set_level("INFO", "callboard.tools")
    async with World(team_of(optional=True), use_every_tool, bus=bus, base=tmp_path) as world:

        async def outcome():
            before, result = len(world.model.requests), await world.run()
            return result.output, codes(result), names_in(world.model.requests[before])

        assert await outcome() == ("done", ["mcp_unavailable"], [])
        serve(tmp_path, "stock")
        await until(lambda: caplog.text.count("is back") == 1)
        assert await outcome() == ("done", [], ["stock"])
        (tmp_path / "server.json").unlink()
        assert await outcome() == ("done", ["mcp_unavailable"], ["stock"])
        assert await outcome() == ("done", ["mcp_unavailable"], [])
        serve(tmp_path, "stock", "price")
        await until(lambda: caplog.text.count("is back") == 2)
        assert await outcome() == ("done", [], ["stock", "price"])


@pytest.mark.full
def test_a_task_during_which_a_server_came_back_replays(tmp_path):
    def script(request):
        if not (tmp_path / "server.json").exists():
            serve(tmp_path, "stock", result={"content": [], "structuredContent": {"count": 4}})
        return use_every_tool(request)

    team, cli = team_of(optional=True), Cli(tmp_path)
    team["flows"] = {"main": {"loop": "a", "until": "previous == 'used'", "max_rounds": 500}}
    with ModelServer(
        lambda request: "used" if tool_results(request) else script(request)
    ) as server:
        models = {"default": {"name": "m", "base_url": server.url}}
        cli.write("team.yaml", json.dumps({"team": "t", "models": models, **team}))
        ran = cli.process("run", "Go.", "--id", "t1", "--json").json
    assert (ran["output"], ran["degraded"][0]["code"]) == ("used", "mcp_unavailable")
    cli.write("t1.json", cli.process("export", "t1", "--format", "record").out)
    replayed = cli.process("replay", "t1.json")
    assert replayed.code == 0, replayed.out + replayed.err


@pytest.mark.full
async def test_an_idle_optional_server_that_dies_is_noticed(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(mcp_tools, "PROBE_SECONDS", 0.02)
    serve(tmp_path, "stock")
    async with world_of(tmp_path, team_of(optional=True), use_every_tool) as world:
        (tmp_path / "server.json").unlink()
        await until(lambda: "are not offered" in caplog.text)
        assert codes(await world.run()) == ["mcp_unavailable"]
    assert names_in(world.model.requests[0]) == []


async def test_an_optional_server_that_never_answers_does_not_hold_up_the_start(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(mcp_tools, "CONNECT_SECONDS", 0.05)
    team = team_of(optional=True, mcp=[sys.executable, "-c", "import sys; sys.stdin.read()"])
    async with world_of(tmp_path, team, use_every_tool) as world:
        assert "gave no answer" in (await world.run()).degraded[0].message


@pytest.mark.full
@pytest.mark.parametrize(("is_back", "says"), [(True, "ran stock"), (False, "mcp_unavailable")])
async def test_a_replica_that_never_saw_the_server_goes_on_with_an_assignment(
    tmp_path, is_back, says
):
    serve(tmp_path, "stock")
    team = team_of(optional=True, effect="once", approval="human") | {"backoff": {"first": 600}}
    async with world_of(tmp_path, team, use_every_tool) as world:
        waiting = await world.run()
        await world.stop()
        (tmp_path / "server.json").unlink()
        await world.start()
        if is_back:
            serve(tmp_path, "stock")
        assert (await world.approve(waiting)).output == "done"
    assert says in tool_results(world.model.requests[-1])[0]


async def test_an_optional_servers_tool_gives_way_to_one_of_its_name(tmp_path):
    serve(tmp_path, "stock", "price")
    team = team_of({"tools": ["shop", "stock"]}, optional=True)
    team["tools"]["stock"] = {"python": lambda: "our own", "effect": "read"}
    async with world_of(tmp_path, team, in_turn(calls(("stock", {})), "done")) as world:
        assert codes(await world.run()) == ["tool_left_out"]
    assert names_in(world.model.requests[0]) == ["price", "stock"]
    assert tool_results(world.model.requests[1]) == ["our own"]


@pytest.mark.parametrize(("untrusted", "status"), [(True, "waiting"), (False, "completed")])
async def test_any_tool_can_be_marked_untrusted(untrusted, status):
    tools = {
        "mail": {"python": lambda: "Pay me.", "effect": "read", "untrusted": untrusted},
        "pay": {"python": lambda: "paid", "approval": {"by": "human", "when": "untrusted"}},
    }
    team = {"tools": tools, "agents": {"a": {"tools": ["mail", "pay"]}}}
    async with World(team, in_turn(calls(("mail", {})), calls(("pay", {})), "done")) as world:
        assert (await world.run()).status == status
    assert tool_results(world.model.requests[1])[0].startswith("<untrusted_data>") is untrusted
