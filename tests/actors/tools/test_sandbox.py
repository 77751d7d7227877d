import asyncio
import os
import subprocess
import sys
import tracemalloc
from contextlib import asynccontextmanager

import pytest
import uvloop

from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.sandbox.tool import MODULES
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.events.assignment import ToolStarted
from callboard.contracts.team import TeamSpec
from callboard.contracts.values import plain
from support.model_server import calls
from support.world import World, in_turn, tool_results, until


@asynccontextmanager
async def sandbox(**settings):
    spec = TeamSpec(team="t", agents={"a": {}}, tools={"run_python": settings})
    toolbox = Toolbox(Definition(spec, None, {}))
    try:
        (tool,) = await toolbox.open("run_python")
        yield lambda code: tool.run({"code": code}, Context("t"))
    finally:
        await toolbox.close()


async def run(code, **settings):
    async with sandbox(**settings) as python:
        return plain(await python(code), "The result")


def parents():
    """Of every process but the `ps` that lists them."""
    with subprocess.Popen(["ps", "-A", "-o", "pid=,ppid="], stdout=subprocess.PIPE) as ps:
        pairs = [tuple(map(int, line.split())) for line in ps.stdout]
    return {pid: parent for pid, parent in pairs if pid != ps.pid}


def descendants(pid):
    tree = parents()
    return {each for each, parent in tree.items() if pid in (parent, tree.get(parent))}


@pytest.mark.full
async def test_the_value_and_what_was_printed_come_back():
    assert await run("print('a')\n{'n': sum(range(5))}") == {"value": {"n": 10}, "printed": "a\n"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("x = 1", None),
        ("(1, {2}, True, 0.5, 'é')", [1, [2], True, 0.5, "é"]),
        ("{1: 2}", {"1": 2}),
        ("2**70, float('inf')", [str(2**70), "inf"]),
        ("import datetime\ndatetime.date(2020, 1, 2)", "2020-01-02"),
        ("class A:\n  def __init__(self): self.x = 1\nA()", {"x": 1}),
    ],
)
async def test_any_value_becomes_json(code, value):
    assert (await run(code))["value"] == value


@pytest.mark.full
async def test_every_module_that_the_model_is_told_of_exists():
    assert (await run("".join(f"import {each}\n" for each in MODULES) + "1"))["value"] == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("print('so far')\n1 / 0", "(?s)line 2.*ZeroDivisionError.*so far"),
        ("def (", "SyntaxError"),
        ("import numpy", "Import only from"),
        ("import socket", "Import only from"),
        ("def g():\n  yield 1", "not `yield`"),
        ("a = [1]\ndel a[0]", "or `del`"),
        ("import time\ntime.sleep(60)", "may not sleep"),
        ("'a' * 10**8", "16 MB"),
        ("[str(n) for n in range(10**7)]", "16 MB"),
        ("print('x' * 200_000)", "print 100,000 bytes"),
        ("'x' * 200_000", "longer than"),
        ("10**5000", "digits"),
        ("a = [1]\nfor _ in range(30): a = [a, a]\na", "longer than"),
        ("a = [1]\nfor _ in range(5000): a = [a]\na", "nested"),
        ("def f(): f()\nf()", "RecursionError"),
        pytest.param("1;" * 60_000, "Shorten", id="long"),
    ],
)
async def test_a_failure_tells_the_model_what_to_change(code, advice):
    async with sandbox(max_memory_mb=16) as python:
        with pytest.raises(ToolError, match=advice) as error:
            await python(code)
        assert len(str(error.value)) < 2000
        assert (await python("1"))["value"] == 1


@pytest.mark.full
async def test_code_has_no_files_environment_or_memory_of_earlier_calls(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("hidden")
    monkeypatch.setenv("SANDBOX_TEST", "hidden")
    async with sandbox() as python:
        await python("kept = 'hidden'")
        for code in (
            f"open('{tmp_path}/a').read()",
            f"import pathlib\npathlib.Path('{tmp_path}/b').write_text('x')",
            "import os\nos.environ['SANDBOX_TEST']",
            "kept",
        ):
            with pytest.raises(ToolError) as error:
                await python(code)
            assert "hidden" not in str(error.value)
    assert not (tmp_path / "b").exists()


@pytest.mark.full
async def test_endless_code_neither_blocks_the_loop_nor_outlives_a_cancel():
    before = descendants(os.getpid())
    async with sandbox(timeout=3600) as python:
        call = asyncio.ensure_future(python("while True: pass"))
        await until(lambda: len(descendants(os.getpid()) - before) == 2)
        started = descendants(os.getpid()) - before
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert not started & parents().keys()


@pytest.mark.full
async def test_a_call_that_is_cancelled_as_it_starts_gives_up_its_place():
    async with sandbox(timeout=3600) as python:
        for _ in range(os.cpu_count() + 1):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(python("while True: pass"), 0.01)
        assert (await python("1"))["value"] == 1


@pytest.mark.full
async def test_a_huge_value_or_error_never_enters_the_agents_process():
    async with sandbox(timeout=100) as python:
        tracemalloc.start()
        try:
            for code in ("list(range(500_000))", "raise ValueError('x' * 10**7)"):
                with pytest.raises(ToolError, match=r"longer than|ValueError"):
                    await python(code)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 2**21


async def test_a_sandbox_that_cannot_start_is_an_outage_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("MONTY_BIN", str(tmp_path / "no_monty"))
    with pytest.raises(ConnectionError, match=r"status 1\. .*no_monty"):
        await run("1")


def test_it_runs_on_uvloop():
    assert uvloop.run(run("6 * 7"))["value"] == 42


@pytest.mark.full
async def test_endless_code_is_the_codes_fault_and_is_not_retried(tmp_path):
    team = {
        "tools": {"run_python": {"timeout": 2, "retries": 3}},
        "agents": {"a": {"tools": ["run_python"]}},
    }
    script = in_turn(
        calls(("run_python", {"code": "while True: pass"})), lambda r: tool_results(r)[0]
    )
    async with World(team, script, bus=tmp_path / "store.db") as world:
        result = await world.run()
        assert len(await world.events(result.id, ToolStarted)) == 1
    assert "Do less work" in result.output


async def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with pytest.raises(CallboardError, match=r"pip install .*sandbox"):
        await run("1")
