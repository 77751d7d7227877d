import re
import sqlite3
from contextlib import closing

import pytest

from support.model_server import raw


def alter(cli, statement):
    with closing(sqlite3.connect(cli.folder / ".callboard/store.db")) as store, store:
        assert store.execute(statement).rowcount == 1


def test_tasks_lists_results_by_status_up_to_a_limit(cli, on_each_bus):
    done = cli("run", "x", "--flow", "same", "--id", "done", "--json").json
    assert cli("submit", "x", "--id", "queued").out == "queued\n"

    assert cli("tasks", "--status", "completed", "--json").json == [done]
    assert re.search(r"\nqueued +running .*\ndone +completed .* x\n", cli("tasks").out)
    limited = cli("tasks", "--limit", "1", "--json")
    assert len(limited.json) == 1
    assert "--limit" in limited.err


@pytest.mark.full
def test_tasks_says_which_task_one_is_queued_behind(cli):
    cli("run", "x", "--flow", "gated", "--id", "first", "--session", "chat")
    cli("run", "x", "--flow", "same", "--id", "second", "--session", "chat")

    assert re.search(r"\nsecond +running .* Queued behind task first\n", cli("tasks").out)


def test_show_draws_times_tokens_and_cost(cli, on_each_bus):
    result = cli("run", "hi", "--id", "a", "--json").json
    used, shown = result["usage"], cli("show", "a").out

    totals = f"{used['input_tokens']}→{used['output_tokens']} +\\${used['usd']:.4f}"
    assert re.search(rf"✓ flow main +\+0ms +[\d.]+m?s +{totals}\n├─ ✓ first ", shown)
    assert "   └─ ✓ model scripted" in shown
    assert cli("show", "a", "--wait", "--json").json == result


@pytest.mark.full
def test_show_marks_the_first_failure_and_the_fallback(cli, model):
    model.script = lambda _: raw(400, {"error": {"message": "No."}})
    cli("run", "hi", "--flow", "covered", "--id", "a")

    shown = cli("show", "a").out

    assert re.search(r"✗ model scripted .*\n.*first failure: .*No\.", shown)
    assert re.search(r"✓ same .*\n.*fallback for covered", shown)


@pytest.mark.full
def test_show_folds_a_large_map_but_keeps_what_went_wrong(cli):
    cli("run", "x", "--flow", "many", "--id", "a")

    shown = cli("show", "a").out

    assert re.findall(r"picky item (\d+)", shown) == ["0", "1", "2", "33", "57", "58", "59"]
    assert re.findall(r"… (\d+) more", shown) == ["30", "23"]
    assert "first failure: agent_error: ValueError: Not that one." in shown


def test_a_task_that_no_router_has_seen_can_be_shown_and_verified(cli):
    cli("submit", "x", "--id", "a")

    shown = cli("show", "a")

    assert (shown.code, cli("verify", "a").code) == (0, 0)
    assert "is running" in shown.out
    assert "callboard resume a" in shown.err


def test_verify_passes_what_is_untouched(cli, on_each_bus):
    cli("run", "hi")
    cli("run", "hi", "--flow", "gated")

    ran = cli("verify")

    assert ran.code == 0
    assert "No faults in 2 tasks" in ran.out


SECOND = "(SELECT id FROM logs WHERE subject LIKE '%journal.router.%' ORDER BY id LIMIT 1, 1)"


def swap(old, new):
    return f"data = CAST(replace(CAST(data AS TEXT), '{old}', '{new}') AS BLOB)"


@pytest.mark.full
@pytest.mark.parametrize(
    ("statement", "journal", "entry"),
    [
        (f"UPDATE logs SET {swap('first(hi)', 'first(ho)')} WHERE id = {SECOND}", "router/", 2),
        (f"DELETE FROM logs WHERE id = {SECOND}", "router/", 2),
        (f"UPDATE status SET {swap('first(hi)', 'first(ho)')}", "status", None),
        (f"UPDATE status SET {swap('ticket', 'tacket')}", "status", None),
        ("UPDATE status SET data = x'ff00'", "status", None),
    ],
)
@pytest.mark.parametrize("which", [["ticket"], []])
def test_verify_names_what_was_changed(cli, statement, journal, entry, which):
    cli("run", "hi", "--id", "ticket")
    alter(cli, statement)

    ran, told = cli("verify", *which, "--json"), cli("verify", *which)

    [fault] = ran.json["tasks"][0]["faults"]
    assert (ran.code, told.code, ran.json["ok"], fault["entry"]) == (1, 1, False, entry)
    assert fault["journal"].startswith(journal)
    assert fault["journal"] + (f", entry {entry}:" if entry else ":") in told.out
