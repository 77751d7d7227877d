"""Budgets are reserved before each call, so the bill never passes them."""

import asyncio
import json

import pytest

from callboard import CallboardError
from callboard.contracts.models import ModelFault, ModelReply, ToolCall
from support.model_server import HANG
from support.world import World, system, virtual

LIMIT = 500


class Meter:
    """A model that always uses its whole output limit, and keeps the bill."""

    def __init__(self, calls=lambda request: ()):
        self.tokens = self.usd = 0
        self.calls = calls

    async def __call__(self, request):
        used, wrote = len(json.dumps(request["messages"])) // 3, request["max_output_tokens"]
        self.tokens += used + wrote
        self.usd += (used + 2 * wrote) / 1e6
        await asyncio.sleep(1)
        asked = tuple(ToolCall(*call) for call in self.calls(request))
        return ModelReply("ok", asked, input_tokens=used, output_tokens=wrote)


def forever(request):
    return [("step", {"n": len(request["messages"])})]


def looping(**agent):
    return {
        "agents": {"a": {"instructions": "a", "tools": ["step"], "max_steps": 1000, **agent}},
        "tools": {"step": {"python": lambda n: n, "effect": "read"}},
        "model": {"max_output_tokens": LIMIT},
    }


@virtual
async def test_an_endless_loop_stops_at_its_budget_and_says_what_was_needed_and_left():
    meter = Meter(forever)
    async with World(looping() | {"budget": {"tokens": 10_000}}, meter) as world:
        result = await world.run()

        assert result.error.code == "budget_exhausted"
        assert f"{10_000 - meter.tokens:,} tokens left of 10,000" in result.error.message
        assert "needs up to" in result.error.message
        assert result.usage.input_tokens + result.usage.output_tokens == meter.tokens > 7000


@pytest.mark.full
@pytest.mark.parametrize("budget", [{"tokens": 30_000}, {"usd": 0.05}])
@virtual
async def test_forty_racing_branches_never_pass_the_budget_and_use_most_of_it(budget):
    meter = Meter(forever)
    flow = {"map": "range(40) | list", "do": "a", "concurrency": 40}
    async with World(looping() | {"budget": budget, "flows": {"main": flow}}, meter) as world:
        await world.start()
        result = await world.run()

        [(unit, limit)] = budget.items()
        assert 0.9 * limit <= getattr(meter, unit) <= limit
        assert result.usage.usd == pytest.approx(meter.usd)


@pytest.mark.full
@virtual
async def test_a_request_waits_for_loans_that_may_come_back():
    async def thrifty(request):
        await asyncio.sleep(1)
        return ModelReply("ok", input_tokens=5, output_tokens=5)

    flow = {"map": "range(40) | list", "do": "a", "concurrency": 40}
    async with World(
        looping() | {"budget": {"tokens": 2000}, "flows": {"main": flow}}, thrifty
    ) as world:
        assert (await world.run()).output == ["ok"] * 40


@virtual
async def test_an_agents_budget_covers_its_delegates():
    def calls(request):
        hand_on = [("a", {"task": str(n)}) for n in range(4)]
        return (
            hand_on
            if system(request) == "boss" and len(request["messages"]) == 2
            else forever(request)
        )

    meter, team = Meter(calls), looping()
    team["agents"]["boss"] = {
        "instructions": "boss",
        "delegates": ["a"],
        "budget": {"tokens": 8000},
    }
    async with World(team | {"flows": {"main": "boss"}}, meter) as world:
        result = await world.run()

        assert "boss's budget" in result.error.message
        assert 6000 < meter.tokens <= 8000


@virtual
async def test_calls_lost_in_crashes_count_as_spent():
    async with World(looping() | {"budget": {"tokens": 3000}}, lambda _: HANG) as world:
        task = await world.submit()
        for _ in range(4):
            await asyncio.sleep(10)
            await world.stop()
            await world.start()

        assert (await world.result(task)).error.code == "budget_exhausted"
        assert len(world.model.requests) == 3


@pytest.mark.parametrize(("maybe_billed", "calls"), [(True, 3), (False, 10)])
@virtual
async def test_a_failed_call_counts_only_if_it_may_have_been_billed(maybe_billed, calls):
    fault = ModelFault("transient", "Down.", maybe_billed=maybe_billed)
    async with World(looping(retries=9) | {"budget": {"tokens": 3000}}, lambda _: fault) as world:
        await world.run()

        assert len(world.model.requests) == calls


@virtual
async def test_fallbacks_and_summaries_draw_on_the_same_budget():
    meter, team = Meter(forever), looping(max_steps=6, keep_rounds=2, fallback=["b"])
    team["agents"]["b"] = {"tools": ["step"], "max_steps": 1000, "keep_rounds": 2}
    async with World(team | {"budget": {"tokens": 12_000}, "flows": {"main": "a"}}, meter) as world:
        result = await world.run()

        assert {note.code for note in result.degraded} == {"max_steps", "compacted"}
        assert result.error.code == "budget_exhausted"
        assert 9000 < meter.tokens <= 12_000


@virtual
async def test_a_parked_assignment_holds_no_budget():
    meter = Meter(
        lambda request: [("ask_human", {"question": "?"})] if system(request) == "asker" else ()
    )
    agents = {"asker": {"instructions": "asker", "tools": ["ask_human"]}, "b": {}}
    flow = {"parallel": ["asker", "b"]}
    team = {
        "agents": agents,
        "flows": {"main": flow},
        "budget": {"tokens": 1500},
        "model": {"max_output_tokens": LIMIT},
    }
    async with World(team, meter) as world:
        result = await world.run()

        assert (result.status, result.usage.model_calls) == ("waiting", 2)


@virtual
async def test_one_warning_is_given_at_the_set_share():
    async with World(
        looping() | {"budget": {"tokens": 10_000, "warn_at": 0.5}}, Meter(forever)
    ) as world:
        task = await world.submit()
        [warning] = [event async for event in task.events() if event.type == "budget.warning"]

        assert 5000 <= warning.data["spent"]["tokens"] < 8500


@virtual
async def test_a_small_budget_is_usable_without_setting_an_output_limit():
    team = {"agents": {"a": {}}, "budget": {"tokens": 2000}, "model": {"max_output_tokens": None}}
    async with World(team, Meter()) as world:
        assert (await world.run()).output == "ok"


@virtual
async def test_a_usd_budget_needs_a_price():
    with pytest.raises(CallboardError, match="price"):
        World({"agents": {"a": {}}, "budget": {"usd": 1}, "model": {"price": None}})


@virtual
async def test_a_server_that_passes_what_was_reserved_is_noted():
    reply = ModelReply("ok", output_tokens=5000)
    async with World(looping() | {"budget": {"tokens": 2000}}, lambda _: reply) as world:
        assert [note.code for note in (await world.run()).degraded] == ["over_reservation"]
