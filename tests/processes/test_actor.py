"""`callboard actor`: how it starts, stops and fails."""

import json
import signal
import sqlite3
import threading
from contextlib import closing

import pytest

from support.model_server import HANG, echo
from support.processes import SYSTEM


async def submit(site):
    async with site.team().connect() as client:
        await client.submit("go", id="job")


@pytest.mark.full
async def test_sigterm_lets_the_call_in_hand_finish(site, model):
    site.write(["clerk"])
    released = threading.Event()
    model.script = lambda request: released.wait() and echo(request)
    [actors] = site.actors([*SYSTEM, "clerk"])
    await submit(site)
    model.wait_for(1)

    actors.send(signal.SIGTERM)
    actors.wait_for("Finishing the work in hand")
    released.set()

    assert actors.wait() == 0
    assert all(json.loads(line)["level"] == "info" for line in actors.stderr.splitlines())
    assert (await site.team().run("go", id="job")).output == "clerk(go)"
    assert len(model.requests) == 1


@pytest.mark.full
async def test_a_second_ctrl_c_stops_at_once_and_loses_nothing(site, model):
    site.write(["clerk"])
    model.script = lambda request: HANG
    # With a day to drain in, only the second signal can end the process.
    prelude = "import callboard._hosting.deployment as d; d.DRAIN_SECONDS = 86_400"
    actors = site.start("actor", *SYSTEM, "clerk", prelude=prelude)
    await submit(site)
    model.wait_for(1, timeout=90)

    actors.press_ctrl_c()
    actors.wait_for("Finishing the work in hand")
    actors.press_ctrl_c()

    assert actors.wait() == 130
    model.script = echo
    assert (await site.team().run("go", id="job")).output == "clerk(go)"


@pytest.mark.full
def test_an_unknown_actor_gets_the_nearest_name(site):
    site.write(["clerk"])

    actor = site.start("actor", "clerc")

    assert actor.wait() == 2
    assert "Did you mean 'clerk'?" in actor.stderr


@pytest.mark.full
def test_actors_whose_store_breaks_say_so_and_exit(site):
    site.write(["clerk"])
    [router] = site.actors(["router"])

    with closing(sqlite3.connect(site.folder / ".callboard/store.db", timeout=30)) as store:
        store.execute("DROP TABLE inbox")

    assert router.wait() == 1
    [line] = router.logged(level="error")
    assert "had to stop" in line["message"] and "store.db" in line["message"]
    assert "Traceback" not in router.stderr
