"""`retry`, `usage` and the filters of `tasks`."""

import json

import pytest

from support.model_server import echo, raw


def listed(ran, field="id"):
    assert ran.code == 0, ran.err
    return [each[field] for each in json.loads(ran.out)]


@pytest.mark.usefixtures("on_each_bus")
def test_retry_failed_repairs_each_chosen_task_once(cli, model):
    model.script = lambda request: raw(400, {"error": "No."})
    for id in ("a", "b"):
        assert cli("run", "go", "--id", id).code == 1
    assert cli("run", "go", "--id", "poor", "--budget", '{"tokens": 1}').code == 1
    model.script = echo
    code = listed(cli("tasks", "--json"), "error")[-1]["code"]
    chosen = ("retry", "--failed", "--code", code)

    assert cli(*chosen, "--dry-run").out.split() == ["a", "b"]
    assert listed(cli("retry", "--failed", "--since", "1ms", "--json")) == []
    assert "No task that matches" in cli("retry", "--failed", "--code", "typo").err
    assert listed(cli(*chosen, "--json")) == ["a~retry1", "b~retry1"]
    assert listed(cli(*chosen, "--json")) == []
    assert listed(cli("resume", "--json"), "status") == ["completed"] * 2
    assert cli("retry", "--failed", "--dry-run").out.split() == ["poor"]

    again = cli("retry", "a", "poor", "a")
    assert again.out.split() == ["a~retry1", "poor~retry1"]
    assert "Retrying 1 task. 1 had been retried already." in again.err


@pytest.mark.full
def test_one_wrong_id_stops_a_retry_before_it_starts_anything(cli):
    cli("run", "go", "--id", "poor", "--budget", '{"tokens": 1}')
    cli("run", "go", "--id", "done")

    for wrong in (
        ["poor", "typo"],
        ["poor", "done"],
        [],
        ["poor", "--failed"],
        ["poor", "--code=x"],
    ):
        assert cli("retry", *wrong).code == 2
    assert listed(cli("tasks", "--json")) == ["done", "poor"]


@pytest.mark.full
def test_a_task_that_cannot_be_retried_is_named_and_holds_up_no_other(cli):
    for id, flow in (("gone", "refund"), ("kept", "main")):
        cli("run", "go", "--id", id, "--flow", flow, "--budget", '{"tokens": 1}')
    cli.write("team.yaml", (cli.folder / "team.yaml").read_text().replace("  refund: clerk\n", ""))

    ran = cli("retry", "--failed")

    assert (ran.code, ran.out.split()) == (1, ["kept~retry1"])
    assert "Task gone is not retried. There is no flow 'refund'" in ran.err


@pytest.mark.full
def test_tasks_and_usage_take_filters(cli):
    assert "Nothing has been used yet" in cli("usage").err
    used = json.loads(cli("run", "go", "--id", "a", "--tenant", "acme", "--json").out)["usage"]
    cli("run", "go", "--id", "b", "--flow", "same", "--session", "chat")

    assert listed(cli("tasks", "--tenant", "acme", "--since", "1h", "--json")) == ["acme/a"]
    assert listed(cli("tasks", "--flow", "same", "--session", "chat", "--json")) == ["b"]
    assert "No task matches" in cli("tasks", "--flow", "same", "--tenant", "acme").err
    assert json.loads(cli("usage", "--json").out) == [{"key": None, "tasks": 2, "usage": used}]
    assert listed(cli("usage", "--by", "agent", "--since", "1d", "--json"), "key") == [
        "first",
        "second",
    ]
    header, acme, none = map(str.split, cli("usage", "--by", "tenant").out.splitlines())
    assert (header[:3], acme[:3], none[:3]) == (
        ["TENANT", "TASKS", "CALLS"],
        ["acme", "1", "2"],
        ["(none)", "1", "0"],
    )
    assert cli("usage", "--since", "today").code == cli("usage", "--by", "week").code == 2
