"""Work waits out an outage, and an input that breaks a sound service fails alone."""

import asyncio
from collections import Counter

import pytest

from callboard import Context
from callboard._tasks.submissions import Submission
from callboard.contracts.events.assignment import ModelRequested, Parked
from callboard.contracts.models import ModelFault
from support.model_server import HANG, calls, echo
from support.world import World, by_agent, in_turn, tool_results, until, user, virtual

DOWN = ModelFault("transient", "HTTP 503", cause="down")
ERROR = ModelFault("transient", "HTTP 500")
NO_CREDIT = ModelFault("exhausted", "The account is out of credit.")
WRONG_KEY = ModelFault("rejected", "That key is not valid.", cause="denied")
LOOK = in_turn(lambda r: calls(("look", {"key": user(r)})), lambda r: tool_results(r)[-1])


def team(max_wait="10m", **agent):
    breaker = {} if max_wait is None else {"breaker": {"max_wait": max_wait}}
    return {"agents": {"a": {"instructions": "a", **agent}}} | breaker


def looking(look, max_wait="10m", **tool):
    tools = {"look": {"python": look, "effect": "read", **tool}}
    return team(max_wait, tools=["look"]) | {"tools": tools}


def clock():
    return asyncio.get_running_loop().time()


def failing_for(seconds, fault):
    end = clock() + seconds
    return lambda request: fault if clock() < end else echo(request)


async def run_all(world, inputs, *, at_once=16, **options):
    """Gives each input's error code, or `ok`."""
    slots = asyncio.Semaphore(at_once)

    async def run(number, input):
        async with slots:
            row = Submission(input, f"{options.get('tenant')}{number}", **options)
            task = await world.service.submit(row)
            world.tasks.append(task.id)
            result = await world.result(task)
        return (result.error or next(iter(result.degraded), None) or Ok).code

    return await asyncio.gather(*(run(*each) for each in enumerate(inputs)))


class Ok:
    code = "ok"


@pytest.mark.full
@pytest.mark.parametrize("fault", [DOWN, ERROR, NO_CREDIT, WRONG_KEY])
@virtual
async def test_a_batch_outlasts_an_outage_and_hardly_calls_meanwhile(fault):
    async with World(team(None), failing_for(200, fault)) as world:
        assert await run_all(world, map(str, range(40)), batch=True) == ["ok"] * 40
        assert len(world.model.requests) < 40 + 16 * 3 + 30


@virtual
async def test_work_does_not_wait_unless_it_is_told_to():
    async with World(team(None), failing_for(30, DOWN)) as world:
        assert (await world.run()).error.code == "model_unavailable"
    async with World(team(0), failing_for(30, DOWN)) as world:
        assert await run_all(world, ["row"], batch=True) == ["model_unavailable"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "code"),
    [(DOWN, "model_unavailable"), (NO_CREDIT, "quota_exhausted"), (WRONG_KEY, "model_rejected")],
)
@virtual
async def test_the_wait_shows_and_ends_with_its_cause(fault, code):
    async with World(team("5m"), lambda _: fault) as world:
        began, task = clock(), await world.submit()
        await asyncio.sleep(100)
        waiting = await task.status()
        result = await world.result(task)

        [outage] = waiting.outages
        assert (waiting.status, outage.agent, outage.service) == ("running", "a", "model:default")
        assert (outage.reason, round(outage.until - outage.since)) == (fault.message, 300)
        assert (result.error.code, result.outages) == (code, [])
        assert fault.message in result.error.message and "max_wait" in result.error.message
        assert 300 <= clock() - began < 310


@virtual
async def test_the_outage_leaves_the_status_when_the_model_is_back():
    down = failing_for(30, DOWN)
    script = lambda r: DOWN if down(r) is DOWN else HANG if tool_results(r) else LOOK(r)  # noqa: E731
    async with World(looking(lambda key: "found"), script) as world:
        task = await world.submit()
        await until(lambda: any(map(tool_results, world.model.requests)))
        await asyncio.sleep(1)

        assert (await task.status()).outages == []


@pytest.mark.full
@virtual
async def test_parked_work_holds_no_slot_no_loan_and_no_working_time():
    def script(request):
        return echo(request) if user(request) == "other" else down(request)

    down = failing_for(500, DOWN)
    spec = team(concurrency=1, timeout=10) | {"budget": {"tokens": 5000}}
    async with World(spec, script) as world:
        parked = await world.submit()
        await until(lambda: world.events(parked.id, Parked))
        await asyncio.sleep(0.5)
        entries = (await world.record(parked.id)).router
        report = [e.report for x in entries for e in x.events if hasattr(e, "report")][-1]
        lent = sum(
            s.body.amount.tokens for x in entries for s in x.said if hasattr(s.body, "amount")
        )

        assert (world.processes[0].host.busy, report.returned.tokens) == (0, lent)
        assert (await world.run("other")).status == "completed"
        assert (await world.result(parked)).status == "completed"


@pytest.mark.full
@virtual
async def test_a_model_that_hangs_is_waited_for_and_does_not_use_up_the_working_time():
    async def script(request):
        if clock() < end:
            await asyncio.sleep(300)
            return ModelFault("transient", "No answer in 300 s.", maybe_billed=True)
        return "ok"

    end = clock() + 1000
    async with World(team("1h"), script) as world:
        assert (await world.run()).output == "ok"


@virtual
async def test_a_call_that_the_end_of_the_working_time_cuts_short_is_no_outage():
    async def look(key: str):
        await asyncio.sleep(8)

    async def script(request):
        await asyncio.sleep(5)
        return LOOK(request)

    spec = looking(look, timeout=30)
    spec["agents"]["a"]["timeout"] = 10
    async with World(spec, script) as world:
        result = await world.run()

        assert "used up its 10 s of working time" in result.error.message
        assert not await world.events(result.id, Parked)


@pytest.mark.full
@virtual
async def test_parked_work_survives_a_kill_and_can_be_cancelled():
    async with World(team(), failing_for(200, DOWN)) as world:
        kept, cancelled = await world.submit("kept"), await world.submit("cancelled")
        await asyncio.sleep(50)
        await world.stop()
        await world.start()
        await cancelled.cancel()
        began = clock()

        assert (await world.result(cancelled)).status == "cancelled"
        assert clock() - began < 10
        asked = len(await world.events(cancelled.id, ModelRequested))
        assert (await world.result(kept)).status == "completed"
        await asyncio.sleep(100)
        assert len(await world.events(cancelled.id, ModelRequested)) == asked


@virtual
async def test_replicas_that_disagree_about_a_key_do_not_pass_parked_work_back_and_forth():
    async with World(team(), failing_for(1, WRONG_KEY)) as world:
        # As if another replica, whose key has not been refused, took each Wake.
        world.processes[0].host.presence.breakers.postponement = lambda wake, *_: max(
            0, wake.due - world.bus.now()
        )
        result = await world.run()

        assert result.status == "completed" and len(await world.events(result.id, Parked)) < 20


@virtual
async def test_work_with_a_fallback_takes_it_at_once_and_the_last_fallback_waits():
    agents = {"a": {"instructions": "a", "fallback": ["b"]}, "b": {"instructions": "b"}}
    spec = team() | {"agents": agents, "flows": {"main": "a"}}
    async with World(spec, by_agent(a=DOWN)) as world:
        began = clock()
        assert ((await world.run()).output, clock() - began < 6) == ("b(go)", True)
    async with World(spec, by_agent(a=DOWN, b=failing_for(100, DOWN))) as world:
        assert (await world.run()).output == "b(go)"


@virtual
async def test_max_wait_on_a_model_overrides_the_teams_and_keeps_its_other_settings():
    spec = team() | {"breaker": {"max_wait": "1h", "cooldown": 5}}
    spec["model"] = {"breaker": {"max_wait": 20}}
    async with World(spec, lambda _: DOWN) as world:
        began = clock()

        assert ((await world.run()).status, clock() - began < 30) == ("failed", True)
        assert world.definition.breaker_of("model:default").cooldown == 5


@pytest.mark.full
@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("poisoned", [[18, 20, 22, 24, 26], [0, 1, 2, 3], [96, 97, 98, 99]])
@virtual
async def test_inputs_that_always_get_a_500_fail_alone(poisoned, batch):
    async def script(request):
        if user(request) == "poison":
            return ERROR
        await asyncio.sleep(0.2)
        return "ok"

    spec = team(None) | {"backoff": {"first": "10ms", "longest": "20ms"}}
    async with World(spec, script) as world:
        inputs, began = ["poison" if n in poisoned else str(n) for n in range(100)], clock()
        codes = await run_all(world, inputs, batch=batch)

        assert [n for n, code in enumerate(codes) if code != "ok"] == poisoned
        # Failures with no answer after them look like an outage, which a batch waits for.
        assert clock() - began < (310 if batch and 99 in poisoned else 30)


@pytest.mark.full
@pytest.mark.parametrize("batch", [False, True])
@virtual
async def test_inputs_that_always_break_a_tool_fail_alone(batch):
    async def look(key):
        if key == "poison":
            raise RuntimeError("500")
        await asyncio.sleep(0.2)
        return "found"

    poisoned = [18, 19, 20, 22, 24, 26]
    async with World(looking(look, None), LOOK) as world:
        inputs = ["poison" if n in poisoned else str(n) for n in range(100)]
        codes = await run_all(world, inputs, batch=batch)

        assert {n: code for n, code in enumerate(codes) if code != "ok"} == dict.fromkeys(
            poisoned, "tool_error"
        )


@virtual
async def test_one_tenants_errors_stop_only_that_tenant():
    async with World(team(None), lambda r: DOWN if user(r) == "bad" else echo(r)) as world:
        theirs = await run_all(world, ["bad"] * 10, at_once=2, tenant="acme")
        others = await run_all(world, ["good"] * 2, tenant="zenith")

        assert (theirs[-1], others) == ("breaker_open", ["ok", "ok"])
        assert (await world.run("good")).status == "completed"


@virtual
async def test_three_tenants_errors_open_the_breaker_for_all():
    async with World(team(None, retries=0), lambda _: DOWN) as world:
        for tenant in "abc":
            await run_all(world, ["x"], tenant=tenant)
        await asyncio.sleep(1)

        assert await run_all(world, ["x"], tenant="d") == ["breaker_open"]


@pytest.mark.full
@pytest.mark.parametrize("effect", ["read", "idempotent"])
@virtual
async def test_a_tool_that_is_down_is_waited_for_under_one_key(effect):
    keys, end = {}, clock() + 200

    def look(key, context: Context):
        keys.setdefault(key, set()).add(context.idempotency_key)
        if clock_of_world() < end:
            raise ConnectionRefusedError
        return "found"

    clock_of_world = asyncio.get_running_loop().time
    async with World(looking(look, effect=effect), LOOK) as world:
        assert await run_all(world, map(str, range(20))) == ["ok"] * 20
        assert (len(world.model.requests), {len(each) for each in keys.values()}) == (40, {1})


@virtual
async def test_a_once_tool_waits_only_before_it_is_run():
    runs, end = Counter(), clock() + 50

    async def look(key):
        runs[key] += 1
        await asyncio.sleep(0.1)
        if clock() < end:
            raise ConnectionRefusedError
        return "paid"

    async with World(looking(look, effect="once"), LOOK) as world:
        codes = await run_all(world, map(str, range(8)), at_once=1)

        assert (set(runs.values()), len(runs)) == ({1}, 8)
        assert codes == ["tool_error"] * 4 + ["ok"] * 4


@pytest.mark.full
@pytest.mark.parametrize("retry_after", [None, 1])
@pytest.mark.parametrize(("allowed", "seconds"), [(20, 1), (60, 10)])
@virtual
async def test_callers_slow_to_a_rate_limit_and_none_fails(allowed, seconds, retry_after):
    served = []

    async def script(request):
        if sum(at > clock() - seconds for at in served[-allowed:]) >= allowed:
            return ModelFault("transient", "HTTP 429", retry_after, cause="throttled")
        served.append(clock())
        await asyncio.sleep(0.05)
        return "ok"

    async with World(team(None, timeout=3), script) as world:
        began = clock()
        assert await run_all(world, map(str, range(300)), at_once=32) == ["ok"] * 300

        assert clock() - began < 1.25 * 300 / allowed * seconds
        assert len(world.model.requests) < 300 / 0.85


@pytest.mark.full
@virtual
async def test_the_branches_of_one_task_slow_to_a_rate_limit_too():
    served = []

    def script(request):
        if sum(at > clock() - 10 for at in served) >= 10:
            return ModelFault("transient", "HTTP 429", cause="throttled")
        served.append(clock())
        return "ok"

    flow = {"map": "range(40) | list", "do": "a", "concurrency": 8}
    async with World(team(None) | {"flows": {"main": flow}}, script) as world:
        assert (await world.run()).output == ["ok"] * 40


@virtual
async def test_a_batch_of_two_rows_outlasts_an_outage_of_its_gateway():
    bad_gateway = ModelFault("transient", "HTTP 502", cause="gateway")
    async with World(team(None), failing_for(100, bad_gateway)) as world:
        assert await run_all(world, "ab", batch=True) == ["ok"] * 2


@pytest.mark.full
@virtual
async def test_a_request_that_is_always_throttled_fails_alone():
    async def script(request):
        if user(request) == "huge":
            return ModelFault("transient", "HTTP 429", cause="throttled")
        await asyncio.sleep(0.5)
        return "ok"

    async with World(team(None), script) as world:
        codes = await run_all(world, ["a", "huge", *map(str, range(100))], at_once=4)

        assert Counter(codes) == {"ok": 101, "model_unavailable": 1}


async def test_an_outage_is_waited_out_on_a_real_bus(bus):
    def script(request):
        return DOWN if len(world.model.requests) < 12 else "ok"

    spec = team(retries=0) | {"breaker": {"max_wait": "1m", "cooldown": "200ms"}}
    async with World(spec, script, bus=bus) as world:
        assert await run_all(world, map(str, range(8))) == ["ok"] * 8
