"""`keys add --tenant`, and the command line in the hands of a bound identity."""

import json

import pytest

from support.cli import Cli

TEAM = """
team: shop
agents: {clerk: {python: 'clerk.py:clerk'}}
flows: {main: clerk, gated: [clerk, {gate: blocking}]}
"""
CLERK = """
from pathlib import Path

def clerk(input):
    if input == "fragile" and not Path("mended").exists():
        raise ValueError("It broke.")
    return input
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    for name in ("CALLBOARD_BUS", "CALLBOARD_HOME", "CALLBOARD_IDENTITY"):
        monkeypatch.delenv(name, raising=False)
    cli = Cli(tmp_path)
    cli.write("team.yaml", TEAM)
    cli.write("clerk.py", CLERK)
    assert cli("keys", "add", "ann", "--tenant", "acme", "--role", "submit,approve,read").code == 0
    return cli


def test_roles_are_stored_with_the_tenant_and_listed_beside_it(cli):
    added = cli("keys", "add", "gus", "--tenant", "Globex, Inc.", "--json").json

    assert (added["roles"], added["tenant"]) == (["submit"], "Globex, Inc.")
    stored = json.loads((cli.folder / ".callboard/roster.json").read_text())["identities"]
    assert stored["ann"]["roles"] == ["submit@acme", "approve@acme", "read@acme"]
    assert "submit for Globex, Inc." in cli("keys").out
    assert cli("keys", "rotate", "gus", "--json").json["tenant"] == "Globex, Inc."
    assert cli("keys", "token", "gus").out.startswith("cb_")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        *((("--tenant", each), "bad_request") for each in ("", "a/b", "a@b", "x" * 257)),
        (("--role", "submit@acme"), "bad_role"),
        ((), "usage"),
    ],
)
def test_a_wrong_binding_adds_nobody(cli, arguments, code):
    assert cli("keys", "add", "gus", *arguments, "--json").json["error"]["code"] == code
    assert "gus" not in cli("keys").out


def test_binding_warns_of_a_folder_that_every_tenant_would_write_to(cli):
    tools = {"own": "work/{{ task_id }}", "common": "drafts"}
    listed = {name: {"builtin": "write_file", "roots": [root]} for name, root in tools.items()}
    cli.write("team.yaml", f"{TEAM}tools: {json.dumps(listed)}")

    said = " ".join(cli("keys", "add", "gus", "--tenant", "globex").err.split())

    assert "share 'drafts'" in said and "share 'work" not in said


@pytest.mark.full
def test_every_command_is_confined_to_the_tenant(cli, monkeypatch):
    cli("keys", "add", "gus", "--tenant", "globex")
    for options in (["--id", "t", "--tenant", "globex"], ["--id", "acme/u"]):
        assert cli("run", "classified", "--flow", "gated", *options).code == 3
    cli("submit", "classified", "--id", "unopened", "--tenant", "globex")
    monkeypatch.setenv("CALLBOARD_IDENTITY", "ann")

    assert cli("tasks", "--json").json == cli("approvals", "--json").json == []
    assert cli("resume", "--json").json == []
    for command in ("show", "cancel", "export", "verify", "resume", "approve", "reject"):
        for id in ("t", "globex/t", "u", "acme/u"):
            assert cli(command, id, "--json").json["error"]["code"].startswith("unknown_"), command
    for command in (["health"], ["verify"], ["purge", "--older-than", "1s"], ["serve"]):
        assert cli(*command, "--json").json["error"]["code"] == "forbidden", command

    asked = cli("run", "mine", "--id", "t", "--flow", "gated", "--session", "s", "--json").json
    assert (asked["id"], asked["waiting_for"][0]["task"]) == ("t", "t")
    assert cli("approve", "t").code == 0
    for _ in range(2):
        assert [cli("resume", "t", "--json").json[key] for key in ("id", "output")] == ["t", "mine"]
    assert [task["id"] for task in cli("tasks", "--json").json] == ["t"]
    record = cli("export", "t", "--format", "record").out
    assert "globex" not in record
    assert cli("verify", cli.write("record.json", record).name).code == 0
    assert cli("replay", "record.json").code == 0


def test_a_bound_batch_retries_its_failed_rows_as_the_same_tenant(cli, monkeypatch):
    cli.write("rows.jsonl", '"fragile"\n')
    monkeypatch.setenv("CALLBOARD_IDENTITY", "ann")
    failed = cli("run", "--each", "rows.jsonl").json
    cli.write("mended", "")
    retried = cli("run", "--each", "rows.jsonl", "--retry-failed").json

    assert (failed["status"], retried["status"]) == ("failed", "completed")
    assert retried["id"] == f"{failed['id']}~retry1"
    assert {task["id"] for task in cli("tasks", "--json").json} == {failed["id"], retried["id"]}
    assert not failed["id"].startswith("acme/")


@pytest.mark.full
def test_show_names_the_tenant_priority_and_budget(cli):
    budget = '{"tokens": 20000, "usd": 0.5}'
    cli("run", "hi", "--id", "t", "--tenant", "acme", "--priority", "high", "--budget", budget)
    cli("run", "hi", "--id", "plain")

    shown = " ".join(cli("show", "acme/t").out.split())
    assert "Tenant acme Priority high Budget 20,000 tokens and $0.5" in shown
    assert not {"Tenant", "Priority", "Budget"} & set(cli("show", "plain").out.split())
