"""`resume` waits out a nap, and leaves a long sleep."""

import time

import pytest

TEAM = """
team: sleepers
agents:
  same: {python: desk.py:same}
flows:
  main: [{sleep: {until: "input | int"}}, same]
"""


@pytest.mark.full
def test_resume_leaves_a_long_sleep_and_whatever_queues_behind_it(cli):
    cli.write("team.yaml", TEAM)
    later = str(int(time.time()) + 86_400)
    cli("submit", later, "--id", "long", "--session", "s")
    cli("submit", "0", "--id", "queued", "--session", "s")
    cli("submit", str(int(time.time()) + 2), "--id", "nap")

    ran = cli("resume", "--json")

    states = {each["id"]: each["status"] for each in ran.json}
    assert states == {"long": "running", "queued": "running", "nap": "completed"}
    assert ran.code == 3
    assert [each["id"] for each in cli("resume", "--json").json] == ["queued"]
    assert cli("health", "--json").json["overdue"] == []

    cli("cancel", "long")
    states = {each["id"]: each["status"] for each in cli("resume", "--json").json}
    assert states == {"long": "cancelled", "queued": "completed"}
