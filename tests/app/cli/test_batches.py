import json
import time
from collections import Counter

import pytest

from support.cli import Cli
from support.model_server import ModelServer, calls, echo, raw
from support.world import system, tool_results, user

TEAM = """
team: batch
models: {{default: {{name: m, base_url: "{url}"}}}}
tools: {{pay: {{python: "tools.py:pay"}}}}
agents:
  a: {{instructions: a}}
  b: {{instructions: b, tools: [pay]}}
flows:
  main: {{agent: a, input: "{{{{ input.text }}}}"}}
  both: [{{agent: a, input: "{{{{ input.text }}}}"}}, b]
  gated: [{{gate: blocking, when: input.text == 'one'}}, {{value: "{{{{ input.text }}}}"}}]
"""


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server


@pytest.fixture
def cli(tmp_path, model):
    cli = Cli(tmp_path)
    cli.write("team.yaml", TEAM.format(url=model.url))
    cli.write("tools.py", "def pay():\n    return 'paid'\n")
    cli.write("rows.csv", "id,text\nx,one\ny,two\nz,three\n")
    return cli


def lines(ran, field):
    return [json.loads(line)[field] for line in ran.out.splitlines()]


@pytest.mark.full
def test_results_come_in_order_and_a_second_run_does_only_the_new_rows(cli, model):
    model.script = lambda request: time.sleep(0.2 * (user(request) == "one")) or echo(request)
    first = cli("run", "--each", "rows.csv")
    cli.write("rows.csv", "id,text\nw,new\nz,three\nx,one\nx,one\n")
    second = cli("run", "--each", "rows.csv")

    assert (first.code, lines(first, "output")) == (0, ["a(one)", "a(two)", "a(three)"])
    assert "3 rows: 3 completed; 3 model calls" in first.err
    assert lines(second, "output") == ["a(new)", "a(three)", "a(one)", "a(one)"]
    assert len(model.requests) == 5


@pytest.mark.full
def test_a_row_that_waits_or_conflicts_does_not_hold_up_the_others(cli):
    batch = ("run", "--each", "rows.csv", "--key", "id", "--flow", "gated", "--concurrency", 1)
    first = cli(*batch)
    cli("approve", "rows.csv-x")
    cli.write("rows.csv", "id,text\nx,one\ny,edited\nz,three\n")
    second = cli(*batch)

    assert (first.code, lines(first, "status")) == (3, ["waiting", "completed", "completed"])
    assert (second.code, lines(second, "output")) == (1, ["one", None, "three"])
    assert lines(second, "error")[1]["code"] == "id_conflict"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("id,text\nx,1\nx,2\n", "rows.csv:3"),
        ("id,text\nx,1\n,2\n", "rows.csv:3"),
        ("ids,text\nx,1\n", "'ids'"),
    ],
)
def test_a_bad_key_is_refused_before_any_call(cli, model, rows, message):
    cli.write("rows.csv", rows)
    ran = cli("run", "--each", "rows.csv", "--key", "id")

    assert (ran.code, model.requests) == (2, [])
    assert message in ran.err


@pytest.mark.full
def test_retrying_failures_keeps_finished_steps_and_asks_before_acting_again(cli, model):
    def script(request):
        if system(request) == "b" and user(request) == "a(three)" and not tool_results(request):
            return calls(("pay", {}))
        return (
            raw(400, {"error": "No."})
            if system(request) == "b" and "t" in user(request) and broken
            else echo(request)
        )

    model.script, broken = script, True
    batch = ("run", "--each", "rows.csv", "--flow", "both")
    assert lines(cli(*batch), "status") == ["completed", "failed", "failed"]
    broken = False
    assert lines(cli(*batch), "status") == ["completed", "failed", "failed"]
    retried = cli(*batch, "--retry-failed")

    assert lines(retried, "output") == ["b(a(one))", "b(a(two))", None]
    assert "already run" in lines(retried, "waiting_for")[2][0]["reason"]
    assert sum(system(request) == "a" for request in model.requests) == 3
    assert cli(*batch).out == retried.out


def test_submit_publishes_what_run_would_run(cli, model, bus):
    cli.bus = bus
    prefix = f"n{time.time_ns()}"
    submitted = cli("submit", "--each", "rows.csv", "--id", prefix)
    assert (submitted.code, lines(submitted, "status"), model.requests) == (0, ["running"] * 3, [])

    ran = cli("run", "--each", "rows.csv", "--id", prefix)
    assert (lines(ran, "id"), len(model.requests)) == (lines(submitted, "id"), 3)


@pytest.mark.full
@pytest.mark.timeout(600)
@pytest.mark.parametrize("count", [200, 5000])
def test_killed_half_way_a_batch_repeats_only_the_calls_in_flight(cli, model, count):
    cli.write("rows.csv", "text\n" + "".join(f"row {n}\n" for n in range(count)))
    with (
        open(cli.folder / "out", "w") as out,
        cli.spawn("run", "--each", "rows.csv", stdout=out, stderr=out),
    ):
        model.wait_for(count // 2, timeout=300)
    with cli.spawn("run", "--each", "rows.csv") as again:
        out, _ = again.communicate()

    assert [json.loads(line)["output"] for line in out.splitlines()] == [
        f"a(row {n})" for n in range(count)
    ]
    asked = Counter(map(user, model.requests))
    assert max(asked.values()) <= 2
    assert asked.total() <= count + 16


@pytest.mark.full
def test_a_terminal_gets_a_progress_bar_beneath_the_results(cli):
    with cli.terminal("run", "--each", "rows.csv") as screen:
        screen.expect('"output": "a(three)"')
        screen.expect("3/3")
        screen.expect("3 completed")


def test_concurrency_in_a_session_is_said_to_be_ignored(cli):
    cli.write("rows.jsonl", "1\n")
    batch = ("submit", "--each", "rows.jsonl", "--concurrency", "4")

    assert "one task at a time" in cli(*batch, "--session", "s").err
    assert "one task at a time" not in cli(*batch, "--id", "other").err
