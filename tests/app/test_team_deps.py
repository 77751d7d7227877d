"""The team's `deps` key."""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import pytest

from callboard import Agent, CallboardError, Context, Team
from callboard._cli import main
from callboard.testing import Stage

APP = """
import os
from pathlib import Path
from callboard import Context

def open_deps():
    with Path("events").open("a", buffering=1) as events:
        events.write("open ")
        if url := os.environ.get("BROKEN"):
            raise ConnectionError(f"no answer from {url}")
        yield "pool"
        events.write("close ")

def clerk(input, context: Context):
    return context.deps
"""
TEAM = """team: shop
deps: app.py:open_deps
agents: {clerk: {python: app.py:clerk}}
flows: {main: [clerk]}
"""
events = []


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("app.py").write_text(APP)
    Path("team.yaml").write_text(TEAM)
    events.clear()


async def clerk(input, context: Context):
    events.append("work")
    return context.deps


def shop(deps, work=clerk):
    return Team("shop", agents=[Agent("clerk", python=work)], flows={"main": "clerk"}, deps=deps)


def generator(value="pool"):
    events.append("open")
    yield value
    events.append("close")


async def async_generator():
    events.append("open")
    task = asyncio.current_task()
    yield "pool"
    events.append("close" if asyncio.current_task() is task else "closed in another task")


class Pool:
    async def __aenter__(self):
        events.append("open")
        return "pool"

    async def __aexit__(self, *_):
        events.append("close")


async def coroutine():
    return "pool"


MANAGED = [generator, async_generator, partial(generator, "pool"), Pool, Pool()]
MANAGED += [contextmanager(generator), asynccontextmanager(async_generator)]


@pytest.mark.parametrize("opener", MANAGED)
async def test_deps_are_opened_before_the_work_and_closed_after_it(opener):
    assert (await shop(opener).run("go")).output == "pool"
    assert events == ["open", "work", "close"]


@pytest.mark.parametrize("opener", [coroutine, lambda: "pool"])
def test_a_function_gives_what_it_returns(opener):
    assert shop(opener).run_sync("go").output == "pool"


async def test_what_is_bound_to_a_thread_works_in_async_code():
    async def count(input, context: Context):
        return context.deps.execute("SELECT 7").fetchone()[0]

    assert (await shop(lambda: sqlite3.connect(":memory:"), count).run("go")).output == 7


async def test_overlapping_runs_share_one_opening_and_keep_their_own_deps(bus):
    team = shop(async_generator)

    results = await asyncio.gather(*(team.run("go", deps=d, bus=bus) for d in ("own", None, None)))

    assert [each.output for each in results] == ["own", "pool", "pool"]
    assert [each for each in events if each != "work"] == ["open", "close"]


async def test_nothing_is_opened_where_deps_were_handed_or_no_agent_runs():
    team = shop(generator)
    assert (await team.run("go", deps="own")).output == "own"
    async with team.start(deps={}) as client:
        assert (await (await client.submit("go")).result()).output == {}
    async with team.start(actors=["router"]), team.connect():
        assert events == ["work", "work"]


async def test_a_service_closes_them_once_its_work_has_drained():
    began = asyncio.Event()

    async def slow(input, context: Context):
        began.set()
        await asyncio.sleep(0.05)
        events.append("work")

    async with shop(generator, slow).start() as client:
        await client.submit("go")
        await began.wait()

    assert events == ["open", "work", "close"]


async def test_they_are_closed_after_an_exception_and_cannot_swallow_it():
    with pytest.raises(ZeroDivisionError):
        async with shop(generator).start():
            raise ZeroDivisionError
    assert events == ["open", "close"]


async def test_a_failure_to_close_is_logged_and_loses_no_result(caplog):
    def leaky():
        yield "pool"
        raise OSError("stuck")

    assert (await shop(leaky).run("go")).output == "pool"
    assert "could not be closed: OSError: stuck (test_team_deps.py, line" in caplog.text


async def test_a_run_that_is_cancelled_while_they_open_does_not_wait_for_them():
    began = asyncio.Event()

    async def hanging():
        began.set()
        await asyncio.Future()

    running = asyncio.create_task(shop(hanging).run("go"))
    await began.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running


async def test_a_failure_to_open_names_both_lines_and_hides_passwords(monkeypatch):
    monkeypatch.setenv("BROKEN", "postgres://shop:hunter22@db/shop")
    team = Team.load()

    with pytest.raises(CallboardError) as raised:
        await team.run("go")

    assert raised.value.code == "bad_deps"
    assert "team.yaml:2: " in str(raised.value)
    assert "no answer from postgres://shop:***@db/shop (app.py, line 10)" in str(raised.value)
    monkeypatch.delenv("BROKEN")
    assert (await team.run("go")).output == "pool"


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("app.py:open_dep", "open_deps"),
        (lambda app: None, "missing a required argument: 'app'"),
        (contextmanager(generator)(), "without calling it"),
        (generator(), "without calling it"),
        ({"pool": 1}, "pass the value to `run`"),
    ],
)
def test_what_cannot_give_deps_is_refused_when_the_team_is_built(given, said):
    with pytest.raises(CallboardError, match=said):
        shop(given)


@pytest.mark.full
def test_check_opens_nothing_and_a_run_a_batch_and_an_eval_open_them_once(capsys):
    Path("rows.csv").write_text("input,expect.output\na,pool\nb,pool\n")
    assert main(["check"]) == 0
    assert not Path("events").exists()
    capsys.readouterr()

    assert main(["run", "--each", "rows.csv"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["output"] for line in lines] == ["pool", "pool"]
    assert main(["run", "go"]) == 0
    assert "pool" in capsys.readouterr().out
    assert main(["eval", "rows.csv", "--min-accuracy", "1"]) == 0
    assert Path("events").read_text() == "open close " * 3


def test_the_test_kit_opens_nothing_and_asks_for_a_stand_in_where_one_is_used():
    def fetch(input, context: Context):
        return context.deps.fetch()

    assert Stage(shop(generator), deps="fake").run("go").output == "fake"
    assert "Stage(team, deps=" in Stage(shop(generator, fetch)).run("go").error.message
    assert events == ["work"]


def count(text: str, context: Context[dict]) -> str:
    """Counts."""
    return str(len(context.deps))


@pytest.mark.parametrize("keys", [{"tools": [count]}, {"instructions": count}, {"python": count}])
def test_typed_deps_that_are_left_out_are_refused_before_anything_is_stored(keys):
    model = {} if "python" in keys else {"model": "gpt-6-luna"}
    lead = Agent("lead", python=lambda text: text, delegates=[Agent("clerk", **model, **keys)])

    async def start():
        async with lead.team.start():
            pass

    for attempt in (partial(lead.run_sync, "go"), lambda: asyncio.run(start())):
        with pytest.raises(CallboardError, match="count, of the agent 'clerk'") as raised:
            attempt()
        assert raised.value.code == "bad_deps"
    assert not Path(".callboard").exists()


@pytest.mark.parametrize("kind", [Context, Context[dict | None], Context[None], Context[object]])
def test_deps_whose_type_allows_none_may_be_left_out(kind):
    def clerk(context: kind):
        return repr(context.deps)

    assert Agent("clerk", python=clerk).run_sync("go").output == "None"


async def test_typed_deps_are_needed_only_where_their_agent_runs_and_the_team_has_none():
    flows = {"main": Agent("echo", python=lambda text: text), "count": Agent("clerk", python=count)}
    team = Team("shop", flows=flows)

    assert (await team.run("go")).output == "go"
    assert (await team.run("go", flow="count", deps={})).output == "0"
    assert (await Team("shop", flows=flows, deps=dict).run("go", flow="count")).output == "0"
    async with team.start(actors=["router", "synthesizer", "watchdog", "echo"]) as client:
        assert (await (await client.submit("on")).result()).output == "on"
