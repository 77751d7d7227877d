"""What enters a prompt: refs, summaries and history."""

import json
import re

import pytest

from callboard import Context
from callboard.contracts.models import ModelFault
from callboard.contracts.values import REF
from support.model_server import calls
from support.world import World, by_agent, in_turn, system, tool_results, user, virtual

LONG = "".join(f"{n:05d} " for n in range(2000))
OVERFLOW = ModelFault("overflow", "The prompt is too long.")


def team(tool, window=None, **agent):
    return {
        "model": {"context_window": window},
        "tools": {"fetch": {"python": tool, "effect": "read"}},
        "agents": {"a": {"instructions": "A", "tools": "fetch", "max_steps": 40, **agent}},
    }


def codes(result):
    return {note.code for note in result.degraded}


def size(request):
    return len(json.dumps(request["messages"]))


def worker(rounds):
    """Fetches that many times, and answers any request for a summary."""
    made = []

    def script(request):
        if system(request) != "A":
            return "the notes"
        made.append(1)
        return calls(("fetch", {"n": len(made)})) if len(made) <= rounds else "done"

    return script


def record(n: int):
    return {"order": {"id": f"order-{n}"}, "text": f"{n} " * 600}


def assert_well_formed(request):
    asked = [c["id"] for m in request["messages"] for c in m.get("tool_calls", ())]
    roles = " ".join(message["role"] for message in request["messages"])
    assert "user user" not in roles
    assert "assistant assistant" not in roles
    assert asked == [m["tool_call_id"] for m in request["messages"] if m["role"] == "tool"]


@pytest.mark.parametrize("limits", [{"max_result_chars": 5000}, {"window": 2500}])
@virtual
async def test_all_of_a_shortened_result_can_be_read_in_pages(limits):
    refs, pages = [], []

    def reader(request):
        if system(request) != "A":
            return "the notes"
        if not tool_results(request):
            return calls(("fetch", {}))
        last = tool_results(request)[-1]
        if not refs:
            assert "Shortened" in last
            refs.extend(REF.findall(last))
        else:
            text, page, total = re.fullmatch(r"(.*)\n\[Page (\d+) of (\d+)\.\]", last).groups()
            pages.append(text)
            if page == total:
                return "done"
        return calls(("read_ref", {"ref": refs[0], "page": len(pages) + 1}))

    async with World(team(lambda: LONG, **limits), reader) as world:
        result = await world.run()

    assert (result.output, "".join(pages)) == ("done", LONG)
    assert "shortened" in codes(result)


@virtual
async def test_a_ref_passes_through_a_model_to_code_without_its_data():
    async def load(input, context: Context):
        return {"data": await context.make_ref(LONG)}

    async def measure(ref: str, context: Context):
        return len(await context.read_ref(ref))

    async def tail(input, context: Context):
        return (await context.read_ref(input))[-6:]

    def use(request):
        ref = json.loads(user(request))["data"]
        return calls(("fetch", {"ref": ref}), ("tail", {"task": ref}))

    spec = team(measure, delegates="tail") | {"flows": {"main": ["load", "a"]}}
    spec["agents"] |= {"load": {"python": load}, "tail": {"python": tail}}
    async with World(spec, in_turn(use, tool_results)) as world:
        length, end = json.loads((await world.run()).output)

    assert (length, json.loads(end)["output"]) == ("12000", "01999 ")
    assert "00500 " not in json.dumps(world.model.requests)


@virtual
async def test_a_ref_opens_only_for_those_who_were_given_it():
    made = []

    async def load(input, context: Context):
        made.append(await context.make_ref("private"))
        return "nothing"

    async def pry(input, context: Context):
        return await context.read_ref(made[0])

    agents = {"load": {"python": load}, "pry": {"python": pry}}
    async with World({"agents": agents, "flows": {"main": ["load", "pry"]}}) as world:
        assert (await world.run()).error.code == "unknown_ref"


@pytest.mark.parametrize("limits", [{"window": 2000}, {"keep_rounds": 2}])
@virtual
async def test_older_rounds_are_summarised_and_what_matters_stays_verbatim(limits):
    async with World(team(record, keep="order.id", **limits), worker(12)) as world:
        result = await world.run("the input")

    assert (result.output, codes(result)) == ("done", {"compacted"})
    assert result.usage.model_calls == len(world.model.requests) > 13
    for request in world.model.requests:
        assert size(request) / 4 + request["max_output_tokens"] <= 2000
        assert_well_formed(request)
    last = world.model.requests[-1]
    assert (system(last), user(last)) == ("A", "the input")
    assert "the notes" in json.dumps(last)
    assert set(re.findall(r"order-(\d+)", json.dumps(last))) == {str(n) for n in range(1, 13)}


@virtual
async def test_refs_survive_a_summary():
    spec = team(record, keep_rounds=1, max_result_chars=200)
    async with World(spec, worker(4)) as world:
        await world.run()
    assert len(set(REF.findall(json.dumps(world.model.requests[-1])))) == 4


@virtual
async def test_an_overflow_that_the_server_reports_is_recovered_from():
    work = worker(10)
    async with World(team(record), lambda r: OVERFLOW if size(r) > 5000 else work(r)) as world:
        result = await world.run()

    assert result.output == "done"
    assert codes(result) & {"compacted", "shortened"}


@pytest.mark.parametrize(("window", "requests"), [(1000, 0), (None, 1)])
@virtual
async def test_an_input_that_cannot_fit_fails_the_step_and_is_never_cut(window, requests):
    async with World(team(record, window), lambda _: OVERFLOW) as world:
        assert (await world.run(LONG)).error.code == "context_overflow"
    assert [user(request) for request in world.model.requests] == [LONG] * requests


@virtual
async def test_summarize_hands_on_a_summary_made_without_tools():
    spec = team(record) | {"flows": {"main": [{"agent": "a", "summarize": 50}, "b"]}}
    spec["agents"]["b"] = {"instructions": "B"}

    def script(request):
        return "brief" if system(request).startswith("Summarise") else by_agent(A=LONG)(request)

    async with World(spec, script) as world:
        assert (await world.run()).output == "B(brief)"

    summary = world.model.requests[1]
    assert (user(summary), summary["max_output_tokens"]) == (LONG, 50)
    assert not summary.get("tools")


@virtual
async def test_history_shows_the_last_exchanges_of_that_session_only():
    async with World(team(record, history=2)) as world:
        for text in "1234":
            await world.run(text, session="chat")
        await world.run("5", session="other")

    fourth, other = ([m["content"] for m in r["messages"]] for r in world.model.requests[-2:])
    assert fourth == ["A", "2", "A(2)", "3", "A(3)", "4"]
    assert other == ["A", "5"]


@pytest.mark.parametrize("window", [2000, None])
@virtual
async def test_a_long_history_does_not_end_a_session(window):
    def script(request):
        return OVERFLOW if size(request) > 8000 else LONG

    async with World(team(record, window, history=2), script) as world:
        await world.run("first", session="chat")
        result = await world.run("second", session="chat")

    assert (result.status, codes(result)) == ("completed", {"shortened"})
    assert "Shortened" in world.model.requests[-1]["messages"][2]["content"]
