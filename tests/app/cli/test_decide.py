import time

import pytest

from callboard._cli.progress import Progress
from callboard._tasks.events import Event


def test_a_waiting_task_exits_with_3_and_carries_on_once_approved(cli, on_each_bus):
    waiting = cli("run", "broken", "--flow", "refund", "--id", "a")
    [question] = cli("approvals", "--json").json
    assert (waiting.code, cli("show", "a").code) == (3, 3)
    assert f"callboard approve {question['id']}" in waiting.err
    assert '"cents": 500' in cli("approvals").out

    approved = cli("approve", question["id"], "--value", '{"order": "17", "cents": 300}')
    assert approved.code == 0
    assert ("callboard up" if "://" in cli.bus else "callboard resume a") in approved.err
    assert cli("reject", question["id"], "--json").json["error"]["code"] == "already_decided"

    resumed = cli("resume")
    assert (resumed.code, (cli.folder / "paid").read_text()) == (0, "300\n")
    assert '"cents": 300}: done' in resumed.err


@pytest.mark.full
def test_a_rejection_tells_the_model_why(cli):
    cli("run", "broken", "--flow", "refund", "--id", "a")

    cli("reject", "a", "--reason", "Too much.")

    assert "Too much." in cli("resume", "a").out
    assert "rejected by operator: Too much." in cli("show", "a").out
    assert not (cli.folder / "paid").exists()


@pytest.mark.full
def test_a_cancelled_task_exits_with_1(cli):
    cli("run", "x", "--flow", "gated", "--id", "a")

    assert cli("cancel", "a").code == 0
    resumed = cli("resume", "a", "--json")

    assert (resumed.code, resumed.json["status"]) == (1, "cancelled")
    assert "already ended" in cli("cancel", "a").err


@pytest.mark.full
def test_on_a_terminal_run_asks_until_the_answer_will_do(cli):
    with cli.terminal("run", "\x1b]0;broken", "--flow", "refund") as terminal:
        terminal.expect('"cents": 500')
        terminal.answer("ater?", "")
        terminal.answer("ater?", "e")
        terminal.answer("JSON:", "300 cents")
        terminal.answer("ater?", "edit")
        terminal.answer("JSON:", '{"cents": 300}')
        terminal.expect("Timeline")

        assert terminal.process.wait(30) == 0
    assert (cli.folder / "paid").read_text() == "300\n"
    assert b"\x1b]0;" not in terminal.shown


@pytest.mark.full
def test_a_question_can_be_left_for_later(cli):
    with cli.terminal("run", "x", "--flow", "gated") as terminal:
        terminal.answer("ater?", "l")
        terminal.expect("Timeline")

        assert terminal.process.wait(30) == 3


@pytest.mark.full
def test_a_question_decided_elsewhere_is_no_longer_asked(cli):
    with cli.terminal("run", "x", "--flow", "gated", "--id", "a") as terminal:
        terminal.expect("ater?")
        cli("approve", "a", "--value", '"edited"')
        terminal.expect("decided elsewhere")
        terminal.expect("edited")
        terminal.expect("Timeline")

        assert terminal.process.wait(30) == 0


@pytest.mark.full
def test_a_call_cut_short_by_a_crash_runs_again_only_when_told_to(cli):
    code = (cli.folder / "desk.py").read_text()
    crash = 'if os.environ.get("CRASH"):\n        os._exit(9)\n    return "paid"'
    cli.write("desk.py", code.replace('return "paid"', crash))
    cli("run", "broken", "--flow", "refund", "--id", "a")
    cli("approve", "a")
    cli.process("resume", env={"CRASH": "1"})

    unknown = cli("resume", "a")
    bare = cli("approve", "a")
    assert (unknown.code, bare.code) == (3, 2)
    assert "--value" in bare.err and "--retry" in bare.err
    assert "--retry" in unknown.err

    cli("approve", "a", "--retry")
    assert cli("resume", "a").code == 0
    assert (cli.folder / "paid").read_text() == "500\n500\n"


def test_streamed_text_is_dropped_when_the_model_starts_again(cli):
    cli("check")  # Gives the display its streams.
    progress = Progress(time.time())

    def hear(type, **data):
        return progress.apply(Event(1, type, "writer", {"id": "1", **data}))

    hear("step.dispatched", agent="writer", time=time.time())
    assert hear("text", text="One\nfalse st") == ["  writer | One"]
    hear("text.reset")
    assert hear("text", text="Two\n") == ["  writer | Two"]


def test_progress_does_not_show_a_sessions_summary_as_its_writers_answer(cli):
    cli("check")
    progress = Progress(time.time())

    def hear(type, **data):
        data |= {"id": "0-summary", "time": time.time()}
        return progress.apply(Event(1, type, "summary", data))

    assert "summary started" in hear("step.dispatched", agent="triage")
    ended = hear("step.ended", status="completed", output="Order 17 is late.", error=None)
    assert ("summary", "bold") in ended


def test_progress_shows_notes_and_tells_a_handoff_from_a_fallback(cli):
    cli("check")
    progress = Progress(time.time())

    def hear(type, **data):
        return progress.apply(Event(1, type, "triage", {"id": "1", "time": time.time(), **data}))

    hear("step.dispatched", agent="triage")
    assert hear("progress", text="Looking\nup") == [("  triage: Looking up", "dim")]
    assert "Looking up" in progress.drawing().renderables[0].plain
    hear("handoff", to="billing")
    assert hear("step.dispatched", agent="billing")[0][0] == "→ triage hands off to billing"
    assert "stands in" in hear("step.dispatched", agent="spare")[0][0]
