import pytest


def test_purge_needs_an_age_and_has_a_dry_run(cli):
    cli("run", "hello", "--flow", "same", "--id", "old")

    assert [cli("purge", *words).code for words in ((), ("--older-than", "soon"))] == [2, 2]
    assert cli("purge", "--older-than", "30d", "--json").json["tasks"] == 0
    assert "Would remove 1 task" in cli("purge", "--older-than", "0", "--dry-run").out
    assert "Removed 1 task" in cli("purge", "--older-than", "0").out
    assert (cli("tasks", "--json").json, cli("verify").code) == ([], 0)
    assert "purged" in cli("run", "hello", "--flow", "same", "--id", "old").err


@pytest.mark.full
def test_purge_takes_ids_a_session_or_a_tenant_and_exits_1_if_it_kept_a_task(cli):
    for id, *whose in (["a"], ["b", "--session", "s"], ["c", "--tenant", "acme"]):
        cli("run", "hello", "--flow", "same", "--id", id, *whose)
    cli("submit", "hello", "--flow", "same", "--id", "queued", "--tenant", "acme")

    for words in (("a", "--session", "s"), ("--tenant", "acme", "--older-than", "1d")):
        assert cli("purge", *words, "--json").json["error"]["code"] == "usage"
    assert cli("purge", "a", "acme/queued", "--json").json["error"]["code"] == "unfinished"
    for words in (["a"], ["--session", "s"]):
        assert "Would remove 1 task" in cli("purge", *words, "--dry-run").out
        assert "Removed 1 task" in cli("purge", *words).out
    partly = cli("purge", "--tenant", "acme", "--json")
    assert (partly.code, partly.json["tasks"], partly.json["kept"]) == (1, 1, 1)
    assert [task["id"] for task in cli("tasks", "--json").json] == ["acme/queued"]
