"""Retries, breakers, fallbacks and loop detection."""

import asyncio
import itertools

import pytest

from callboard import CallboardError, ToolError
from callboard.contracts.models import ModelFault
from support.model_server import calls, echo
from support.world import World, by_agent, in_turn, system, tool_results, user, virtual

SYSTEM = ("router", "synthesizer", "watchdog")
DOWN = ModelFault("transient", "HTTP 503")
LOOK = in_turn(calls(("look", {"key": "k"})), lambda request: tool_results(request)[-1])


def one(**agent):
    return {"agents": {"a": {"instructions": "a", **agent}}}


def looking(look, **tool):
    return one(tools=["look"]) | {"tools": {"look": {"python": look, "effect": "read", **tool}}}


async def codes(world, count, **options):
    """Runs tasks one after another, giving breakers a moment to hear of each."""
    found = []
    for _ in range(count):
        result = await world.run(**options)
        found.append(result.error.code if result.error else "ok")
        await asyncio.sleep(0.2)
    return found


@virtual
async def test_retries_back_off_from_one_to_eight_seconds_with_jitter():
    times = []
    async with World(one(retries=7), lambda _: times.append(world.bus.now()) or DOWN) as world:
        result = await world.run()

    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert (result.error.code, len(waits)) == ("model_unavailable", 7)
    assert 1 <= waits[0] <= 1.6 < waits[1] <= 3.1 < waits[2]
    assert all(5 < wait <= 8.01 for wait in waits[3:])
    assert len({round(wait, 2) for wait in waits[3:]}) > 1


@virtual
async def test_a_retry_honours_retry_after_and_repeats_no_finished_work():
    looks, times = [], []

    def script(request):
        times.append(world.bus.now())
        return ModelFault("transient", "429", 30) if len(times) == 2 else LOOK(request)

    async with World(looking(lambda key: looks.append(key) or "found"), script) as world:
        assert ((await world.run()).output, looks) == ("found", ["k"])
        assert times[2] - times[1] >= 30


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        ("rejected", "model_rejected"),
        ("refused", "content_refused"),
        ("exhausted", "quota_exhausted"),
    ],
)
@virtual
async def test_what_cannot_succeed_later_is_not_retried(kind, code):
    async with World(one(), lambda _: ModelFault(kind, "No.")) as world:
        assert ((await world.run()).error.code, len(world.model.requests)) == (code, 1)


@pytest.mark.parametrize(
    ("error", "tries"), [(ConnectionError("down"), 3), (ValueError("bad"), 1), (ToolError("no"), 1)]
)
@virtual
async def test_a_repeatable_tool_is_retried_only_for_an_outage(error, tries):
    seen = []

    def look(key):
        seen.append(key)
        raise error

    async with World(looking(look, retries=2), LOOK) as world:
        result = await world.run()

        assert (len(seen), [note.code for note in result.degraded]) == (tries, ["tool_error"])


@virtual
async def test_a_breaker_opens_for_every_replica_then_probes_and_closes():
    async with World(one(retries=0), lambda _: DOWN) as world:
        assert await codes(world, 4) == ["model_unavailable"] * 3 + ["breaker_open"]
        await world.start()
        await world.processes[0].stop()
        assert await codes(world, 1) == ["breaker_open"]
        assert len(world.model.requests) == 3

        await asyncio.sleep(61)
        assert await codes(world, 2) == ["model_unavailable", "breaker_open"]
        world.model.script = echo
        await asyncio.sleep(61)
        assert await codes(world, 3) == ["ok"] * 3


@virtual
async def test_a_half_open_breaker_lets_one_probe_through():
    async def slow(request):
        await asyncio.sleep(5)
        return "ok"

    async with World(one(retries=0), lambda _: DOWN) as world:
        await codes(world, 3)
        await asyncio.sleep(61)
        world.model.script = slow
        results = await asyncio.gather(*(world.run(id=f"probe{n}") for n in range(5)))

        assert sorted(result.status for result in results) == ["completed"] + ["failed"] * 4


@virtual
async def test_failures_that_are_few_among_successes_open_nothing():
    async with World(one(retries=0), lambda r: DOWN if user(r) == "bad" else "ok") as world:
        for _ in range(3):
            assert await codes(world, 2, input="bad") == ["model_unavailable"] * 2
            assert await codes(world, 3) == ["ok"] * 3


@virtual
async def test_one_task_cannot_open_a_breaker_for_everyone():
    flows = {"main": "a", "many": {"map": "range(9) | list", "do": "a", "concurrency": 1}}
    async with World(
        one(retries=1) | {"flows": flows}, lambda r: DOWN if user(r) != "go" else "ok"
    ) as world:
        assert (await world.run(flow="many")).status == "failed"
        await asyncio.sleep(1)

        assert await codes(world, 1) == ["ok"]


@virtual
async def test_a_breaker_can_be_configured_and_no_credit_opens_it_at_once():
    async with World(
        one(retries=0, breaker={"failures": 1, "cooldown": 5}), lambda _: DOWN
    ) as world:
        assert await codes(world, 2) == ["model_unavailable", "breaker_open"]
        await asyncio.sleep(6)
        assert await codes(world, 1) == ["model_unavailable"]
    async with World(one(), lambda _: ModelFault("exhausted", "No credit.")) as world:
        assert await codes(world, 2) == ["quota_exhausted", "breaker_open"]


@virtual
async def test_with_its_breaker_open_a_tool_can_serve_its_last_result_marked_as_stale():
    answers = ["fresh"]

    def look(key):
        if not answers:
            raise ConnectionError("down")
        return answers.pop()

    async with World(looking(look, stale=True), LOOK) as world:
        await codes(world, 4, metadata={"tenant": 1})
        same, other = [await world.run(metadata={"tenant": n}) for n in (1, 2)]

        assert (same.output.split("\n")[0], same.degraded[0].code) == ("fresh", "stale")
        assert "Stale" in same.output
        assert other.degraded[0].code == "breaker_open"


@virtual
async def test_one_tenants_last_result_is_never_served_to_another():
    answers = ["fresh"]

    def look(key):
        if not answers:
            raise ConnectionError("down")
        return answers.pop()

    async with World(looking(look, stale=True), LOOK) as world:
        await codes(world, 4, tenant="acme")
        same, *others = [await world.run(tenant=each) for each in ("acme", "globex", None)]

        assert same.degraded[0].code == "stale"
        assert not any("fresh" in other.output for other in others)


def with_fallbacks(rules):
    output = {
        "type": "object",
        "properties": {"intent": {"type": "string"}},
        "required": ["intent"],
    }
    agents = {
        "a": {
            "instructions": "a",
            "output": output,
            "retries": 0,
            "fallback": ["b", "rules", "human"],
        },
        "b": {"instructions": "b", "retries": 0},
        "rules": {"python": rules},
    }
    return {"agents": agents, "flows": {"main": ["a", {"value": "{{ a.intent }}"}]}}


@virtual
async def test_fallbacks_are_tried_in_order_under_the_first_agents_name_and_schema():
    async with World(
        with_fallbacks(lambda text: {"wrong": 1}), by_agent(a=DOWN, b="prose")
    ) as world:
        waiting = await world.run()
        with pytest.raises(CallboardError, match="does not fit the schema"):
            await world.approve(waiting, "refund")
        result = await world.approve(waiting, {"intent": "refund"})

        assert result.output == "refund"
        assert [(note.step, note.code, note.message.split()[-1]) for note in result.degraded] == [
            ("a", "model_unavailable", "b."),
            ("a", "invalid_output", "rules."),
            ("a", "invalid_output", "human."),
        ]


@virtual
async def test_filtered_content_is_not_sent_to_another_model():
    script = by_agent(a=ModelFault("refused", "Filtered."))
    async with World(with_fallbacks(lambda text: {"intent": "x"}), script) as world:
        assert (await world.run()).status == "waiting"
        assert [system(request) for request in world.model.requests] == ["a"]


@virtual
async def test_a_fallback_takes_over_from_a_silent_agent_whose_late_work_is_cancelled():
    async with World(
        with_fallbacks(lambda text: None), lambda _: {"intent": "x"}, start=False
    ) as world:
        await world.start(*SYSTEM, "b")
        first = await world.run()
        began = world.bus.now()
        second = await world.run()

        assert [(r.output, r.degraded[0].code) for r in (first, second)] == [
            ("x", "unavailable")
        ] * 2
        assert world.bus.now() - began < 1
        await world.start("a")
        await asyncio.sleep(5)
        assert (await world.signed.status(first.id)).open_assignments == 0
        assert [system(request) for request in world.model.requests] == ["b", "b"]


def searching(arguments):
    return lambda request: calls(("look", arguments(len(request["messages"]) // 2)))


@pytest.mark.parametrize("key", [lambda n: "blue widgets", lambda n: f"blue widgets {'!' * n}"])
@virtual
async def test_a_loop_is_warned_of_and_then_ended(key):
    async with World(looking(lambda key: "nothing"), searching(lambda n: {"key": key(n)})) as world:
        result = await world.run()

        assert result.error.code == "loop_detected"
        assert ["Warning" in text for text in tool_results(world.model.requests[-1])] == [
            False,
            False,
            True,
            True,
        ]


@pytest.mark.parametrize(
    ("look", "effect"), [(lambda key: f"page {key}", "read"), (lambda key: "done", "idempotent")]
)
@virtual
async def test_paging_and_acting_on_one_thing_after_another_are_not_loops(look, effect):
    async with World(looking(look, effect=effect), searching(lambda n: {"key": n})) as world:
        assert (await world.run()).error.code == "max_steps"
        assert not any("Warning" in text for text in tool_results(world.model.requests[-1]))


class NoSuchOrderError(Exception):
    def __str__(self):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("error", "last"), [(NoSuchOrderError(), "agent_error"), (ConnectionError(), "breaker_open")]
)
@virtual
async def test_bad_rows_do_not_open_a_breaker_but_an_outage_does(error, last):
    def look_up(row):
        raise error

    async with World({"agents": {"a": {"python": look_up}}}) as world:
        assert (await codes(world, 5))[-1] == last
