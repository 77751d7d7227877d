import asyncio
import json
import time

import pytest

from callboard import Agent, CallboardError, Context, Team
from callboard.testing import Stage, replay
from support.cli import Cli

TEAM = """\
team: office
agents:
  clerk: {python: "clerk.py:clerk"}
schedules:
  report:
"""


def office(folder, bus=None, **keys):
    cli = Cli(folder, bus)
    cli.write(
        "clerk.py", "import time\ndef clerk(input):\n    time.sleep(input or 0)\n    return 1"
    )
    lines = "".join(f"    {key}: {json.dumps(value)}\n" for key, value in keys.items())
    cli.write("team.yaml", TEAM + lines)
    return cli


@pytest.mark.parametrize(
    ("keys", "line", "said"),
    [
        ({"cron": "@daily"}, 6, "Write five fields"),
        ({"cron": ""}, 6, "wrong number of fields"),
        ({"cron": "0 0 0 * * * *"}, 6, "wrong number of fields"),
        ({"cron": "0 24 * * *"}, 6, "bad hour"),
        ({"cron": "0 3 30 2 *"}, 6, "bad day-of-month"),
        ({"cron": "0 3 */20 * 1#2"}, 6, "never due"),
        ({"cron": "0 3 * * *", "timezone": "Europe/Pariss"}, 7, "Did you mean 'Europe/Paris'?"),
        ({"cron": "0 3 * * *", "timezone": "new york"}, 7, "Did you mean 'America/New_York'?"),
        ({"cron": "0 3 * * *", "timezone": "+02:00"}, 7, "Write an IANA name"),
        ({"cron": "0 3 * * *", "timezone": "../passwd"}, 7, "no time zone"),
        ({"cron": "0 3 * * *", "timezone": "Europe"}, 7, "no time zone"),
        ({"cron": "0 3 * * *", "flow": "mian"}, 7, "Did you mean 'main'?"),
        ({"cron": "0 3 * * *", "missed": "none"}, 7, "latest"),
        ({"cron": "0 3 * * *", "timzone": "UTC"}, 7, "timezone"),
    ],
)
def test_check_names_a_schedules_mistake_and_its_line(tmp_path, keys, line, said):
    ran = office(tmp_path, **keys)("check")

    assert ran.code != 0
    assert f"team.yaml:{line}" in ran.out + ran.err
    assert said in " ".join((ran.out + ran.err).split())


def test_run_and_resume_start_no_scheduled_task(tmp_path, bus):
    cli = office(tmp_path, bus, cron="* * * * * *")
    cli.write("slow.json", "1.3")
    cli("run", "--input-file", "slow.json", "--id", "ran")
    cli("submit", "--input-file", "slow.json", "--id", "resumed")
    cli("resume")

    tasks = {task["id"]: task["status"] for task in cli("tasks", "--json").json}
    assert tasks == {"ran": "completed", "resumed": "completed"}


@pytest.mark.full
def test_a_started_team_runs_its_schedule_and_the_command_lists_it(tmp_path):
    cli = office(tmp_path, cron="* * * * * *", timezone="Asia/Tokyo")

    async def until_it_has_run():
        async with Team.load(tmp_path / "team.yaml").start() as client:
            while not (done := await client.tasks("completed")):
                await asyncio.sleep(0.05)
            return done[0].id

    id = asyncio.run(until_it_has_run())
    [listed], text = cli("schedules", "--json").json, cli("schedules").out
    cli.write("record.json", cli("export", id, "--format", "record").out)

    assert listed["last"]["id"] >= id
    assert listed["next_at"] > time.time() - 30
    assert listed["last"]["id"] in text
    assert "JST" in text
    assert replay(tmp_path / "record.json", tmp_path / "team.yaml").output == 1


def test_a_batch_fails_only_the_row_that_has_a_schedules_id(tmp_path):
    cli = office(tmp_path, cron="0 3 * * *")
    cli.write("rows.csv", "key\n05T03:00:00Z\nother\n")

    ran = cli("submit", "--each", "rows.csv", "--key", "key", "--id", "report@2027-01", "--json")

    rows = [json.loads(line) for line in ran.out.splitlines()]
    assert [row["error"] and row["error"]["code"] for row in rows] == ["id_conflict", None]


@pytest.mark.full
def test_a_stage_fires_a_schedule_at_its_next_due_time_and_only_when_told():
    nightly = {"cron": "0 3 * * *", "timezone": "Europe/Paris", "input": {"days": 1}}
    clerk = Agent("clerk", python=lambda input: input)
    stage = Stage(Team("office", agents=[clerk], schedules={"nightly": nightly}))

    results = [stage.fire("nightly"), stage.fire("nightly"), stage.fire("nightly", after="90d")]

    assert [result.id.removeprefix("nightly@2027-") for result in results] == [
        "01-16T02:00:00Z",
        "01-17T02:00:00Z",
        "04-18T01:00:00Z",
    ]
    assert results[2].output == {"days": 1}
    with pytest.raises(CallboardError, match="no task"):
        stage.status("nightly@2027-01-18T02:00:00Z")
    with pytest.raises(CallboardError, match="Did you mean 'nightly'"):
        stage.fire("nighty")


@pytest.mark.full
@pytest.mark.parametrize(
    ("missed", "days"), [("skip", []), ("latest", [20]), ("all", [18, 19, 20])]
)
def test_a_stage_catches_up_on_the_days_between_two_fires_as_missed_says(missed, days):
    ran = []

    def clerk(input, context: Context):
        ran.append(int(context.task_id.removeprefix("nightly@2027-01-")[:2]))
        return "done"

    schedules = {"nightly": {"cron": "0 3 * * *", "missed": missed}}
    stage = Stage(Team("office", agents=[Agent("clerk", python=clerk)], schedules=schedules))

    stage.fire("nightly", after="1d")  # A new schedule has missed nothing.
    result = stage.advance("2d").fire("nightly", after="25h")
    stage.fire("nightly")

    assert result.id == "nightly@2027-01-21T03:00:00Z"
    assert sorted(ran) == [17, *days, 21, 22]
    for day in days:
        assert stage.status(f"nightly@2027-01-{day}T03:00:00Z").output == "done"
