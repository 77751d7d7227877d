import os

import pytest

from support.cli import finish
from support.servers import free_port

KEYLESS = """
team: keyless
models:
  default: {name: m, base_url: "http://127.0.0.1:%d/v1", api_key_env: NO_SUCH_KEY}
agents:
  writer: {instructions: Write.}
"""


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["run"], "usage", "--input-file"),
        (["run", "x", "--input-file", "bad.json"], "usage", "one input"),
        (["run", "Where", "is", "it"], "usage", "'is it' is left over"),
        (["replay", "t17"], "bad_record", "callboard export ID"),
        (["run", "x", "--flwo", "a"], "usage", "--flow"),
        (["run", "x", "--flow", "mainn"], "unknown_flow", "main"),
        (["run", "x", "--metadata", "[1]"], "usage", "object"),
        (["run", "x", "--metadata", "[" * 100_000], "too_deep", "nested"),
        (["run", "x", "-f", "keyless.yaml"], "missing_key", "NO_SUCH_KEY"),
        (["run", "x", "-f", "desk.py"], "usage", "desk.py:team"),
        (["run", "x", "--id", "\udcff", "--flow", "same"], "not_json", "Unicode"),
        (["run", "--input-file", "gone\udcff"], "bad_input", "No such file"),
        (["run", "--input-file", "bad.json"], "not_json", "bad.json"),
        (["run", "--input-file", "wide.txt"], "bad_input", "UTF-8"),
        (["run", "--input-file", "huge.txt"], "too_large", "64 MiB"),
        (["check", "-f", "typo.yaml"], "bad_team", "typo.yaml:3"),
        (["tasks", "--status", "done"], "usage", "completed"),
        (["tasks", "--limit", "0"], "usage", "limit"),
        (["tasks", "--bus", "redis://x"], "bad_bus", "nats://"),
        (["approve", "x", "--value", "1", "--retry"], "usage", "not both"),
        (["approve", "x", "--value", "yes"], "not_json", "double quotes"),
        (["approve", "x", "--value", "{'a': 1}"], "not_json", "double quotes"),
        (["approve", "x", "--value", "[1"], "not_json", "truncated. Correct it."),
        (["run", "--input-file", "empty.json"], "not_json", "empty.json is empty"),
        (["approve", "x"], "unknown_question", "approvals"),
        *[([c, "x"], "unknown_task", "tasks") for c in ("show", "resume", "verify", "cancel")],
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_mistake_is_one_message_and_exit_code_2(cli, words, code, said):
    cli.write("keyless.yaml", KEYLESS % free_port())
    cli.write("typo.yaml", "team: t\nagents:\n  a: {instructons: x}\n")
    cli.write("bad.json", "{")
    cli.write("empty.json", "\n")
    (cli.folder / "wide.txt").write_text("hello", encoding="utf-16")
    os.truncate(cli.write("huge.txt", ""), 2**26 + 1)

    ran = cli(*words, "--json")

    assert (ran.code, ran.json["error"]["code"]) == (2, code)
    assert said in ran.json["error"]["message"]
    assert said in ran.err


@pytest.mark.parametrize("words", [["tasks"], ["run", "x"]])
def test_an_unreachable_bus_is_named(cli, words):
    address = f"127.0.0.1:{free_port()}"

    ran = cli(*words, "--bus", f"nats://ann:secret@{address}")

    assert (ran.code, ran.out) == (2, "")
    assert address in ran.err
    assert "secret" not in ran.err


def test_check_warns_of_a_missing_key_and_draws_the_flows(cli):
    cli.write("keyless.yaml", KEYLESS % free_port())

    ran = cli("check", "-f", "keyless.yaml")

    assert ran.code == 0
    assert ran.err.startswith("keyless.yaml:4: warning: Model 'default' needs a key")
    assert cli("check", "--graph").out.startswith("flowchart")
    assert "refund" in cli("check", "--json").json["flows"]


@pytest.mark.full
def test_a_reader_that_has_gone_is_no_error(cli):
    cli("submit", "x")
    reading, writing = os.pipe()
    os.close(reading)

    for form in ([], ["--json"]):
        with cli.spawn("tasks", *form, stdout=writing) as process:
            ran = finish(process)
        assert (ran.code, ran.err) == (0, "")
    os.close(writing)


@pytest.mark.parametrize(
    ("words", "spared"),
    [(["--help"], "pydantic"), (["tasks"], "openai"), (["submit", "x"], "openai")],
)
@pytest.mark.full
def test_light_commands_import_nothing_heavy(cli, words, spared):
    ran = cli.process(*words, env={"PYTHONPROFILEIMPORTTIME": "1"})

    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in ran.err.splitlines()}

    assert ran.code == 0
    assert "cyclopts" in imported
    assert not imported & {spared, "openai"}


@pytest.mark.full
def test_a_commands_help_has_its_whole_description(cli):
    assert "Exits 1 if" in cli.process("health", "--help").out
