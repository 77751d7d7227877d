"""A schedule under real replicas, which are killed."""

from datetime import datetime

import pytest

from support.cli import Cli
from support.processes import until

AGENT = """
from callboard import Context

def note(input, context: Context):
    return context.task_id
"""
# Dies once the schedule's entry is stored, and before the task's submission is sent.
DIES_MIDWAY = """
import os
from callboard.bus.base import Bus
announce = Bus.announce
async def dying(self, messages, status, ack):
    if any(b'"submit"' in each.data for each in messages):
        os._exit(9)
    await announce(self, messages, status, ack)
Bus.announce = dying
"""


@pytest.mark.full
def test_each_second_starts_one_task_through_kills_and_an_outage(site, bus):
    (site.folder / "note.py").write_text(AGENT)
    schedules = {"beat": {"cron": "* * * * * *", "missed": "all"}}
    site.write({"note": {"python": "note.py:note"}}, schedules=schedules, bus=bus)
    cli = Cli(site.folder)

    def done():
        tasks = cli("tasks", "--status", "completed", "--limit", "1000", "--json").json
        return sorted(int(datetime.fromisoformat(task["id"][5:]).timestamp()) for task in tasks)

    def progress():
        wanted = len(done()) + 2
        until(lambda: len(done()) >= wanted, "two more tasks")

    site.actors(["note"])
    routers = site.actors(["router"], ["router"])
    for router in routers:
        progress()
        router.kill()
    if "://" in bus:  # On SQLite, the entry and the submission are one transaction.
        assert site.start("actor", "router", prelude=DIES_MIDWAY).wait() == 9
    routers += site.actors(["router"], ["router"])
    progress()
    first, last = done()[0], int(cli("schedules", "--json").json[0]["last"]["due_at"])
    until(lambda: set(done()) >= set(range(first, last + 1)), "every due time")

    opened = [line["task"] for each in routers for line in each.logged(submitter="router")]
    assert len(opened) == len(set(opened)) > 4
    assert cli("verify").code == 0
    assert cli("health", "--json").json["dead_letters"] == []
