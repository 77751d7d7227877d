"""A quota holds for all tasks together, and wastes little of itself."""

import asyncio
import json
from collections import Counter
from datetime import UTC, datetime

import pytest

from callboard import CallboardError
from callboard._operations.health import health_of
from callboard.actors.router.quota import CHECKPOINT_EVENTS, OVERDUE_SECONDS, QuotaLedger
from callboard.actors.runtime.journal import Journal
from callboard.contracts import messages as m
from callboard.contracts.events.task import ShareRequested
from callboard.contracts.models import ModelReply, ToolCall
from callboard.contracts.quotas import Quota
from callboard.contracts.usage import NOTHING, Amount
from support.model_server import HANG
from support.world import World, tool_results, until, user, virtual

OUTPUT = 500


class Meter:
    """A model that uses its whole output limit. It bills each call to its input's first word."""

    def __init__(self, *, loops=False, seconds=1):
        self.loops, self.seconds, self.bills = loops, seconds, []

    async def __call__(self, request):
        used = len(json.dumps(request["messages"])) // 3
        self.bills.append((user(request).split()[0], clock(), used + OUTPUT))
        await asyncio.sleep(self.seconds)
        if user(request) == "hang":
            return HANG
        asked = (ToolCall("step", {"n": len(request["messages"])}),) if self.loops else ()
        return ModelReply(user(request), asked, input_tokens=used, output_tokens=OUTPUT)

    def tokens(self, who=None, hour=None):
        return sum(
            tokens
            for whose, at, tokens in self.bills
            if who in (None, whose) and hour in (None, at // 3600)
        )


def clock():
    return asyncio.get_running_loop().time()


def team(flow="a", **quotas):
    return {
        "agents": {"a": {"instructions": "a", "tools": ["step"], "max_steps": 1000}},
        "tools": {"step": {"python": lambda n: n, "effect": "read"}},
        "model": {"max_output_tokens": OUTPUT},
        "flows": {"main": flow},
        "quotas": quotas,
    }


def tokens(limit, per="hour"):
    return {"tokens": limit, "per": per}


async def run_many(world, count, input="go", **options):
    tasks = [await world.submit(input, **options) for _ in range(count)]
    results = [await world.result(task) for task in tasks]
    return Counter(result.error.code if result.error else "ok" for result in results)


async def ledger(world, tenant=None):
    account = world.definition.quotas().accounts(tenant, world.bus.now())[0]
    journal = Journal(world.signed, QuotaLedger(), m.ROUTER, account.journal, m.QUOTA)
    await journal.catch_up()
    return journal


@pytest.mark.full
@pytest.mark.parametrize("loops", [False, True])
@virtual
async def test_many_tasks_on_two_routers_never_pass_the_quota_and_use_nearly_all(loops):
    meter = Meter(loops=loops)
    async with World(team(team=tokens(20_000)), meter) as world:
        await world.start()
        ended = await run_many(world, 60)

    assert 18_500 < meter.tokens() <= 20_000
    assert ended.keys() == ({"quota_exhausted"} if loops else {"ok", "quota_exhausted"})


async def test_the_quota_holds_on_a_real_bus(bus):
    meter = Meter(seconds=0.01)
    async with World(team(team=tokens(10_000, "month")), meter, bus=bus) as world:
        await world.start()
        ended = await run_many(world, 30)

    assert 9000 < meter.tokens() <= 10_000
    assert ended == {"ok": len(meter.bills), "quota_exhausted": 30 - len(meter.bills)}


@pytest.mark.full
@virtual
async def test_a_usd_quota_and_a_budget_both_hold_over_racing_branches():
    meter, flow = Meter(loops=True), {"map": "['x'] * 20", "do": "a", "concurrency": 20}
    limits = team(flow, team={"usd": 0.05, "per": "day"}) | {"budget": {"usd": 0.03}}
    async with World(limits, meter) as world:
        first, second = await world.run(), await world.run()

    assert 0.027 < first.usage.usd <= 0.03 and "budget has" in first.error.message
    assert 0.047 < first.usage.usd + second.usage.usd <= 0.05 and "quota" in second.error.message


@pytest.mark.full
@virtual
async def test_each_tenant_has_its_own_quota_inside_the_teams():
    meter = Meter(loops=True)
    quotas = {"team": tokens(30_000), "tenant": tokens(5000), "tenants": {"acme": tokens(12_000)}}
    async with World(team(**quotas), meter) as world:
        for tenant in ("acme", "globex", "initech"):
            await run_many(world, 3, tenant, tenant=tenant)
        refused = await world.run("globex", tenant="globex")
        unowned = await world.run("nobody")

    assert 10_500 < meter.tokens("acme") <= 12_000
    assert 4000 < meter.tokens("globex") <= 5000
    assert 4000 < meter.tokens("initech") <= 5000
    assert 28_000 < meter.tokens() <= 30_000
    assert "the tenant's quota for this hour" in refused.error.message
    assert "the team's quota" in unowned.error.message and "30,000" not in unowned.error.message


@pytest.mark.full
@virtual
async def test_tenants_that_race_for_the_last_of_the_teams_quota_all_end():
    meter = Meter(loops=True)
    async with World(team(["a", "a"], team=tokens(9000), tenant=tokens(4000)), meter) as world:
        names = ["acme", "globex", "initech"] * 8
        tasks = [await world.submit(name, tenant=name) for name in names]
        for task in tasks:
            await world.result(task)

        assert clock() < 60
    assert 8000 < meter.tokens() <= 9000 and max(map(meter.tokens, names)) <= 4000


@pytest.mark.full
@virtual
async def test_a_loop_that_runs_into_the_next_period_spends_that_periods_quota():
    meter = Meter(loops=True, seconds=100)
    await asyncio.sleep(3600 - 150)
    limits = team(team=tokens(8000))
    limits["agents"]["a"]["timeout"] = "2h"
    async with World(limits, meter) as world:
        result = await world.run()
        await asyncio.sleep(1)

        assert (await ledger(world)).state.spent.tokens == meter.tokens(hour=1) <= 8000
    assert meter.tokens() > 8000 and "renews at 2027-01-15 10:00 UTC" in result.error.message


@virtual
async def test_a_raised_quota_holds_for_the_same_period_and_remembers_what_was_spent():
    meter = Meter(loops=True)
    async with World(team(team=tokens(5000)), meter) as world:
        await world.run()
        await world.stop()
        world.edit(team(team=tokens(9000)))
        await world.start()
        await world.run()

    assert 7500 < meter.tokens() <= 9000


@virtual
async def test_the_loan_of_an_agent_that_died_counts_as_spent():
    meter = Meter()
    async with World(team(team=tokens(3000)), meter, start=False) as world:
        await world.start("router", "watchdog")
        agent, task = await world.start("a"), await world.submit("hang")
        await until(lambda: meter.bills)
        await agent.stop()
        assert (await world.result(task)).error.code == "unavailable"
        await asyncio.sleep(1)

        state = (await ledger(world)).state
        assert state.spent.tokens >= meter.tokens() and not state.slices


@virtual
async def test_a_draw_waits_for_a_slice_that_is_out_but_not_for_ever():
    meter, limits = Meter(), team(team=tokens(1800))
    limits["agents"]["a"]["timeout"] = "50m"
    async with World(limits, meter) as world:
        await world.submit("hang")
        await until(lambda: meter.bills)
        await world.run("first")
        result = await world.run("second")

        assert result.error.code == "quota_exhausted"
        assert OVERDUE_SECONDS <= clock() < OVERDUE_SECONDS + 130


@virtual
async def test_a_wait_for_the_quota_shows_until_it_is_over():
    meter = Meter(seconds=20)
    async with World(team(team=tokens(1700)), meter) as world:
        await world.submit("first")
        await until(lambda: meter.bills)
        waiting = await world.submit("second")
        await asyncio.sleep(1)

        [wait] = (await waiting.status()).outages
        [problem] = (await health_of(world.service)).problems
        assert (wait.agent, wait.service, problem.subject) == ("a", "quota:team", "quota:team")
        assert "callboard resume" in wait.reason

        await until(lambda: len(meter.bills) == 2)
        assert (await waiting.status()).outages == []


@pytest.mark.full
@virtual
async def test_slow_tools_do_not_tie_up_a_scarce_quota():
    async def slow(n):
        await asyncio.sleep(900)

    def script(request):
        asked = () if tool_results(request) else (ToolCall("step", {"n": 1}),)
        return ModelReply("ok", asked, input_tokens=10, output_tokens=10)

    limits = team(team=tokens(4000))
    limits["tools"]["step"] |= {"python": slow, "timeout": "1h"}
    async with World(limits, script) as world:
        assert await run_many(world, 8) == {"ok": 8}
        assert clock() < 910


@virtual
async def test_a_task_that_is_cancelled_while_it_waits_takes_nothing():
    meter = Meter(seconds=20)
    async with World(team(team=tokens(1700)), meter) as world:
        running = await world.submit("first")
        await until(lambda: meter.bills)
        waiting = await world.submit("second")
        await asyncio.sleep(1)
        await waiting.cancel()
        await world.result(running)
        await asyncio.sleep(1)

        state = (await ledger(world)).state
        assert (state.spent.tokens, state.on_loan, state.waiting) == (meter.tokens(), NOTHING, {})
        assert len(meter.bills) == 1


@virtual
async def test_a_task_draws_once_for_its_steps_and_holds_nothing_while_it_waits_for_a_person():
    meter, flow = Meter(), ["a", "a", "a", {"gate": "blocking"}, "a"]
    async with World(team(flow, team=tokens(10**6)), meter) as world:
        waiting = await world.run()
        await asyncio.sleep(1)

        state = (await ledger(world)).state
        assert (state.spent.tokens, state.on_loan) == (meter.tokens(), NOTHING)
        assert len(await world.events(waiting.id, ShareRequested)) == 1
        assert (await world.approve(waiting)).status == "completed"


@pytest.mark.full
@virtual
async def test_a_new_router_reads_only_the_end_of_a_long_journal():
    meter = Meter()
    async with World(team(team=tokens(10**6)), meter) as world:
        for _ in range(260):
            await world.run()
        await asyncio.sleep(1)
        journal = await ledger(world)

        assert journal.head.seq > 500 and len(journal.claims) < 2 * CHECKPOINT_EVENTS * 2 / 3
        assert journal.state.spent.tokens == meter.tokens()

        await world.stop()
        await world.start()
        assert await run_many(world, 1) == {"ok": 1}


async def test_draws_that_arrive_together_share_an_entry(bus):
    meter = Meter(seconds=0)
    async with World(team(team=tokens(10**9, "month")), meter, bus=bus, start=False) as world:
        tasks = [await world.submit() for _ in range(60)]
        await world.start()
        for task in tasks:
            await world.result(task)

        async def is_settled():
            return (await ledger(world)).state.spent.tokens == meter.tokens()

        await until(is_settled)
        assert (await ledger(world)).head.seq < 2 * len(tasks)


@virtual
async def test_a_team_without_quotas_stores_nothing_for_them():
    async with World(team(), Meter()) as world:
        result = await world.run()

        record = await world.record(result.id)
        assert {entry.version for entries in record.journals.values() for entry in entries} == {1}
        assert not any(subject.endswith(m.QUOTA) for subject in world.broker.logs)


@pytest.mark.parametrize(
    ("per", "now", "ends"),
    [
        ("hour", "2027-12-31 23:59:59", "2028-01-01"),
        ("day", "2028-02-28 00:00", "2028-02-29"),
        ("month", "2028-01-31 12:00", "2028-02-01"),
        ("month", "2028-02-01 00:00", "2028-03-01"),
        ("month", "2027-12-15 08:00", "2028-01-01"),
    ],
)
def test_periods_follow_the_calendar_in_utc(per, now, ends):
    now, ends = (datetime.fromisoformat(t).replace(tzinfo=UTC).timestamp() for t in (now, ends))
    first, last, later = (Quota(Amount(1), per).account(None, t) for t in (now, ends - 0.001, ends))

    assert first == last and first.ends == ends and later.journal != first.journal


@pytest.mark.parametrize(
    ("quotas", "said"),
    [
        ({"team": {"per": "day"}}, "add `usd`, `tokens` or both"),
        ({"team": {"usd": 1}}, "per"),
        ({"usd": 1}, "team, tenant, tenants"),
        ({"tenants": {"a": tokens(1) | {"token": 1}}}, "Did you mean 'tokens'"),
        ({"team": {"usd": 1, "per": "week"}}, "month"),
        ({"tenants": {"a/b": tokens(1)}}, "no / or @"),
    ],
)
def test_a_bad_quota_is_refused_with_its_cure(quotas, said):
    with pytest.raises(CallboardError, match=said):
        World(team(**quotas))


def test_a_usd_quota_needs_prices():
    unpriced = team(tenants={"acme": {"usd": 1, "per": "day"}}) | {"model": {"price": None}}
    with pytest.raises(CallboardError, match="quota needs prices"):
        World(unpriced)


@virtual
async def test_a_task_that_sleeps_holds_none_of_a_quota():
    shop = team(["a", {"sleep": "3d"}], team=tokens(10**6, "month"))
    async with World(shop, Meter()) as world:
        task = await world.submit()
        await asyncio.sleep(10)
        assert (await task.status()).wakes_at
        assert (await ledger(world)).state.on_loan == NOTHING
