import re
import signal
import subprocess

import pytest

from support.cli import finish
from support.model_server import HANG, echo, raw
from support.servers import free_port

HOSTILE = "[bold]x[/oops] :smile: \x1b]0;title\x07\x1b[2J\x9b31m\u202e"


def test_run_puts_the_output_alone_on_stdout_and_the_work_on_stderr(cli, on_each_bus):
    ran = cli("run", "hi", "--id", "a")

    assert (ran.code, ran.out) == (0, "second(first(hi))\n")
    assert re.search(r"Task a\n.*first started\n✓ first .*\n.*second started\n✓ second ", ran.err)
    assert "2 model calls" in ran.err
    assert "callboard show a" in ran.err


@pytest.mark.full
def test_a_known_id_is_not_run_twice_and_another_input_is_a_conflict(cli, model):
    first = cli("run", "hi", "--id", "a", "--json")

    again, other = cli("run", "hi", "--id", "a", "--json"), cli("run", "no", "--id", "a", "--json")

    assert again.json == first.json
    assert len(model.requests) == 2
    assert (other.code, other.json["error"]["code"]) == (2, "id_conflict")


@pytest.mark.full
def test_json_is_alone_on_stdout_whatever_a_users_code_prints(cli):
    ran = cli.process("run", "-", "--flow", "loud", "--json", input="\ufeffone\r\ntwo")

    assert (ran.code, ran.json["output"]) == (0, "one\ntwo")
    assert "from print" in ran.err
    assert "from a child" in ran.err


@pytest.mark.full
@pytest.mark.parametrize(
    "words",
    [["--", "--help"], ["--", "--json"], ["--", "-x"], ["help"], [""], ["17"], ["- fix it"]],
)
def test_any_text_is_an_input(cli, words):
    assert cli("run", "--flow", "same", "-f", "team.yaml", *words).out == words[-1] + "\n"


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "content", "value"),
    [
        ("in.JSON", b'\xef\xbb\xbf{"a": [1]}\r\n', {"a": [1]}),
        ("in.txt", b'\xef\xbb\xbf{"a":\r\n1}', '{"a":\n1}'),
    ],
)
def test_an_input_file_is_json_or_text_by_its_name(cli, name, content, value):
    (cli.folder / name).write_bytes(content)

    assert cli("run", "--input-file", name, "--flow", "same", "--json").json["output"] == value


def test_metadata_reaches_function_agents(cli):
    ran = cli("run", "x", "--flow", "labelled", "--metadata", '{"user": 17}', "--json")

    assert ran.json["output"] == {"user": 17}


@pytest.mark.full
def test_run_leaves_other_tasks_alone_and_resume_finishes_them(cli):
    for id in "abc":
        cli("submit", id, "--id", id)

    cli("run", "hi")
    cli("resume", "a")
    assert {each["id"] for each in cli("tasks", "--status", "running", "--json").json} == {"b", "c"}

    outputs = {each["id"]: each["output"] for each in cli("resume", "--json").json}
    assert outputs == {"b": "second(first(b))", "c": "second(first(c))"}
    assert cli("resume", "--json").json == []


@pytest.mark.full
@pytest.mark.parametrize("last", [["resume", "b"], ["run", "b", "--id", "b", "--session", "s"]])
def test_a_task_in_a_session_first_runs_those_ahead_of_it(cli, last):
    for id in "ab":
        cli("submit", id, "--id", id, "--session", "s")

    assert cli(*last).out == "second(first(b))\n"
    assert cli("show", "a", "--json").json["status"] == "completed"


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_has_said_enough_to_be_carried_on(cli, model, number):
    model.script = lambda request: HANG if len(model.requests) == 2 else echo(request)
    with cli.spawn("run", "hi") as process:
        model.wait_for(2)
        process.send_signal(number)
        stopped = finish(process)
    id = re.match(r"Task (\w+)\n", stopped.err)[1]

    resumed = cli("resume", id)

    if number != signal.SIGKILL:
        assert stopped.code == 128 + number
        assert stopped.err.endswith(f"To carry on: callboard resume {id}\n")
    assert (resumed.out, len(model.requests)) == ("second(first(hi))\n", 3)
    assert "✓ first" not in resumed.err
    assert "taken over after a crash" in cli("show", id).out


def test_an_unreachable_model_is_a_failed_task_with_its_cause(cli, model):
    team, nowhere = cli.folder / "team.yaml", f"http://127.0.0.1:{free_port()}/v1"
    team.write_text(team.read_text().replace(model.url, nowhere))

    ran = cli("run", "hi")

    assert (ran.code, ran.out) == (1, "")
    assert re.search(f"Error .* in first: .*{nowhere}", ran.err)


def test_a_fallback_is_told_as_it_happens_and_at_the_end(cli, model):
    model.script = lambda _: raw(400, {"error": {"message": "No."}})

    ran = cli("run", "hi", "--flow", "covered")

    assert (ran.code, ran.out) == (0, "hi\n")
    assert "same stands in for covered" in ran.err
    assert re.search("Degraded .* in covered", ran.err)


@pytest.mark.full
def test_a_large_map_is_counted_rather_than_listed(cli):
    err = cli("run", "x", "--flow", "many").err

    assert err.count("✓ picky") == 20
    assert "✗ picky" in err


@pytest.mark.full
def test_foreign_text_stays_text_but_a_pipe_gets_the_exact_output(cli):
    ran = cli("run", HOSTILE, "--flow", "same", "--id", HOSTILE)
    listed = [cli("tasks").out, cli("show", HOSTILE).out, ran.err]
    as_json = cli("show", HOSTILE, "--json")

    assert ran.out == HOSTILE + "\n"
    assert as_json.json["output"] == HOSTILE
    for shown in [*listed, as_json.out]:
        assert "[bold]x[/oops] :smile:" in shown
        assert shown.replace("\n", "").isprintable()


@pytest.mark.full
@pytest.mark.parametrize("id", ["a b; $(true)", "-x", "it's\n\x1bé"])
def test_a_suggested_command_gives_back_the_id_when_pasted(cli, id):
    command = cli("run", "x", "--flow", "same", f"--id={id}").err.rpartition("Timeline")[2]
    script = f"callboard() {{ printf '%s\\0' \"$@\"; }}; {command}"

    words = subprocess.check_output(["bash", "-c", script], text=True).split("\0")[:-1]

    assert cli(*words, "--json").json["id"] == id


def test_a_team_written_in_python_runs(cli):
    cli.write(
        "shouting.py",
        """
        from callboard import Agent, Team
        print("importing")
        team = Team("shouting", agents=[Agent("shout", python=lambda input: input.upper())])
        """,
    )

    assert cli("run", "hi", "-f", "shouting.py:team", "--json").json["output"] == "HI"
    assert cli("check", "-f", "shouting.py:Agent").code == 2


def test_submit_waits_for_actors_elsewhere(cli, on_each_bus):
    with cli.spawn("submit", "hi", "--id", "a", "--wait") as waiting:
        assert waiting.stderr.readline() == "Task a\n"
        assert "No actors" in waiting.stderr.readline()
        cli("resume")
        ran = finish(waiting)

    assert (ran.code, ran.out) == (0, "second(first(hi))\n")


def test_on_nats_a_router_that_is_heard_but_slow_is_not_called_absent(cli, nats_url, monkeypatch):
    monkeypatch.setattr("callboard._tasks.handle.live_replicas", lambda *_: ["a router"])
    monkeypatch.setattr("callboard._tasks.handle.TAKE_UP_SECONDS", 0.05)

    said = cli("submit", "hi", "--bus", nats_url).err

    assert "electing a leader" in said and "callboard up" not in said
