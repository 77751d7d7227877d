"""Schedules, in virtual time. The clock starts at 08:00 UTC on 15 January 2027."""

import asyncio
from unittest.mock import patch

import pytest

from callboard import CallboardError, ToolError
from callboard.actors.router.schedule.timetable import Scheduler
from callboard.actors.runtime.journal import Journal
from callboard.bus.simulated import EPOCH
from callboard.contracts.messages import Submit
from callboard.contracts.routing import journal_subject
from callboard.contracts.schedules import SCHEDULE, SCHEDULE_PREFIX
from support.world import World, virtual

TIMETABLE = "callboard.actors.router.schedule.timetable"
FIRST = "report@2027-01-15T08:01:00Z"
DAY = 86400


def team(cron="* * * * *", name="report", others=None, **keys):
    schedule = {"cron": cron, "input": "go", **keys}
    return {"agents": {"a": {"instructions": "a"}}, "schedules": {name: schedule}, **(others or {})}


async def until(world, seconds):
    await asyncio.sleep(EPOCH + seconds - world.bus.now())


async def started(world):
    """The time of day of each task, in order."""
    return [id[-9:-1] for id in sorted(task.id for task in await world.client.tasks(limit=2000))]


def journal(world):
    [log] = [log for name, log in world.broker.logs.items() if name.endswith(SCHEDULE) and log]
    return log


async def through_an_outage(world, begins, ends):
    await until(world, begins)
    await world.stop()
    await until(world, ends)
    await world.start()
    await asyncio.sleep(8)


@virtual
async def test_three_replicas_start_one_task_for_each_due_time_and_none_for_the_past():
    async with World(team()) as world:
        await world.start()
        await world.start()
        await until(world, 190)
        world.tasks += [task.id for task in await world.client.tasks()]

        assert await started(world) == ["08:01:00", "08:02:00", "08:03:00"]
        assert len(world.model.requests) == 3
        assert (await world.client.task(FIRST).result()).output == "a(go)"


@pytest.mark.parametrize(
    ("missed", "minutes", "skipped"),
    [("all", [1, 2, 3, 4], None), ("latest", [1, 4], (120, 180)), ("skip", [1], (120, 240))],
)
@virtual
async def test_missed_chooses_what_runs_after_an_outage(missed, minutes, skipped):
    async with World(team(missed=missed)) as world:
        await through_an_outage(world, 70, 245)
        [listed] = await world.client.schedules()
        await until(world, 310)

        assert await started(world) == [f"08:0{n}:00" for n in (*minutes, 5)]
        found = listed.skipped and (listed.skipped.first_at - EPOCH, listed.skipped.last_at - EPOCH)
        assert found == skipped
        assert len({task.trace_id for task in await world.client.tasks()}) == len(minutes) + 1


@virtual
async def test_a_run_that_is_due_before_the_first_has_ever_run_is_missed_too():
    async with World(team()) as world:
        await through_an_outage(world, 10, 70)

        assert await started(world) == ["08:01:00"]


@virtual
async def test_after_a_year_of_seconds_only_the_newest_are_caught_up(caplog):
    with patch(f"{TIMETABLE}.MOST_CAUGHT_UP", 70):
        async with World(team("* * 8 * * *", missed="all"), start=False) as world:
            first = await world.start("router")
            await until(world, 0.9)
            await first.stop()
            later = world.spawn("router")
            open_bus = world.open_bus

            async def a_year_on(on_crash):
                bus = await open_bus(on_crash)
                bus.clock_error_seconds = 365 * DAY + 7200
                return bus

            world.open_bus = a_year_on
            await later.started
            await asyncio.sleep(3)
            times = await started(world)

            assert (len(times), times[0], times[-1]) == (70, "08:58:50", "08:59:59")
            [line] = [each for each in caplog.records if each.message == "Missed runs skipped"]
            assert (line.facts["first"], line.facts["last"]) == (
                "2027-01-15T08:00:01Z",
                "2028-01-15T08:58:49Z",
            )


@virtual
async def test_an_edited_schedule_starts_from_the_edit():
    async with World(team("1 8 * * *", missed="all")) as world:
        await until(world, 200)
        world.edit(team("2,5,7 8 * * *", missed="all"))
        await through_an_outage(world, 200, 201)
        await through_an_outage(world, 210, 430)

        assert await started(world) == ["08:01:00", "08:05:00", "08:07:00"]


@pytest.mark.full
@virtual
async def test_replicas_with_different_timings_start_a_shared_due_time_once():
    async with World(team("*/2 * * * *")) as world:
        await until(world, 5)
        world.edit(team("*/3 * * * *"))
        await world.start()
        await until(world, 400)

        assert await started(world) == ["08:02:00", "08:03:00", "08:04:00", "08:06:00"]
        assert len(journal(world)) <= 2 * (1 + 4)  # Each replica ticks at the start, and when due.


@virtual
async def test_a_renamed_schedule_is_a_new_one_and_the_old_stops():
    async with World(team(missed="all")) as world:
        await until(world, 70)
        world.edit(team(name="digest", missed="all"))
        await through_an_outage(world, 70, 130)
        await until(world, 190)

        ids = {task.id for task in await world.client.tasks()}
        assert ids == {FIRST, "digest@2027-01-15T08:03:00Z"}


@virtual
async def test_a_clock_that_is_put_back_repeats_nothing_even_after_a_purge(caplog):
    async with World(team(missed="all")) as world:
        await until(world, 190)
        await world.client.purge(older_than=0.001)
        entries = len(journal(world))
        world.processes[0].bus.clock_error_seconds = -180
        await until(world, 400)
        unchanged = len(journal(world)) == entries
        await until(world, 430)

        assert unchanged
        assert len(world.model.requests) == 4
        assert "The schedule report waits until 2027-01-15T08:03:00Z" in caplog.text


@virtual
async def test_a_clock_that_jumps_ahead_is_an_outage():
    async with World(team("0 * * * *")) as world:
        await until(world, 5)
        world.processes[0].bus.clock_error_seconds = 3.5 * 3600
        await until(world, 30)

        assert await started(world) == ["11:00:00"]


@virtual
async def test_a_purge_trims_the_journal_under_a_router_that_has_an_old_copy():
    with patch(f"{TIMETABLE}.CHECKPOINT_ENTRIES", 2):
        async with World(team("*/5 * * * * *", missed="all")) as world:
            await until(world, 12)
            copy = Journal(
                world.signed, Scheduler({}, 0), "router", f"{SCHEDULE_PREFIX}report", SCHEDULE
            )
            await copy.catch_up()
            world.processes[0].bus.pause(60)
            other = await world.start()
            await until(world, 68)
            await other.stop()
            await world.client.purge(older_than=DAY)
            kept = len(journal(world))
            await until(world, 83)
            await copy.catch_up()

            assert copy.state.timetable.through == EPOCH + 80
            assert kept <= 4
            assert len(await started(world)) == 16


async def test_a_trimmed_journal_goes_on_from_where_it_was_on_a_real_bus(bus):
    subject = journal_subject("router", f"{SCHEDULE_PREFIX}report", SCHEDULE)
    with patch(f"{TIMETABLE}.CHECKPOINT_ENTRIES", 1):
        async with World(team("* * * * * *", missed="all"), bus=bus) as world:

            async def has_entries(count):
                while len(await world.bus.read(subject)) < count:
                    await asyncio.sleep(0.05)

            await has_entries(4)
            await world.client.purge(older_than=DAY)
            await world.stop()
            oldest = await world.signed.open_entry(
                (await world.bus.read(subject))[0].data, "router"
            )
            [before] = await world.client.schedules()
            await world.start()
            await has_entries(len(await world.bus.read(subject)) + 1)
            [after] = await world.client.schedules()

            assert oldest.seq > 1
            assert after.last.due_at > before.last.due_at


@virtual
async def test_no_client_can_take_a_schedules_id():
    async with World(team()) as world:
        await world.run(id="report@home")
        for take in (world.submit(id=FIRST), world.fork("report@home", FIRST)):
            with pytest.raises(CallboardError, match="reserved for the schedule") as raised:
                await take
            assert raised.value.code == "id_conflict"
        assert not await world.bus.read_last("dead.router")
        forged = Submit("mine")
        await world.signed.send(world.service.requests.message(FIRST, forged, "a" * 32))
        await until(world, 65)

        assert (await world.client.task(FIRST).result()).output == "a(go)"
        assert b"reserved for the schedule" in (await world.bus.read_last("dead.router")).data


@virtual
async def test_a_scheduled_task_is_guarded_held_to_the_quota_and_can_be_retried():
    def guard(input):
        if input != "go":
            raise ToolError("No.")
        return "guarded"

    quota = {"guard": {"input": guard}, "quotas": {"team": {"tokens": 1, "per": "day"}}}
    async with World(team(others=quota)) as world:
        await until(world, 65)
        failed = await world.client.task(FIRST).result()
        world.edit(team(others={"guard": {"input": guard}}))
        await through_an_outage(world, 65, 66)
        retried = await (await world.client.retry(FIRST)).result()

        assert failed.error.code == "quota_exhausted"
        assert (retried.id, retried.output) == (f"{FIRST}~retry1", "a(guarded)")


@virtual
async def test_a_large_input_reaches_each_task_and_the_audit_trail_has_the_submission():
    async with World(team(input="x" * 100_000)) as world:
        await until(world, 125)
        await world.client.purge(FIRST)
        await until(world, 185)
        world.tasks.append(last := "report@2027-01-15T08:03:00Z")

        assert "x" * 1000 in (await world.client.task(last).result()).output
        first_line = (await world.client.export(last))[0]
        assert (first_line["name"], first_line["caller"]) == ("submit", "router")
        assert first_line["arguments"]["input"] == "x" * 100_000


@virtual
async def test_the_listing_has_the_next_and_last_runs_and_what_is_overdue():
    async with World(team(), start=False) as world:
        [new] = await world.client.schedules()
        await world.start()
        await until(world, 70)
        await world.stop()
        await until(world, 190)
        [later] = await world.client.schedules()

        assert (new.next_at, new.last, new.overdue_since) == (EPOCH + 60, None, None)
        assert (later.next_at, later.overdue_since) == (EPOCH + 240, EPOCH + 120)
        assert (later.last.id, later.last.status) == (FIRST, "completed")
        with pytest.raises(CallboardError, match="bound to a tenant"):
            await world.client_of("acme").schedules()
