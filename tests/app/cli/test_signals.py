"""Sleeps, signals and undos at the command line."""

import json
import secrets
import signal

import pytest

CODE = """
from callboard import Context, ToolError

def book(what: str) -> str:
    return what

def unbook(arguments, result):
    if result == "final":
        raise ToolError("No refunds.")

async def booker(input, context: Context):
    for what in ("car", "final"):
        await context.call("book", what=what)
    raise ToolError("Declined.")

def dice():
    raise ValueError("No dice.")

async def lead(input, context: Context):
    try:
        await context.step(dice)
    except Exception:
        await context.sleep(0.01)
    try:
        await context.wait("never", timeout=0.01)
    except TimeoutError:
        return await context.wait("parcel", timeout="14d")

async def napper(input, context: Context):
    await context.sleep("3d")
"""
TEAM = """
team: {name}
tools:
  book: {{python: waiting.py:book, undo: waiting.py:unbook}}
agents:
  booker: {{python: waiting.py:booker, tools: [book]}}
  lead: {{python: waiting.py:lead}}
  napper: {{python: waiting.py:napper}}
flows:
  main: {{wait: parcel, timeout: 14d}}
  lead: lead
  booker: booker
  sleep: {{sleep: 3d}}
  napper: napper
  both: {{parallel: [{{wait: parcel}}, {{gate: blocking}}]}}
"""


@pytest.fixture
def cli(cli):
    cli.write("waiting.py", CODE)
    cli.write("team.yaml", TEAM.format(name=f"t{secrets.token_hex(4)}"))
    return cli


def test_a_wait_is_shown_is_no_approval_and_ends_with_a_signal(cli, on_each_bus):
    ran = cli("run", "x", "--id", "t")
    assert ran.code == 3
    assert "is waiting for the signal parcel" in ran.err
    assert "signal t parcel" in ran.err
    assert "approve" not in ran.err
    assert "Waits for the signal parcel until 2" in cli("tasks").out
    assert "in 13d 23h" in cli("show", "t").out
    assert "wait for a signal" in cli("resume").err
    [wait] = cli("show", "t", "--json").json["waiting_for"]
    for id in ("t", wait["id"]):
        assert "waits for a signal, and not" in cli("approve", id).err
    assert cli("signal", "t", "a b").code == cli("signal", "t", "n", "--value", "{").code == 2

    sent = cli("signal", "t", "parcel", "--value", '{"kg": 2}', "--json")
    assert (sent.code, sent.json["status"]) == (0, "running")
    assert cli("show", "t", "--json").json["waiting_for"] == []
    assert cli("resume", "t", "--json").json["output"] == {"kg": 2}
    assert "signalled by operator" in cli("show", "t").out
    assert "already ended" in cli("signal", "t", "parcel").err


@pytest.mark.full
def test_a_function_agents_steps_and_waits_are_no_refusals_or_decisions(cli):
    while cli("run", "x", "--id", "t", "--flow", "lead").err.count("signal t never"):
        pass  # The first wait is left only if its timeout has not passed yet.
    assert "No actors are running it" in cli("signal", "t", "parcel", "--value", "7").err
    assert cli("resume", "t").code == 0

    lines = [json.loads(line) for line in cli("export", "t", "--format", "audit").out.splitlines()]
    assert {line["kind"] for line in lines} == {"message", "tool_call", "signal"}
    waits = [(w["name"], w["outcome"], w["result"]) for w in lines if w["kind"] == "signal"]
    assert waits == [("never", "timeout", None), ("parcel", "signalled", 7)]


@pytest.mark.full
@pytest.mark.parametrize("flow", ["sleep", "napper"])
def test_a_long_sleep_says_when_it_ends_and_that_stopping_is_safe(cli, flow):
    with cli.terminal("run", "x", "--id", "t", "--flow", flow) as run:
        run.expect("sleeps until")
        run.expect("safe to stop")
        run.process.send_signal(signal.SIGINT)
        run.expect("Nothing is lost")
    shown = cli("show", "t").out
    assert shown.count("in 2d 23h") == 2
    assert "waiting" not in shown
    assert "Sleeps until" in cli("tasks").out


@pytest.mark.full
@pytest.mark.parametrize("command", [("run", "x"), ("chat",)])
def test_a_terminal_asks_the_question_beside_a_wait_and_not_the_wait(cli, command):
    with cli.terminal(*command, "--flow", "both") as run:
        if command == ("chat",):
            run.answer("you>", "x")
        run.answer("[l]ater?", "a")
        run.expect("you>" if command == ("chat",) else "is waiting for the signal parcel")
    assert "Waits for the signal parcel" in cli("tasks").out


def test_a_batch_points_to_the_tasks_that_wait(cli):
    cli.write("rows.jsonl", '"a"\n"b"\n')
    ran = cli("run", "--each", "rows.jsonl")
    assert (ran.code, "tasks --status waiting" in ran.err) == (3, True)


@pytest.mark.full
def test_what_was_undone_is_told(cli):
    ran = cli("run", "x", "--id", "t", "--flow", "booker")
    assert '↶ undo book {"what": "car"}' in ran.err
    assert '{"what": "car"}: done, then undone' in ran.err
    assert '{"what": "final"}: done, and its undo failed' in ran.err
    assert '✓ undo book {"what": "car"}' in cli("show", "t").out
    tools = cli("check", "--permissions", "--json").json["permissions"]["tools"]
    assert tools["book"]["resources"]["undo"] == ["waiting.py:unbook"]


@pytest.mark.parametrize(
    ("step", "cure"),
    [
        ("{wait: a b}", "no name for a signal"),
        ("{sleep: {until: input, untl: 1}}", "Did you mean 'until'?"),
        ("{sleep: {until: 1 +}}", "1 +"),
    ],
)
def test_check_says_how_to_mend_a_sleep_or_a_wait(cli, step, cure):
    cli.write("team.yaml", f"team: t\nagents: {{a: {{instructions: A}}}}\nflows:\n  main: {step}\n")
    error = cli("check").err
    assert "team.yaml:4: " in error
    assert cure in error
