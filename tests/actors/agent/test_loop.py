"""The model and tool loop."""

import asyncio
import json
import threading

import pytest
from pydantic import BaseModel

from callboard import Context
from callboard.contracts.events.assignment import AssignmentEnded
from support.model_server import HANG, calls
from support.world import World, in_turn, tool_results, until, user, virtual


def team(*tools, **agent):
    return {
        "tools": {tool.__name__: {"python": tool, "effect": "read"} for tool in tools},
        "agents": {"a": {"instructions": "A", "tools": [t.__name__ for t in tools], **agent}},
    }


def results(request):
    return "|".join(tool_results(request))


def double(n: int) -> int:
    return n * 2


class Intent(BaseModel):
    intent: str
    urgent: bool = False


@virtual
async def test_instructions_are_the_system_message_and_the_input_is_text_or_json():
    async with World(team(instructions="Say {{ input }}")) as world:
        assert (await world.run("{{ 1 + 1 }}")).output == "Say {{ input }}({{ 1 + 1 }})"
        await world.run({"é": [1]})
        assert json.loads(user(world.model.requests[1])) == {"é": [1]}


@virtual
async def test_the_calls_of_one_reply_run_at_once_and_answer_in_order():
    together = asyncio.Barrier(3)

    async def meet(n: int):
        await together.wait()
        await asyncio.sleep(3 - n)
        return n

    script = in_turn(calls(*[("meet", {"n": n}) for n in range(3)]), results)
    async with World(team(meet, timeout=4), script) as world:
        assert (await world.run()).output == "0|1|2"


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        (("duoble", {"n": 1}), "not_allowed", "Did you mean 'double'?"),
        (("double", {"n": "many"}), "bad_arguments", "integer"),
        (("double", {}), "bad_arguments", "required"),
        (("double", {"n": 1, "extra": 2}), "bad_arguments", "extra"),
        (("double", '{"n": '), "bad_arguments", "JSON object"),
        (("divide", {"n": 0}), "tool_error", "ZeroDivisionError"),
    ],
)
@virtual
async def test_a_failed_call_reaches_the_model_as_an_error_and_is_in_degraded(call, code, words):
    def divide(n: int):
        return 1 / n

    async with World(team(double, divide), in_turn(calls(call), results)) as world:
        result = await world.run()

    error = json.loads(result.output)["error"]
    assert error["code"] == code
    assert words in error["message"]
    assert [(note.step, note.code) for note in result.degraded] == [("a", code)]


@virtual
async def test_max_steps_bounds_model_calls():
    def script(request):
        return calls(("double", {"n": len(request["messages"])}))

    async with World(team(double, max_steps=3), script) as world:
        result = await world.run()

    assert (result.error.code, result.usage.model_calls) == ("max_steps", 3)


@virtual
async def test_timeout_aborts_a_model_call_that_hangs():
    async with World(team(timeout=5), lambda _: HANG) as world:
        assert (await world.run()).error.code == "timeout"
        assert len(world.model.aborted) == 1


@virtual
async def test_working_time_adds_up_over_calls():
    async def slow(request):
        await asyncio.sleep(2)
        return calls(("double", {"n": len(request["messages"])}))

    async with World(team(double, timeout=5), slow) as world:
        assert (await world.run()).error.code == "timeout"
        assert len(world.model.requests) == 3


@virtual
async def test_concurrency_is_kept_and_a_long_queue_expires_nothing():
    busy, seen = [], []

    async def slow(request):
        busy.append(1)
        seen.append(len(busy))
        await asyncio.sleep(50)
        busy.pop()
        return "done"

    async with World(team(timeout=60, concurrency=2), slow) as world:
        tasks = [await world.submit(n) for n in range(10)]
        assert [(await world.result(task)).output for task in tasks] == ["done"] * 10
    assert max(seen) == 2


@virtual
async def test_waiting_for_a_person_is_not_working_time():
    spec = {"agents": {"a": {"tools": ["ask_human"], "timeout": 5}}}
    async with World(spec, in_turn(calls(("ask_human", {"question": "Which?"})), results)) as world:
        waiting = await world.run()
        await asyncio.sleep(300)
        assert (await world.approve(waiting, "Blue")).output == "Blue"


@virtual
async def test_an_input_that_is_not_accepted_costs_no_model_call():
    async with World(team(accepts=Intent)) as world:
        result = await world.run({"urgent": True})
        assert (result.error.code, world.model.requests) == ("bad_input", [])
        assert "intent" in result.error.message
        assert (await world.run({"intent": "refund"})).status == "completed"


@virtual
async def test_a_bad_output_goes_back_with_its_error():
    async with World(team(output=Intent), in_turn({"urgent": True}, {"intent": "x"})) as world:
        assert (await world.run()).output == {"intent": "x", "urgent": False}
        assert "intent" in world.model.requests[1]["messages"][-1]["content"]


@virtual
async def test_corrections_are_bounded():
    async with World(team(output=Intent), lambda _: "No.") as world:
        result = await world.run()
    assert (result.error.code, result.usage.model_calls) == ("invalid_output", 3)


@virtual
async def test_read_file_reads_within_its_roots_only(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("12 lanterns")
    (tmp_path / "private.txt").write_text("hidden")
    spec = {"tools": {"read_file": {"roots": ["notes"]}}, "agents": {"a": {"tools": "read_file"}}}
    reads = calls(*[("read_file", {"path": p}) for p in ("notes/a.txt", "notes/../private.txt")])

    async with World(spec, in_turn(reads, results), base=tmp_path) as world:
        result = await world.run()

    assert "12 lanterns" in result.output
    assert "hidden" not in result.output
    assert len(result.degraded) == 1


async def test_a_sync_tool_that_blocks_holds_up_no_other_task(tmp_path):
    entered, release = threading.Event(), threading.Event()

    def block():
        entered.set()
        return release.wait(30)

    def script(request):
        return in_turn(calls(("block", {})), results)(request) if user(request) == "slow" else "ok"

    async with World(team(block), script, bus=tmp_path / "store.db") as world:
        slow = await world.submit("slow")
        await until(entered.is_set)
        assert (await world.run("quick")).output == "ok"
        assert await world.events(slow.id, AssignmentEnded) == []
        release.set()
        assert (await world.result(slow)).output == "true"


async def test_context_is_never_prompted_and_deps_are_never_stored(tmp_path):
    seen = []

    def look(context: Context):
        seen.append(context)
        return "ok"

    script, deps = in_turn(calls(("look", {}), ("look", {})), results), {"pool": "live-object"}
    async with World(team(look), script, deps=deps, bus=tmp_path / "store.db") as world:
        await world.run(id="t1", metadata={"user": "only-for-code"})

    assert (seen[0].task_id, seen[0].metadata) == ("t1", {"user": "only-for-code"})
    assert seen[0].deps is deps
    assert seen[0].idempotency_key != seen[1].idempotency_key
    prompts = json.dumps(world.model.requests)
    for hidden in ("only-for-code", "live-object", seen[0].idempotency_key, "context"):
        assert hidden not in prompts
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("store.db*") if file.is_file())
    assert b"only-for-code" in stored
    assert b"live-object" not in stored
