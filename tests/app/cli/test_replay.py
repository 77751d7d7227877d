"""Records, replay and fork."""

import json

import pytest

from callboard.testing import Difference, replay
from support.model_server import raw


def record(cli, *run, approve=False):
    cli("run", *run, "--id", "t")
    if approve:
        cli("approve", "t")
        cli("resume")
    (cli.folder / "t.json").write_text(cli("export", "t", "--format", "record").out)


def edit(cli, old, new, name="team.yaml"):
    text = (cli.folder / name).read_text()
    assert old in text
    (cli.folder / name).write_text(text.replace(old, new))


@pytest.mark.full
def test_a_record_verifies_alone_even_as_windows_saves_it(cli):
    record(cli, "x" * 100_000)
    text = (cli.folder / "t.json").read_text()
    (cli.folder / "t.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (cli.folder / "team.yaml").unlink()
    assert json.loads(text)["status"]["payload"]["result"]["status"] == "completed"
    assert cli("verify", "t.json").code == 0

    edit(cli, '"instructions":"second"', '"instructions":"secant"', "t.json")
    [fault, *_] = cli("verify", "t.json", "--json").json["tasks"][0]["faults"]
    assert (fault["journal"].split("/")[0], fault["entry"]) == ("second", 1)


@pytest.mark.full
def test_a_replay_calls_nothing_and_names_a_changed_prompt(cli, model):
    record(cli, "hello")
    assert (cli("replay", "t.json").code, len(model.requests)) == (0, 2)

    edit(cli, "instructions: second", "instructions: kinder")
    ran = cli("replay", "t.json")
    assert ran.code == 1
    assert "second: Its prompt has changed." in ran.out
    assert '+      "content": "kinder"' in ran.out


@pytest.mark.full
@pytest.mark.parametrize(
    ("flow", "message"),
    [
        ("[first]", "no longer makes a model call"),
        ("[first, second, first]", "not recorded"),
        ("[second, first]", "where first was"),
        ("[first, second, {value: 1}]", "ends differently"),
    ],
)
def test_a_changed_flow_is_a_difference(cli, flow, message):
    record(cli, "hello")
    edit(cli, "main: [first, second]", f"main: {flow}")

    with pytest.raises(Difference, match=message):
        replay(cli.folder / "t.json", cli.folder / "team.yaml")


@pytest.mark.full
def test_tools_and_approvals_are_replayed_and_a_dropped_approval_shows(cli):
    record(cli, "Broken.", "--flow", "refund", approve=True)
    assert (cli("replay", "t.json").code, (cli.folder / "paid").read_text()) == (0, "500\n")

    edit(cli, ", approval: human", "")
    assert "no longer asked" in cli("replay", "t.json", "--json").json["difference"]["message"]


@pytest.mark.full
@pytest.mark.parametrize("flow", ["covered", "gated", "many", "main"])
def test_failures_fallbacks_and_waits_replay_as_they_went(cli, model, flow):
    model.script = lambda _: raw(503, {"error": "Down."})
    record(cli, "hello", "--flow", flow)

    assert cli("replay", "t.json").code == 0


@pytest.mark.full
def test_a_task_that_other_tasks_left_no_quota_for_replays_as_it_went(cli):
    edit(cli, "backoff:", "quotas: {team: {tokens: 600, per: month}}\nbackoff:")
    while cli("run", "hello").code == 0:
        pass
    record(cli, "hello")

    assert cli("show", "t", "--json").json["error"]["code"] == "quota_exhausted"
    assert cli("replay", "t.json").code == 0


@pytest.mark.full
@pytest.mark.parametrize(("failures", "status"), [(5, "completed"), (1000, "failed")])
def test_an_outage_is_said_while_it_lasts_and_replays_as_it_ended(cli, model, failures, status):
    edit(cli, "backoff:", "breaker: {max_wait: 6s, cooldown: 0.1}\nbackoff:")
    model.script = lambda _: (
        raw(503, {"error": "Down."}) if len(model.requests) < failures else "ok"
    )

    ran = cli("run", "hello", "--id", "t")
    (cli.folder / "t.json").write_text(cli("export", "t", "--format", "record").out)

    assert "first waits for the model" in ran.err and "503: Down" in ran.err
    assert cli("show", "t", "--json").json["status"] == status
    assert cli("replay", "t.json").code == 0


@pytest.mark.parametrize("text", ["", "{}", '{"format": "callboard.record", "version": 2}'])
def test_a_file_that_is_not_a_record_is_a_clear_error(cli, text):
    cli.write("t.json", text)
    ran = cli("replay", "t.json")

    assert (ran.code, "t.json" in ran.err) == (2, True)


@pytest.mark.full
def test_a_fork_keeps_what_came_before_and_runs_the_rest_with_todays_team(cli, model):
    cli("run", "hello", "--id", "t")
    edit(cli, "instructions: second", "instructions: kinder")
    assert cli("fork", "t", "--from", "second", "--id", "again").out == "again\n"
    cli("fork", "t", "--from", "first", "--value", '"fixed"', "--id", "corrected")
    results = {result["id"]: result for result in cli("resume", "--json").json}

    assert results["again"]["output"] == "kinder(first(hello))"
    assert results["corrected"]["output"] == "kinder(fixed)"
    assert results["corrected"]["degraded"][0]["code"] == "corrected"
    assert len(model.requests) == 4
    assert "Did you mean 'second'" in cli("fork", "t", "--from", "secnd").err
    assert "already exists" in cli("fork", "t", "--from", "first", "--id", "again").err


@pytest.mark.full
def test_a_fork_needs_the_approve_role_and_asks_before_acting_again(cli, monkeypatch):
    edit(cli, ", approval: human", "")
    cli("run", "Broken.", "--flow", "refund", "--id", "t")
    cli("fork", "t", "--from", "clerk", "--id", "again")
    [question] = cli("resume", "again", "--json").json["waiting_for"]
    assert ("already run" in question["reason"], (cli.folder / "paid").read_text()) == (
        True,
        "500\n",
    )

    cli("keys", "add", "shop", "--role", "submit")
    monkeypatch.setenv("CALLBOARD_IDENTITY", "shop")
    assert "approve" in cli("fork", "t", "--from", "clerk").err
