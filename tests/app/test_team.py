"""The public Python API, on real buses and a model behind HTTP."""

import asyncio
import json
import socket
import threading
import uuid

import pytest

from callboard import Agent, CallboardError, Context, Model, Team, tool
from support.model_server import ModelServer, calls, echo, raw
from support.world import in_turn, tool_results


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("CALLBOARD_BUS", "CALLBOARD_HOME", "CALLBOARD_IDENTITY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


def team_at(url, tools=(), **model):
    clerk = Agent("clerk", model=Model("m", base_url=url, **model), instructions="C", tools=tools)
    return Team(f"t{uuid.uuid4().hex}", agents=[clerk], backoff={"first": 0.01, "longest": 0.01})


def test_run_sync_can_be_called_again_and_a_known_id_is_not_run_twice(server, tmp_path):
    team = team_at(server.url)

    assert team.run_sync("hi", id="t/1 é").output == "C(hi)"
    assert team.run_sync("hi", id="t/1 é").usage.model_calls == len(server.requests) == 1
    with pytest.raises(CallboardError) as raised:
        team.run_sync("something else", id="t/1 é")
    assert raised.value.code == "id_conflict"
    assert (tmp_path / ".callboard").is_dir()


async def test_run_sync_inside_a_loop_says_what_to_use(server):
    with pytest.raises(CallboardError, match=r"await team\.run"):
        team_at(server.url).run_sync("hi")


async def test_a_team_file_loads_and_its_functions_get_deps(tmp_path):
    (tmp_path / "rules.py").write_text(
        "from callboard import Context\ndef add(n, context: Context): return n + context.deps\n"
    )
    (tmp_path / "team.yaml").write_text("team: t\nagents: {add: {python: 'rules.py:add'}}\n")
    assert (await Team.load("team.yaml").run(1, deps=2)).output == 3


async def test_concurrent_runs_overlap_and_each_gets_its_own_result(server, bus):
    together = threading.Barrier(8, timeout=30)
    server.script = lambda request: (together.wait(), echo(request))[1]
    team = team_at(server.url)

    results = await asyncio.gather(*(team.run(n, bus=bus) for n in range(8)))

    assert [result.output for result in results] == [f"C({n})" for n in range(8)]


async def test_concurrent_runs_keep_their_own_deps():
    async def whose(input, context: Context):
        return context.deps

    team = Team("t", agents=[Agent("whose", python=whose)])
    results = await asyncio.gather(*(team.run("?", deps=name) for name in "abc"))
    assert [result.output for result in results] == list("abc")


async def test_run_returns_at_an_approval_and_carries_on_after_it(server):
    paid = []

    @tool(effect="once", approval="human")
    def refund(order: str, cents: int) -> str:
        """Pay money back to the customer."""
        paid.append(cents)
        return "paid"

    pay = calls(("refund", {"order": "17", "cents": 5}))
    server.script = in_turn(pay, lambda request: tool_results(request)[0])
    team = team_at(server.url, [refund])

    waiting = await team.run("Broken.", id="t")
    assert (waiting.status, paid) == ("waiting", [])
    async with team.connect() as client:
        await client.approve(waiting.waiting_for[0].id)
    result = await team.run("Broken.", id="t")

    assert (result.output, result.actions[0].outcome, paid) == ("paid", "done", [5])


async def test_a_client_submits_before_any_actor_runs_and_events_resume(server, bus):
    team = team_at(server.url)
    async with team.connect(bus) as client:
        task = await client.submit("hi", id="t")
        assert (await task.status()).status == "running"
        async with team.start(bus):
            events = [event async for event in task.events()]
        assert (await client.task("t").result()).output == "C(hi)"
        assert [event async for event in task.events(after=2)] == events[2:]
        assert [event async for event in task.events(after=len(events))] == []
        with pytest.raises(CallboardError, match="no task"):
            await client.task("other").result()

    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert (events[0].type, events[-1].type) == ("task.opened", "task.ended")
    assert ("step.ended", "clerk") in [(event.type, event.step) for event in events]


@pytest.mark.full
@pytest.mark.parametrize("way", ["run", "result"])
async def test_cancelling_the_await_leaves_the_task_alone(server, way):
    release = threading.Event()
    server.script = lambda request: (release.wait(30), echo(request))[1]
    team = team_at(server.url)

    async def interrupt(wait):
        waiting = asyncio.create_task(wait)
        await server.arrived(1)
        waiting.cancel()
        await asyncio.wait([waiting])
        release.set()

    if way == "run":
        await interrupt(team.run("hi", id="t"))
    else:
        async with team.start() as client:
            await interrupt((await client.submit("hi", id="t")).result())

    assert (await team.run("hi", id="t")).output == "C(hi)"


async def test_a_run_needs_only_the_models_of_its_own_flow(server):
    began, may_end = asyncio.Event(), asyncio.Event()

    async def count(text: str) -> int:
        began.set()
        await may_end.wait()
        return len(text)

    keyless = Model("m", base_url=server.url, api_key_env="NO_SUCH_KEY")
    clerk, counter = Agent("clerk", model=keyless), Agent("counter", python=count)
    team = Team("shop", agents=[clerk, counter], flows={"main": clerk, "count": counter})

    async def overlap():
        await began.wait()
        with pytest.raises(CallboardError, match="NO_SUCH_KEY"):
            await team.run("hi")
        may_end.set()

    counted, _ = await asyncio.gather(team.run("hi", flow="count"), overlap())
    assert (counted.output, server.requests) == (2, [])
    # In a session, it may have to finish a task of any flow.
    with pytest.raises(CallboardError, match="NO_SUCH_KEY"):
        await team.run("hi", flow="count", session="s")


async def test_a_missing_key_names_its_variable(server):
    with pytest.raises(CallboardError, match="NO_SUCH_KEY") as raised:
        await team_at(server.url, api_key_env="NO_SUCH_KEY").run("hi")
    assert (raised.value.code, server.requests) == ("missing_key", [])


async def test_an_unreachable_model_fails_the_task_and_names_the_address():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        result = await team_at(f"http://{address}/v1").run("hi")

    assert (result.status, result.error.code) == ("failed", "model_unavailable")
    assert address in result.error.message


async def test_tokens_reach_a_listener_and_a_retry_resets_them(server, bus):
    chunk = {"choices": [{"index": 0, "delta": {"content": "Half an ans"}}]}
    seen = threading.Event()

    async def draft():
        """Breaks off only once it is seen: a listener that hears of the failure first skips it."""
        yield f"data: {json.dumps(chunk)}\n\n".encode()
        await asyncio.to_thread(seen.wait, 30)

    broken = raw(200, draft(), {"Content-Type": "text/event-stream"})
    replies = iter([broken, "The whole answer, in pieces."])
    server.script = lambda _: next(replies)
    team = team_at(server.url, stream=True)

    async with team.start(bus), team.connect(bus) as client:
        task, events = await client.submit("hi"), []
        async for event in task.events():
            if event.type.startswith("text"):
                events.append(event)
                seen.set()

    shown = "".join(event.data.get("text", "<reset>") for event in events)
    assert shown == "Half an ans<reset>The whole answer, in pieces."
    assert {event.step for event in events} == {"clerk"}


async def test_options_that_have_no_effect_are_named_in_the_log(caplog):
    team = Team(
        f"t{uuid.uuid4().hex}",
        flows={"main": [{"gate": "blocking"}, Agent("a", python=lambda x: x)]},
    )
    async with team.start(actors=[]) as client:
        task = await client.submit("go", id="t", history=[("Hi.", "Hello.")], metadata={"n": 1})
        await task.result()
        await client.submit("go", id="t", metadata={"n": 1})
        assert "keeps its own" not in caplog.text
        await client.submit("go", id="t", metadata={"n": 2})
        with pytest.raises(CallboardError):
            await client.approve("t", "value", retry=True)

    for words in ("`actors` is empty", "`history` has no", "own `metadata`", "with `retry`"):
        assert words in caplog.text
