"""Tool calls, handoffs and progress notes, as listeners to `task.events()` get them."""

import asyncio
import time
from itertools import pairwise

import pytest
from opentelemetry.sdk.resources import Resource

from callboard import Agent, Context, ToolError
from callboard._tasks.event import UNNUMBERED_EVENTS
from callboard.actors.agent.progress import BURST, NOTE_CHARACTERS
from callboard.contracts.models import ModelReply, ToolCall
from callboard.observability.audit import audit
from callboard.observability.export import spans_of
from callboard.testing import Stage, call
from support.chats import Shop, obedient
from support.model_server import calls
from support.world import World, in_turn, until, virtual

SHOWN = ("tool.", "action.", "question.", "handoff", "progress", "step.ended")
FLOW = "0"


def desk(shop=None):
    agents = {"triage": {"handoffs": ["billing"], "delegates": ["clerk"]}, "billing": {}}
    return (shop or Shop()).team(agents | {"clerk": {}})


async def heard(task, after=0):
    events = [event async for event in task.events(after)]
    for event in events:
        assert {*event.data} <= {"id", "time", *UNNUMBERED_EVENTS.get(event.type, event.data)}
    return events


def story(events):
    details = ("tool", "to", "text")
    return [
        " ".join([event.type, *(event.data[key] for key in details if key in event.data)])
        for event in events
        if event.type.startswith(SHOWN) and event.data.get("id") != FLOW
    ]


async def live_and_late(world, input="go"):
    task = await world.submit(input)
    live = asyncio.create_task(heard(task))
    if (result := await world.result(task)).status == "waiting":
        await world.approve(result)
    assert await live == await heard(task)
    return task, await live


def with_tool(function, **settings):
    tools = {"work": {"python": function, "effect": "read"}}
    return {"agents": {"a": {"tools": ["work"], **settings}}, "tools": tools}


def notes(events):
    return [event.data["text"] for event in events if event.type == "progress"]


async def test_every_call_and_handoff_is_told_in_order(bus):
    async with World(desk(), obedient, bus=bus) as world:
        input = "triage: look 7, triage: to billing, billing: refund 7"
        _, events = await live_and_late(world, input)

    assert story(events) == [
        *("tool.started look", "tool.ended look", "handoff billing"),
        *("tool.started refund", "question.asked", "question.closed", "action.started refund"),
        *("tool.ended refund", "action.ended refund", "step.ended"),
    ]
    started, ended, *later = [event.data for event in events if event.type.startswith("tool.")]
    assert (started["id"], started["agent"], started["arguments"]) == (
        "0-0",
        "triage",
        {"key": "7"},
    )
    assert ended == started | {"result": "parcel-7", "time": ended["time"]}
    assert started["call"] != later[0]["call"]
    numbered = [e for e in events if not e.type.startswith(("tool.", "handoff"))]
    assert [event.seq for event in numbered] == list(range(1, len(numbered) + 1))
    assert all(b.seq == a.seq for a, b in pairwise(events) if b not in numbered)


@pytest.mark.parametrize("may_follow", [True, False])
@virtual
async def test_a_read_is_told_while_it_runs(may_follow):
    async with World(desk(), obedient) as world:
        world.bus.has_exported_permissions = not may_follow
        began, delays = world.bus.now(), []
        async for event in (await world.submit("linger 5, linger 3")).events():
            if event.type.startswith("tool."):
                delays.append(world.bus.now() - event.data["time"])

        assert len(delays) == 4 and max(delays) < 0.2 and world.bus.now() - began >= 8


@virtual
async def test_a_listener_that_resumes_anywhere_loses_nothing():
    async with World(desk(), obedient) as world:
        input = "triage: look 1, triage: pay 1, triage: to billing, billing: refund 2, look 3"
        task, events = await live_and_late(world, input)
        for seq in range(1, events[-1].seq + 1):
            got = next(at for at, event in enumerate(events) if event.seq == seq)
            rest = [event for event in await heard(task, seq) if event.type != "text.reset"]
            twice = len(rest) - len(events[got + 1 :])
            assert twice in (0, 1) and rest[twice:] == events[got + 1 :]
            assert all(event.type.startswith("tool.") for event in rest[:twice])


@virtual
async def test_a_function_agents_calls_and_delegates_are_told():
    async def lead(input, context: Context):
        with pytest.raises(ToolError):
            await context.call("missing")
        return await context.ask("clerk", await context.call("look", key="7"))

    agents = {"lead": {"python": lead, "tools": ["look"], "delegates": ["clerk"]}, "clerk": {}}
    async with World(Shop().team(agents), obedient) as world:
        _, events = await live_and_late(world)

    assert story(events) == [
        *("tool.started missing", "tool.ended missing", "tool.started look", "tool.ended look"),
        *("tool.started clerk", "step.ended", "tool.ended clerk", "step.ended"),
    ]
    missing, _, clerk = [event.data for event in events if event.type == "tool.ended"]
    assert missing["error"]["code"] == "not_allowed" and "result" not in missing
    assert (clerk["arguments"], clerk["result"]) == ("parcel-7", "clerk answers parcel-7")


@pytest.mark.parametrize("is_killed", [False, True])
@virtual
async def test_a_call_that_is_cut_short_ends_before_its_step(is_killed):
    shop = Shop()
    async with World(desk(shop), obedient, start=False) as world:
        await world.start(*(name for name in world.actors if name != "triage"))
        agent = await world.start("triage")
        live = asyncio.create_task(heard(task := await world.submit("linger 500")))
        await shop.lingering.wait()
        await (agent.stop() if is_killed else task.cancel())

        assert story(await live) == ["tool.started linger", "tool.ended linger", "step.ended"]
        assert await heard(task) == await live
        assert [e.data["error"]["code"] for e in await live if e.type == "tool.ended"] == [
            "cancelled"
        ]


@virtual
async def test_a_call_that_is_run_again_after_a_crash_is_one_call():
    shop = Shop()
    async with World(desk(shop), obedient) as world:
        live = asyncio.create_task(heard(await world.submit("linger 5")))
        await shop.lingering.wait()
        await world.stop()
        await world.start()

        assert story(await live) == ["tool.started linger", "tool.ended linger", "step.ended"]


@virtual
async def test_a_long_result_is_told_as_the_model_sees_it():
    team = with_tool(lambda: "x" * 5000, max_result_chars=1000)
    async with World(team, in_turn(calls(("work", {})), "Done.")) as world:
        [ended] = [e.data for e in (await live_and_late(world))[1] if e.type == "tool.ended"]

    assert (ended["result"], ended["characters"]) == ("x" * 1000, 5000)


@pytest.mark.full
@virtual
async def test_the_calls_of_a_wide_map_are_all_told():
    team = Shop().team({"a": {"concurrency": 50}})
    team["flows"] = {"main": {"map": "input", "do": "a", "concurrency": 50}}
    async with World(team, obedient) as world:
        events = await heard(await world.submit([f"linger {n % 3}" for n in range(50)]))

    for step in {event.data["id"] for event in events if event.type == "step.dispatched"}:
        own = story(event for event in events if event.data.get("id") == step)
        assert own == ["tool.started linger", "tool.ended linger", "step.ended"]
    assert len(story(events)) == 151


@virtual
async def test_a_draft_is_reset_at_a_handoff():
    class Model:
        async def complete(self, request, on_text):
            if request.messages[0]["content"] == "billing":
                return ModelReply("Done.")
            on_text("One moment.")
            return ModelReply("One moment.", calls=(ToolCall("transfer_to_billing", {}),))

    async with World(desk(), start=False) as world:
        world.model = Model()
        await world.start()
        events = await heard(await world.submit())

    told = [event for event in events if event.type.startswith(("text", "handoff", "tool"))]
    assert [event.type for event in told] == ["text", "handoff", "text.reset"]
    assert (told[1].data["from"], told[2].data["preamble"]) == ("triage", True)


async def test_notes_come_from_every_kind_of_function(bus):
    def work(context: Context):
        context.progress("sync \ud800")
        time.sleep(0.02)
        context.progress(7)

    async def instructions(context: Context):
        context.progress("instructions")
        return "A"

    def guard(output, context: Context):
        context.progress("x" * 5000)
        return output

    team = with_tool(work, instructions=instructions, guard={"output": guard})
    async with World(team, in_turn(calls(("work", {})), "Done."), bus=bus) as world:
        _, events = await live_and_late(world)

    assert story(events) == [
        *("progress instructions", "tool.started work", "progress sync ?", "progress 7"),
        *("tool.ended work", f"progress {'x' * NOTE_CHARACTERS}", "step.ended"),
    ]
    [call] = {event.data["call"] for event in events if event.type.startswith("tool.")}
    assert [e.data.get("call") for e in events if e.type == "progress"] == [None, call, call, None]


@virtual
async def test_a_note_shows_no_secret_nor_the_start_of_one(monkeypatch):
    key, filler = "sk-a1b2c3d4e5f6", "x" * (NOTE_CHARACTERS - 10)
    monkeypatch.setenv("OPENAI_API_KEY", key)

    async def work(context: Context):
        context.progress(f"Trying {key} at postgres://shop:hunter22@db/orders")
        context.progress(filler + key)

    async with World(with_tool(work), in_turn(calls(("work", {})), "Done.")) as world:
        said = notes(await heard(await world.submit()))

    assert said == ["Trying *** at postgres://shop:***@db/orders", f"{filler}***"]


@virtual
async def test_a_flood_of_notes_is_thinned_and_keeps_its_last():
    contexts = []

    async def work(context: Context):
        contexts.append(context)
        for n in range(2000):
            context.progress(f"{n}")
            await asyncio.sleep(0.001)

    async with World(with_tool(work), in_turn(calls(("work", {})), "Done.")) as world:
        said = notes(await heard(task := await world.submit()))
        contexts[0].progress("too late")
        await until(task.result)

    assert said[:BURST] == list(map(str, range(BURST))) and said[-1] == "1999"
    assert 15 < len(said) < 25


@virtual
async def test_a_replay_does_not_repeat_its_notes():
    runs = []

    async def lead(input, context: Context):
        async def branch(key):
            context.progress(f"{key} begins")
            await context.call("look", key=key)
            context.progress(f"{key} is halfway")
            await context.call("look", key=key * 2)

        runs.append(len(runs))
        context.progress(f"run {runs[-1]}")
        for key in "xy":
            await context.call("look", key=key)
            context.progress("again")
        await asyncio.gather(branch("a"), branch("b"))
        await context.sleep("1m")
        context.progress("end")

    async with World(Shop().team({"lead": {"python": lead, "tools": ["look"]}})) as world:
        said = notes((await live_and_late(world))[1])

    halves = ["a begins", "b begins", "a is halfway", "b is halfway"]
    assert said == ["run 0", "again", "again", *halves, "end"] and len(runs) == 2


def test_the_test_kit_shows_notes():
    def look(key: str, context: Context):
        context.progress(f"Looking for {key}")

    stage = Stage(Agent("clerk", model="openai:gpt-4o", tools=[look]))
    stage.model("clerk", call("look", key="7"), "No.", call("look", key="8"), "No.")
    stage.run("7?")
    stage.run("8?")

    assert stage.progress("clerk") == ["Looking for 7", "Looking for 8"]


@virtual
async def test_traces_and_the_audit_name_both_sides_of_a_handoff():
    async with World(desk(), obedient) as world:
        first = await world.run("triage: to billing", session="s")
        second = await world.run("Hi.", session="s")
        records = [await world.record(each.id) for each in (first, second)]

    lines = [line for record in records for line in audit(record) if line.kind == "handoff"]
    assert [(line.caller, line.name, line.outcome) for line in lines] == [
        ("triage", "billing", "handed_off"),
        ("router", "billing", "resumed"),
    ]
    spans = {span.name: span.attributes for span in spans_of(records[0], lambda _: Resource({}))}
    assert spans["invoke_agent triage"]["callboard.handed_to"] == "billing"
    assert spans["invoke_agent billing"]["callboard.handed_by"] == "triage"


def test_a_note_outside_a_task_goes_nowhere():
    assert Context("t").progress("Hello.") is None
