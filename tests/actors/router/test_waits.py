"""Sleeps and signals, as steps and in function agents."""

import asyncio
from datetime import UTC, datetime

import pytest

from callboard import CallboardError, Context, File
from callboard._tasks.requests import RequestLog
from callboard.contracts.messages import SendSignal
from support.world import World, until, virtual


def team(*steps, lead=None):
    agents = {"a": {"instructions": "A"}} | ({"lead": {"python": lead}} if lead else {})
    return {"agents": agents, "flows": {"main": list(steps) or "lead"}, "silence": "10m"}


async def waits(input, context: Context):
    try:
        return await context.wait("parcel", timeout="10m")
    except TimeoutError:
        return "late"


async def sleeps(input, context: Context):
    await context.sleep("20m")
    return input


STEP = team({"wait": "parcel", "timeout": "10m", "else": {"value": "late"}})
EITHER_WAIT = pytest.mark.parametrize("shop", [STEP, team(lead=waits)], ids=["step", "function"])


async def asleep(task):
    return (await task.status()).wakes_at


@pytest.mark.parametrize("shop", [team({"sleep": "20m"}), team(lead=sleeps)])
@virtual
async def test_a_sleep_passes_its_input_on_and_survives_a_kill(shop):
    async with World(shop) as world:
        began, task = world.bus.now(), await world.submit("box")
        await until(lambda: asleep(task))
        status = await task.status()
        assert (status.status, round(status.wakes_at - began)) == ("running", 1200)
        await world.stop()
        await asyncio.sleep(600)
        await world.start()
        result = await world.result(task)
        assert (result.output, result.wakes_at, result.degraded) == ("box", None, [])
        assert 1200 <= world.bus.now() - began < 1205


@pytest.mark.parametrize("form", [float, lambda at: datetime.fromtimestamp(at, UTC).isoformat()])
@pytest.mark.parametrize("ahead", [300, -300])
@virtual
async def test_a_sleep_until_a_time(form, ahead):
    async with World(team({"sleep": {"until": "input.at"}})) as world:
        began = world.bus.now()
        assert (await world.run({"at": form(began + ahead)})).status == "completed"
        assert round(world.bus.now() - began) == max(ahead, 0)


@pytest.mark.parametrize(
    ("at", "cause"),
    [("2031-01-05T09:00", "no time zone"), ("soon", "not a time"), (1.9e12, "not a time")],
)
@virtual
async def test_a_time_that_is_unclear_fails_the_step(at, cause):
    async with World(team({"sleep": {"until": "input"}})) as world:
        assert cause in (await world.run(at)).error.message


@EITHER_WAIT
async def test_a_wait_is_no_approval_and_ends_with_the_signals_value(bus, shop):
    async with World(shop, bus=bus) as world:
        result = await world.result(task := await world.submit())
        [wait] = result.waiting_for
        assert (result.status, wait.kind, wait.signal) == ("waiting", "signal", "parcel")
        assert round(wait.expires_at - wait.asked_at) == 600
        assert await world.client.approvals() == []
        assert [each.waiting_for for each in await world.client.tasks("waiting")] == [[wait]]
        with pytest.raises(CallboardError):
            await world.client.approve(task.id)
        await world.client.signal(task.id, "parcel", {"kg": 2})
        assert (await world.result(task)).output == {"kg": 2}


@EITHER_WAIT
@pytest.mark.parametrize(("sent_after", "output"), [(500, "here"), (700, "late")])
@virtual
async def test_while_nothing_runs_a_signal_counts_by_when_it_was_sent(shop, sent_after, output):
    async with World(shop) as world:
        await world.result(task := await world.submit())
        await world.stop()
        await asyncio.sleep(sent_after)
        await world.client.signal(task.id, "parcel", "here")
        await asyncio.sleep(800 - sent_after)
        await world.start("watchdog")
        await asyncio.sleep(5)
        await world.start()
        result = await world.result(task)
    notes = [note.code for note in result.degraded]
    assert (result.output, notes) == (output, ["signal_unused"] if output == "late" else [])


@virtual
async def test_a_timeout_with_no_else_fails_the_step():
    async with World(team({"wait": "parcel", "timeout": 60})) as world:
        task = await world.submit()
        await asyncio.sleep(61)
        error = (await world.result(task)).error
    assert (error.code, error.step) == ("timeout", "parcel")


@virtual
async def test_early_signals_are_kept_in_order_and_a_key_counts_once():
    steps = [{"wait": "n", "as": name} for name in "xyz"]
    async with World(team(*steps, {"value": "{{ [x, y, z] }}"}), start=False) as world:
        task = await world.submit()
        for value, key in [(1, "k"), (9, "k"), (2, None), (2, None)]:
            await world.client.signal(task.id, "n", value, key=key)
        await world.start()
        result = await world.result(task)
    assert (result.output, result.degraded) == ([1, 2, 2], [])


@pytest.mark.parametrize("is_open", [True, False])
@virtual
async def test_the_router_takes_a_signal_only_from_one_who_may_cancel(is_open):
    async with World(team({"wait": "parcel"})) as world:
        if is_open:
            await world.run(id="t", by="alice")
        forged = world.service_of("bob").requests.message(
            "t", SendSignal("parcel", 1, "k"), "0" * 32
        )
        await world.signed.send(forged)
        await asyncio.sleep(1)
        assert (await world.run(id="t", by="alice")).status == "waiting"
        with pytest.raises(CallboardError, match="lacks the role"):
            await world.client_of("bob").signal("t", "parcel")
        task = await world.client_of("alice").signal("t", "parcel", 2, key="k")
        assert (await world.result(task)).output == 2


@virtual
async def test_a_signal_can_carry_a_file():
    async def lead(input, context: Context):
        return (await context.wait("photo")).data.decode()

    async with World(team(lead=lead)) as world:
        task = await world.submit()
        await world.client.signal(task.id, "photo", File(b"dent", "text/plain"))
        assert (await world.result(task)).output == "dent"


@virtual
async def test_a_branch_goes_on_while_another_waits():
    async def lead(input, context: Context):
        async def remind():
            await context.sleep("5m")
            await asyncio.sleep(0.1)
            await context.step(reminded.append, "once")

        return (await asyncio.gather(context.wait("parcel"), remind()))[0]

    reminded = []
    async with World(team(lead=lead)) as world:
        result = await world.result(task := await world.submit())
        assert (result.status, bool(result.wakes_at)) == ("waiting", True)
        await asyncio.sleep(302)
        assert reminded == ["once"]
        await world.client.signal(task.id, "parcel", "here")
        assert (await world.result(task)).output == "here"
    assert reminded == ["once"]


@virtual
async def test_a_wait_that_lost_a_race_does_not_swallow_the_signal():
    async def lead(input, context: Context):
        race = [asyncio.ensure_future(each) for each in (context.wait("x"), context.sleep(60))]
        _, [loser] = await asyncio.wait(race, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        return await context.wait("x", timeout="1h")

    async with World(team(lead=lead)) as world:
        task = await world.submit()
        await asyncio.sleep(200)
        await world.client.signal(task.id, "x", "here")
        result = await world.result(task)
    assert (result.output, result.degraded) == ("here", [])


@pytest.mark.parametrize("shop", [STEP, team({"sleep": "1d"}), team(lead=waits), team(lead=sleeps)])
@virtual
async def test_a_cancel_ends_it_at_once(shop):
    async with World(shop) as world:
        task = await world.submit()
        await asyncio.sleep(5)
        await task.cancel()
        result = await world.result(task)
    assert (result.status, result.waiting_for, result.wakes_at) == ("cancelled", [], None)


@pytest.mark.parametrize("afterwards", ["sleep", "ask"])
@virtual
async def test_a_signal_for_a_wait_that_lost_its_race_goes_back_to_the_task(afterwards):
    async def lead(input, context: Context):
        waiting = asyncio.create_task(context.wait("parcel"))
        await context.sleep(5)
        waiting.cancel()
        await (context.sleep(20) if afterwards == "sleep" else context.ask("a", "slow"))

    async def slow(request):
        await asyncio.sleep(20)
        return "done"

    shop = team("lead", {"wait": "parcel", "timeout": "1m"}, lead=lead)
    shop["agents"]["lead"]["delegates"] = "a"
    async with World(shop, slow) as world:
        task = await world.submit()
        await asyncio.sleep(10)
        await world.client.signal(task.id, "parcel", "box")
        await asyncio.sleep(120)
        result = await task.status()
    assert (result.output, result.degraded) == ("box", [])


@virtual
async def test_a_fallback_gets_the_signal_that_an_absent_agent_never_saw():
    shop = team(lead=waits) | {"silence": 30}
    shop["agents"] |= {"lead": {"python": waits, "fallback": "spare"}, "spare": {"python": waits}}
    async with World(shop, start=False) as world:
        await world.start("router", "watchdog", "spare")
        agent = await world.start("lead")
        await world.result(task := await world.submit())
        await agent.stop()
        await world.client.signal(task.id, "parcel", "box")
        await asyncio.sleep(120)
        assert (await task.status()).output == "box"


@virtual
async def test_a_sleeping_task_is_overtaken_in_its_session():
    shop = team({"sleep": "20m"})
    shop["flows"]["quick"] = "a"
    async with World(shop) as world:
        first = await world.submit("box", session="chat")
        await until(lambda: asleep(first))
        await world.run(flow="quick", session="chat", if_busy="overtake")
        assert await asleep(first)
        assert (await world.result(first)).output == "box"


@pytest.mark.parametrize("start", [True, False])
@virtual
async def test_sending_a_signal_does_not_read_those_before_it(start, monkeypatch):
    async with World(STEP, start=start) as world:
        task, opened = await world.submit(), []
        for number in range(20):
            await world.client.signal(task.id, "early", number)
        open_request = RequestLog._open

        def counted(log, sealed):
            opened.append(sealed)
            return open_request(log, sealed)

        monkeypatch.setattr(RequestLog, "_open", counted)
        await world.client.signal(task.id, "early")
        await task.status()
        assert 0 < len(opened) <= 4
