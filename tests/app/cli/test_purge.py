def test_purge_needs_an_age_and_has_a_dry_run(cli):
    cli("run", "hello", "--flow", "same", "--id", "old")

    assert [cli("purge", *words).code for words in ((), ("--older-than", "soon"))] == [2, 2]
    assert cli("purge", "--older-than", "30d", "--json").json["tasks"] == 0
    assert "Would remove 1 task" in cli("purge", "--older-than", "0", "--dry-run").out
    assert "Removed 1 task" in cli("purge", "--older-than", "0").out
    assert (cli("tasks", "--json").json, cli("verify").code) == ([], 0)
    assert "purged" in cli("run", "hello", "--flow", "same", "--id", "old").err
