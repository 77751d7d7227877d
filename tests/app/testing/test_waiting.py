"""Sleeps, signals, steps and undos on a stage, and in the replay of what it recorded."""

import asyncio
import random
from datetime import UTC, datetime

import pytest

from callboard import Agent, CallboardError, Context, File, Team, steps, tool
from callboard.observability.record import write_record
from callboard.testing import Difference, Stage, approve, replay
from support.files import PNG

DAY = 86400


def team_of(function, *tools):
    return Team("t", flows={"main": Agent("a", python=function, tools=tools)})


@pytest.fixture
def saved(tmp_path):
    def save(stage, id="task-1"):
        simulation = stage._simulation
        record = simulation.without_actors(lambda: simulation.tasks().task(id).record())
        (path := tmp_path / "t.json").write_text(write_record(record, simulation._keys.roster))
        return path

    return save


ECHO = Agent("echo", python=lambda input: input)


def waits(*timeouts):
    async def wait(input, context: Context):
        got = []
        for timeout in timeouts:
            try:
                got.append(await context.wait("go", timeout))
            except TimeoutError:
                got.append("late")
        return got

    return team_of(wait)


@pytest.mark.full
def test_a_year_passes_and_replays(saved):
    team = Team("t", flows={"main": [ECHO, steps.sleep("365d")]})

    assert (stage := Stage(team)).run("hi").output == "hi"
    assert stage.seconds == pytest.approx(365 * DAY, abs=1)
    assert replay(saved(stage), team).output == "hi"


@pytest.mark.full
@pytest.mark.parametrize(
    ("timeouts", "days", "expected"),
    [
        ([None], [400], [0]),
        (["3d"], [2.999], [0]),
        (["3d", "3d"], [3.001], ["late", 0]),
        (["3d", "3d", "3d"], [1, 6], [0, "late", 1]),
        (["3d", "3d"], [2, 1], [1, 0]),
        (["1d", 0, 0], [0, 0], [0, 1, "late"]),
    ],
)
def test_signals_meet_their_timeouts_alike_in_a_replay(saved, timeouts, days, expected):
    stage = Stage(team := waits(*timeouts))
    for number, day in enumerate(days):
        stage.signal("go", number, after=day * DAY)

    assert stage.run("hi").output == expected
    assert replay(saved(stage), team).output == expected


@pytest.mark.full
@pytest.mark.parametrize(
    ("timeouts", "message"),
    [(["1d"], "ends differently"), ([], "no longer waits"), (["3d", "3d"], "is not recorded")],
)
def test_a_changed_wait_is_a_difference(saved, timeouts, message):
    (stage := Stage(waits("3d"))).signal("go", 1, after="2d").run("hi")

    with pytest.raises(Difference, match=message):
        replay(saved(stage), waits(*timeouts))


def test_no_person_answers_a_wait_and_a_key_counts_once(saved):
    stage = Stage(team := waits(None, None)).person(lambda question: approve("forged"))
    stage.signal("go", 1, key="k").signal("go", 2, key="k")

    assert [each.signal for each in stage.run("hi").waiting_for] == ["go"]
    assert replay(saved(stage), team).status == "waiting"
    assert stage.signal("go", 3).result("task-1").output == [1, 3]


def test_a_bad_signal_is_refused_where_it_is_scripted():
    with pytest.raises(CallboardError, match="name"):
        Stage(waits()).signal("two words")


@pytest.mark.full
def test_a_replay_has_a_signals_file_and_the_signal_that_nobody_took(saved):
    async def look(input, context: Context):
        await context.sleep("1d")
        return len((await context.wait("go")).data)

    stage = Stage(team := team_of(look)).signal("go", File(PNG, "image/png")).signal("og")
    stage.run("hi")

    result = replay(saved(stage), team)
    assert (result.output, [each.code for each in result.degraded]) == (len(PNG), ["signal_unused"])


@pytest.mark.full
@pytest.mark.parametrize(("day", "expected"), [(2, 0), (5, 1), (10, 3), (None, None)])
def test_a_wait_that_races_sleeps_replays(saved, day, expected):
    async def nag(input, context: Context):
        waiting, reminders = asyncio.ensure_future(context.wait("go")), 0
        while reminders < 3:
            sleeping = asyncio.ensure_future(context.sleep("3d"))
            await asyncio.wait([waiting, sleeping], return_when=asyncio.FIRST_COMPLETED)
            if waiting.done():
                sleeping.cancel()
                return reminders
            reminders += 1
        await waiting
        return reminders

    stage = Stage(team := team_of(nag))
    if day:
        stage.signal("go", after=day * DAY)
        assert stage.run("hi").output == expected
    else:
        stage.submit("hi")
        assert stage.advance("4d").status("task-1").wakes_at

    result = replay(saved(stage), team)
    assert (result.output, result.wakes_at is None) == (expected, bool(day))


@pytest.mark.full
def test_a_replay_starts_at_the_recorded_date(saved):
    date = steps.sleep(until="'2027-03-01T00:00:00Z'")
    stage = Stage(team := Team("t", flows={"main": [ECHO, date]})).advance("40d")

    assert stage.run("hi", deadline="10d").status == "completed"
    assert replay(saved(stage), team).status == "completed"


@pytest.mark.full
def test_a_task_that_sleeps_beside_a_run_does_not_move_the_clock():
    stage = Stage(Team("t", flows={"main": ECHO, "long": steps.sleep("3d")}))
    sleeper = stage.submit("hi", flow="long")

    assert stage.run("hi").status == "completed" and stage.seconds < 60
    assert stage.advance("2d").status(sleeper).status == "running"
    assert stage.advance("2d").status(sleeper).status == "completed"


def test_a_replay_runs_no_steps_function_and_sees_one_that_is_new_or_gone(saved):
    ran = []

    def draw(top):
        ran.append(top)
        return datetime.fromtimestamp(random.randrange(top), UTC)

    def drawing(*tops):
        async def agent(input, context: Context):
            got = await asyncio.gather(
                *(context.step(draw, n) for n in tops), return_exceptions=True
            )
            return [each.ctime() if isinstance(each, datetime) else each.code for each in got]

        return team_of(agent)

    output = (stage := Stage(drawing(10**9, 0, 10**9))).run("hi").output

    assert replay(saved(stage), drawing(10**9, 0, 10**9)).output == output
    assert output[1] == "step_error"
    for tops, message in ((10**9, 0, 5), "is not recorded"), ((10**9, 0), "no longer has the step"):
        with pytest.raises(Difference, match=message):
            replay(saved(stage), drawing(*tops))
    assert len(ran) == 3


@pytest.fixture
def undone():
    return []


def booking(undone, has_undo=True):
    def unbook(arguments, result):
        undone.append(result)

    @tool(undo=unbook if has_undo else None)
    def book(seat: int) -> str:
        return f"real {seat}"

    async def agent(input, context: Context):
        await context.call("book", seat=1)
        await context.wait("paid", "14d")

    return team_of(agent, book)


@pytest.mark.full
@pytest.mark.parametrize(
    ("script", "result", "really", "outcome"),
    [
        ({}, "real 1", ["real 1"], "done"),
        ({"book": "fake"}, "fake", [], "done"),
        ({"book.undo": OSError("No.")}, "real 1", [], "failed"),
    ],
)
def test_an_undo_runs_only_if_its_tool_did_and_never_in_a_replay(
    saved, undone, script, result, really, outcome
):
    stage = Stage(team := booking(undone))
    for name, value in script.items():
        stage.tool(name, value)

    assert stage.run("hi").actions[0].undo == outcome
    assert stage.calls("book.undo") == [{"arguments": {"seat": 1}, "result": result}]
    assert replay(saved(stage), team).actions[0].undo == outcome
    assert undone == really


@pytest.mark.full
def test_a_kill_in_an_undo_asks_a_person_and_a_lost_undo_is_a_difference(saved, undone):
    stage = Stage(team := booking(undone)).kill(during="book.undo")

    assert [each.kind for each in stage.run("hi").waiting_for] == ["unknown_outcome"]
    assert stage.person(approve(None)).result("task-1").actions[0].undo == "done"
    assert replay(saved(stage), team).actions[0].undo == "done"
    with pytest.raises(Difference, match=r"no longer calls book\.undo"):
        replay(saved(stage), booking(undone, has_undo=False))
    assert undone == ["real 1"]
